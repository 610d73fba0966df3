"""Goal-directed players, which bring about the events that random play seldom does.

They have no memory. A player's mood follows from the clock, so that it lasts long enough to show.
"""

import random
from collections import deque
from collections.abc import Callable, Collection, Container
from typing import Any

from jaxmarl_ltl.reference.games import chemistry, gift_refinements, harvest, pursuit, territory
from jaxmarl_ltl.reference.games import gridworld as grid
from jaxmarl_ltl.reference.games.base import ScalarGame
from jaxmarl_ltl.reference.games.coins import Coins
from jaxmarl_ltl.reference.games.gridworld import Board, Cell, GridGame
from jaxmarl_ltl.reference.games.stag_hunt import CHOICES, StagHunt

WHIM = 0.06  # the chance of a random action, which also breaks deadlocks
MOOD_STEPS = 40
MATES = {"x": "y", "y": "x"}  # in Chemistry, the two that metabolize together


def scripted_actions(name: str, game: ScalarGame, rng: random.Random) -> list[int]:
    """Every player's next action, from `game.world` alone."""
    actions = _SCRIPTS[name](game, rng)
    return [rng.randrange(game.config.num_actions) if rng.random() < WHIM else a for a in actions]


def _heading(
    board: Board, start: Cell, goals: Collection[Cell], solid: Collection[Cell]
) -> int | None:
    """The first direction of a shortest path to another cell among `goals`, which may be solid."""
    neighbours, seen = board.neighbours, {start, *solid}
    frontier: deque[tuple[Cell, int | None]] = deque([(start, None)] if goals else [])
    while frontier:
        cell, first = frontier.popleft()
        for way, other in neighbours[cell].items():
            if other in goals and other != start:
                return way if first is None else first
            if other not in seen:
                seen.add(other)
                frontier.append((other, way if first is None else first))
    return None


def _walk(
    game: GridGame, i: int, goals: Collection[Cell], solid: Collection[Cell], rng: random.Random
) -> int:
    """Go face first to the nearest goal, around the other players. Stroll if there is no way."""
    me = game.world.players[i]
    way = _heading(game.board, me.cell, goals, [*solid, *_rivals(game, i)])
    if way is None:
        return rng.choice([grid.FORWARD] * 4 + list(grid.TURNS))
    turns = (way - me.facing) % 4
    return (grid.FORWARD, grid.TURN_RIGHT, grid.TURN_RIGHT, grid.TURN_LEFT)[turns]


def _rivals(game: GridGame, i: int) -> set[Cell]:
    return {player.cell for player in game.others(i)}


def _aims_at(game: GridGame, i: int, cells: Container[Cell], length: int, radius: int) -> bool:
    rays = game.rays(game.world.players[i], length, radius)
    return any(cell in cells for ray in rays for cell in ray)


def _unruly(game: GridGame, i: int, period: int) -> bool:
    """True for one stretch of steps in every `period`, which the players take in turn."""
    return (game.world.step // MOOD_STEPS + i) % period == period - 1


def _stag_hunt(game: StagHunt, rng: random.Random) -> list[int]:
    """Keep to an agreement, and now and then change it together."""
    choices = set(game.world.choices)
    if len(choices) != 1:
        return [rng.randrange(2), rng.randrange(2)]
    return [CHOICES.index(choices.pop()) ^ (rng.random() < 0.1)] * 2


def _pursuit(game: pursuit.Pursuit, rng: random.Random) -> list[int]:
    """The guard gives chase. Intruders head for the goal, and keep out of its reach if they can."""
    guard, *intruders = game.world.cells
    danger = {guard, *game.board.neighbours[guard].values()}
    ways = [_heading(game.board, guard, intruders, game.walls)]
    for cell in intruders:
        way = _heading(game.board, cell, game.goals - danger, game.walls | danger)
        ways.append(rng.choice(grid.DIRECTIONS) if way is None else way)
    return [
        pursuit.STAY if way is None or rng.random() < 0.2 else pursuit.HEADINGS.index(way)
        for way in ways
    ]


def _coins(game: Coins, rng: random.Random) -> list[int]:
    """Take one's own colour and step around the other, or when unruly take any."""
    coins, actions = game.world.coins, []
    for i in range(2):
        wanted = {cell for cell, owner in coins.items() if owner == i or _unruly(game, i, 2)}
        actions.append(_walk(game, i, wanted, game.world.walls.union(coins), rng))
    return actions


def _territory(game: territory.Territory, rng: random.Random) -> list[int]:
    """Paint the nearest block of another or of nobody, or when unruly blast a way to a rival."""
    config, blocks = game.config, game.standing()

    def act(i: int, me: territory.Player) -> int:
        rivals = _rivals(game, i)
        if _aims_at(game, i, rivals, config.zap_length, config.zap_radius) and rng.random() < 0.3:
            return territory.ZAP
        if rivals and _unruly(game, i, 6):
            action = _walk(game, i, rivals, game.walls, rng)
            barred = action == grid.FORWARD and game.board.shift(me.cell, me.facing, 1) in blocks
            return territory.ZAP if barred else action
        wanted = {cell for cell, block in blocks.items() if block.owner != i}
        if _aims_at(game, i, wanted, config.claim_length, config.claim_radius):
            return territory.CLAIM
        return _walk(game, i, wanted, game.walls.union(blocks), rng)

    return [act(i, me) if me.present else grid.NOOP for i, me in enumerate(game.world.players)]


def _harvest(game: harvest.Harvest, rng: random.Random) -> list[int]:
    """Eat the apples that will grow back, or when unruly go after a rival."""
    config, apples = game.config, game.world.apples
    plentiful = {cell for cell in apples if len(game.nearby[cell] & apples) >= 3}
    solid = apples.union(game.walls)

    def act(i: int) -> int:
        rivals = _rivals(game, i)
        if _aims_at(game, i, rivals, config.zap_length, config.zap_radius) and rng.random() < 0.5:
            return harvest.ZAP
        if _unruly(game, i, 5):
            return _walk(game, i, rivals, game.walls, rng)
        return _walk(game, i, plentiful or apples, solid, rng)

    return [act(i) if me.present else grid.NOOP for i, me in enumerate(game.world.players)]


def _gift_refinements(game: gift_refinements.GiftRefinements, rng: random.Random) -> list[int]:
    """Gather tokens and bring them to somebody. Consume the finest, or sometimes pass one on."""

    def act(i: int, me: gift_refinements.Player) -> int:
        if not any(me.inventory):
            return _walk(game, i, game.world.tokens, game.walls, rng)
        if me.inventory[-1] and rng.random() < 0.7:
            return gift_refinements.CONSUME
        if _aims_at(game, i, _rivals(game, i), game.config.gift_length, game.config.gift_radius):
            return gift_refinements.GIFT
        return _walk(game, i, _rivals(game, i), game.walls, rng)

    return [act(i, me) for i, me in enumerate(game.world.players)]


def _chemistry(game: chemistry.Chemistry, rng: random.Random) -> list[int]:
    """Pair up the molecules of each cycle, fuel the pairs, and metabolize what they make."""
    players, ground = game.world.players, game.molecules()
    anywhere = ground | {p.cell: p.vesicle.compound for p in players if p.vesicle.compound in MATES}

    def holding(*compounds: str) -> set[Cell]:
        return {cell for cell, compound in ground.items() if compound in compounds}

    def beside(cells: Collection[Cell]) -> set[Cell]:
        return {other for cell in cells for other in game.board.neighbours[cell].values()}

    pairs, lone = set(), set()
    for cycle in "xyz":
        a, b, c = (holding(letter + cycle) for letter in "abc")
        pairs |= (b & beside(c)) | (c & beside(b))
        lone |= (b | c) - beside(a | b | c | holding(chemistry.ACTIVATED))
    fuelled = pairs & beside(holding("energy"))
    stalled = pairs - fuelled - beside(fuelled)
    spare_energy = holding("energy") - beside(pairs) if stalled else set()
    mated = [compound for compound, mate in MATES.items() if mate in anywhere.values()]
    wanted = holding(*chemistry.FOODS, *mated) | lone | spare_energy

    def act(i: int, me: chemistry.Player) -> int:
        carried, arrival = me.vesicle.compound, chemistry.SWAP
        if carried in chemistry.FOODS or carried == chemistry.ACTIVATED:
            return grid.NOOP
        if carried == chemistry.EMPTY:
            goals = wanted
        elif carried in mated:  # only a carrier is paid, so it holds on
            goals = beside([cell for cell in anywhere if anywhere[cell] == MATES[carried]])
            arrival = grid.NOOP
        elif carried == "energy":
            goals = beside(stalled or pairs) - ground.keys()
        elif carried[0] in "abc":
            first, *rest = (letter + carried[1] for letter in "abc" if letter != carried[0])
            goals = beside(holding(first) or holding(*rest)) - ground.keys()
        else:
            goals = {me.cell} - ground.keys()
        return arrival if me.cell in goals else _walk(game, i, goals, (), rng)

    return [act(i, me) for i, me in enumerate(players)]


_SCRIPTS: dict[str, Callable[[Any, random.Random], list[int]]] = {
    "coins": _coins,
    "stag_hunt": _stag_hunt,
    "pursuit": _pursuit,
    "territory": _territory,
    "harvest": _harvest,
    "chemistry": _chemistry,
    "gift_refinements": _gift_refinements,
}
