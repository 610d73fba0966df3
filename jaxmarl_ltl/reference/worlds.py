"""The state of a fast game, as the world of its scalar version."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxmarl_ltl.reference.games import (
    chemistry,
    coins,
    gift_refinements,
    harvest,
    pursuit,
    stag_hunt,
    territory,
)
from jaxmarl_ltl.reference.games.gridworld import Cell

COINS_VOID, COINS_WALL, COINS_SITE = 0, 2, 3  # the fast game's terrain; what is left is floor


def read_world(name: str, config: Any, state: Any) -> Any:
    """The world that says the same as `state`, whose leaves are NumPy arrays."""
    return _READERS[name](config, state)


def _cell(index: int, columns: int) -> Cell:
    y, x = divmod(index, columns)
    return x, y


def _codes(plane: np.ndarray, columns: int) -> dict[Cell, int]:
    """The entries that are not 0."""
    return {_cell(i, columns): int(plane[i]) for i in np.flatnonzero(plane).tolist()}


def _rows(*arrays: np.ndarray) -> list[tuple]:
    """One tuple of Python values for each index of the arrays' first axis."""
    return list(zip(*(array.tolist() for array in arrays), strict=True))


def _players(kind: Callable, state: Any, columns: int, *fields: np.ndarray) -> list[Any]:
    """`fields` are those that `kind` takes after the cell and the facing, in its order."""
    rows = _rows(state.cells, state.facings, *fields)
    return [kind(_cell(index, columns), *rest) for index, *rest in rows]


def _recall(players: list[Any], events: Sequence[str], ever: np.ndarray) -> None:
    for event, i in np.argwhere(ever):
        players[i].ever.add(events[event])


def _coins(config: Any, state: Any) -> coins.World:
    columns = config.max_map_size + 2
    walls, sites, void = (
        set(_codes(state.terrain == code, columns)) for code in (COINS_WALL, COINS_SITE, COINS_VOID)
    )
    players = _players(coins.Player, state, columns, state.colours, state.harmed)
    owners = {cell: code - 1 for cell, code in _codes(state.coins, columns).items()}
    return coins.World(walls, sites, void, players, owners, int(state.step))


def _stag_hunt(config: Any, state: Any) -> stag_hunt.World:
    choices = [stag_hunt.CHOICES[choice] for choice in state.choices.tolist() if choice != -1]
    return stag_hunt.World(choices, int(state.step))


def _pursuit(config: Any, state: Any) -> pursuit.World:
    cells = [_cell(index, len(config.rows[0])) for index in state.cells.tolist()]
    return pursuit.World(cells, bool(state.ending), bool(state.collision_ever), int(state.step))


def _territory(config: Any, state: Any) -> territory.World:
    columns, maps, avatars = len(config.plan.rows[0]), state.blocks, state.avatars
    blocks = {}
    rows = _rows(maps.placed, maps.health, maps.owners, maps.ages, maps.repair_waits)
    for index, (placed, health, owner, age, wait) in enumerate(rows):
        cell = _cell(index, columns)
        if placed:
            blocks[cell] = territory.Block(health, owner - 1 if owner else None, age, wait)
        elif health or owner or age or wait:
            raise ValueError(f"The state describes a block at {cell}, where none was placed.")
    timers = avatars.cooldowns, avatars.freezes, avatars.marks
    players = _players(territory.Player, state, columns, *timers, avatars.doomed, ~avatars.present)
    _recall(players, [territory.CLAIMED], state.ever_claimed[None])
    beams = _codes(state.beams, columns)
    return territory.World(blocks, players, beams, bool(state.ever_paid), int(state.step))


def _harvest(config: Any, state: Any) -> harvest.World:
    columns = len(config.plan.rows[0])
    players = _players(harvest.Player, state, columns, state.cooldowns, state.absences)
    _recall(players, harvest.EVENTS, state.ever)
    apples, beams = set(_codes(state.apples, columns)), set(_codes(state.beams, columns))
    return harvest.World(apples, players, beams, int(state.step))


def _chemistry(config: Any, state: Any) -> chemistry.World:
    columns, names = len(config.plan.rows[0]), list(chemistry.compounds_of(config))
    reactions = {-1: None, **dict(enumerate(chemistry.reactions_of(config)))}
    slots = [
        chemistry.Slot(names[compound], names[product], age)
        for compound, product, age in _rows(state.compounds, state.products, state.ages)
    ]
    first_vesicle = len(slots) - config.num_agents
    ground = {_cell(index, columns): slot for index, slot in enumerate(slots[:first_vesicle])}
    vesicles = np.array(slots[first_vesicle:], object)
    players = _players(chemistry.Player, state, columns, vesicles, state.cooldowns)
    for player, numbers in zip(players, _rows(state.reacting, state.finished), strict=True):
        player.reacting, player.finished = (reactions[number] for number in numbers)
    _recall(players, chemistry.EVENTS, state.ever)
    return chemistry.World(ground, players, int(state.step))


def _gift_refinements(config: Any, state: Any) -> gift_refinements.World:
    columns = len(config.plan.rows[0])
    players = _players(gift_refinements.Player, state, columns, state.inventories, state.cooldowns)
    _recall(players, gift_refinements.EVENTS, state.ever)
    tokens, beams = set(_codes(state.tokens, columns)), set(_codes(state.beams, columns))
    return gift_refinements.World(players, tokens, beams, int(state.step))


_READERS: dict[str, Callable[[Any, Any], Any]] = {
    "coins": _coins,
    "stag_hunt": _stag_hunt,
    "pursuit": _pursuit,
    "territory": _territory,
    "harvest": _harvest,
    "chemistry": _chemistry,
    "gift_refinements": _gift_refinements,
}
