"""Carrying parameters over from one learner to another, whose game may differ.

Each agent takes the networks of its namesake, and a new agent takes those that its team shared. A
layer is copied if its shape is the same. A layer that reads the observation is copied input by
input, so that the new network acts as the old one did wherever their inputs mean the same. A new
input starts with a weight of zero.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.objectives import Objectives, awaited, potentials
from jaxmarl_ltl.games.timestep import GameState, Observation
from jaxmarl_ltl.learners.learner import PROFILE, Learner, NetworkLearner
from jaxmarl_ltl.learners.mixed_team import MixedTeam, without_aids
from jaxmarl_ltl.logic import Automaton
from jaxmarl_ltl.logic.formula import spelled
from jaxmarl_ltl.networks.constants import VaryingEntries
from jaxmarl_ltl.networks.torsos import MLP, RANGES

Path = tuple[str, ...]

# A `_Widened` game adds these numbers of inputs, so a layer's growth says which inputs it reads.
_OWN, _GLOBAL, _CLOCK = 1, 2, 4


class _Widened:
    def __init__(self, game: Any) -> None:
        self._game = game

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)

    def observe(self, state: GameState) -> Observation:
        return _widened(self._game.observe(state), _OWN)

    def global_state(self, state: GameState) -> Observation:
        return _widened(self._game.global_state(state), _GLOBAL)


def _widened(obs: Observation, features: int) -> Observation:
    batch = [(0, 0)] * (obs.clock.ndim - 1)
    monitor = jnp.pad(obs.monitor, [*batch, (0, features)])
    return Observation(obs.view, monitor, jnp.pad(obs.clock, [*batch, (0, _CLOCK)]))


class _Inputs(NamedTuple):
    """What a layer reads, in the order of its rows."""

    is_global: bool
    shapes: list[tuple[int, ...]]  # of the parts of the view
    sizes: tuple[int, int, int, int]  # of the view, the monitor, the clock and the agent's number
    is_read: np.ndarray  # for each entry of the view, whether it has a row

    @property
    def whole_view(self) -> int:
        """How many rows the view would have, if its constants were read too."""
        return self.sizes[0] * len(self.is_read) // max(self.is_read.sum(), 1)

    @property
    def places(self) -> np.ndarray:
        """Which of those rows it has."""
        return np.flatnonzero(np.resize(self.is_read, self.whole_view))


@dataclass(frozen=True, eq=False)
class _Learners:
    """One group's learner. In a `MixedTeam`, its parameters are under a `key`."""

    learner: Learner
    key: str | None

    @property
    def game(self) -> Any:
        return self.learner.game

    @property
    def agents(self) -> tuple[str, ...]:
        return self.game.agents

    @property
    def shares(self) -> bool:
        return bool(getattr(self.learner.settings, "share_parameters", False))

    def own(self, params: PyTree) -> PyTree:
        return params[self.key] if self.key else {k: x for k, x in params.items() if k != PROFILE}

    def inputs(self, path: Path, rows: int) -> _Inputs | None:
        """None unless this is the kernel of a layer that reads the observation."""
        growth = self._widened[path].shape[1] - rows
        if growth & ~_CLOCK not in (_OWN, _GLOBAL):
            return None
        obs = self._observations[is_global := bool(growth & _GLOBAL)]
        if growth & _CLOCK:
            tail = obs.monitor.size, obs.clock.size, self.game.env.num_agents * self.shares
        else:  # dynamic filters read a constant in the clock's place
            tail = obs.monitor.size, int("DynamicFilters" in "".join(path)), 0
        shapes = [part.shape for part in jax.tree.leaves(obs.view)]
        torso = cast(NetworkLearner, self.learner).architecture.torso
        varying = torso.entries_read if isinstance(torso, MLP) else VaryingEntries()
        return _Inputs(is_global, shapes, (rows - sum(tail), *tail), varying.is_read(obs))

    @cached_property
    def _observations(self) -> tuple[Observation, Observation]:
        def see(key: Array) -> tuple[Observation, Observation]:
            state = self.game.start(key)
            return take(self.game.observe(state), 0), self.game.global_state(state)

        return jax.eval_shape(see, jax.random.key(0))

    @cached_property
    def _widened(self) -> dict[Path, Any]:
        game: Any = _Widened(self.game)
        probe = dataclasses.replace(
            self.learner, game=game, settings=without_aids(self.learner.settings)
        )
        return _by_path(jax.eval_shape(probe.initialise, jax.random.key(0)).params)


class _Copy(NamedTuple):
    """The networks of the agent that has that `number` in its group."""

    group: _Learners
    number: int


class Transfer:
    """Maps the parameters of a `source` learner, and fresh ones of a `target`, to the target's.

    Once it has been called, its `notes` say what it could not carry over.
    """

    def __init__(self, source: Learner, target: Learner) -> None:
        self._sources, self._targets = _groups(source), _groups(target)
        self._notes: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self._agents: Sequence[str] = ()  # whom the notes are about at present
        self._has_carried = False

    def __call__(self, source: PyTree, fresh: PyTree) -> PyTree:
        for group in self._targets:
            carried = self._of_group(group, source, group.own(fresh))
            fresh = fresh | {group.key: carried} if group.key else carried
        return fresh

    @property
    def notes(self) -> list[str]:
        return [f"For {', '.join(agents)}: {note}." for note, agents in self._notes.items()]

    def check(self) -> None:
        if not self._has_carried:
            raise UserError(" ".join(["none of its parameters fits this learner.", *self.notes]))

    def _note(self, text: str) -> None:
        self._notes[text].update(dict.fromkeys(self._agents))

    def _of_group(self, group: _Learners, source: PyTree, fresh: PyTree) -> PyTree:
        origins = [self._origin(group, agent) for agent in group.agents]
        known = [origin for origin in origins if origin]
        self._agents = group.agents
        if not all(isinstance(x.learner, NetworkLearner) for x in (group, *(y[0] for y in known))):
            return self._as_a_whole(group, known[0].group if known else None, source, fresh)

        def of_agent(number: int, origin: _Copy | None) -> PyTree:
            if origin is None:
                self._note("all networks start afresh, since the source trained none to take")
                return take(fresh, number)
            theirs = take(origin.group.own(source), origin.number % _copies(origin, source))
            return self._networks(origin, _Copy(group, number), theirs, take(fresh, number))

        if len(jax.tree.leaves(fresh)[0]) < len(origins) or group.shares:  # all have one network
            if len({(x.group, x.number * (not x.group.shares)) for x in known}) > 1:
                self._note(f"all start from the networks of {known[0].group.agents[known[0][1]]}")
            own = of_agent(0, known[0] if known else None)
            return jax.tree.map(lambda x, like: jnp.broadcast_to(x, like.shape), own, fresh)
        each = []
        for number, origin in enumerate(origins):
            self._agents = group.agents[number : number + 1]
            each.append(of_agent(number, origin))
        return jax.tree.map(lambda *x: jnp.stack(x), *each)

    def _origin(self, group: _Learners, agent: str) -> _Copy | None:
        """A new agent takes the shared networks of the agents that are now in its group."""
        for other in self._sources:
            if agent in other.agents:
                return _Copy(other, other.agents.index(agent))
        shared = (x for x in self._sources if x.shares and {*x.agents} & {*group.agents})
        return next((_Copy(other, 0) for other in shared), None)

    def _as_a_whole(
        self, group: _Learners, other: _Learners | None, source: PyTree, fresh: PyTree
    ) -> PyTree:
        """For a table or a user's learner, whose parameters need have no axis of agents."""
        is_alike = other and other.agents == group.agents
        theirs = _by_path(other.own(source)) if other and is_alike else {}

        def leaf(path: Any, new: Array) -> Array:
            is_learned = jnp.issubdtype(new.dtype, jnp.floating)
            return self._copied(_path(path), theirs.get(_path(path)), new) if is_learned else new

        return jax.tree.map_with_path(leaf, fresh)

    def _copied(self, path: Path, old: Array | None, new: Array) -> Array:
        if old is not None and old.shape == new.shape:
            self._has_carried = True
            return jnp.asarray(old, new.dtype)
        cause = "the source has none like it" if old is None else "its shape differs"
        self._note(f"{_name(path)} starts afresh, since {cause}")
        return new

    def _networks(self, origin: _Copy, copy: _Copy, source: PyTree, fresh: PyTree) -> PyTree:
        """One agent's parameters. An actor and a Q-network can lend each other hidden layers."""
        theirs, ours = _by_path(source), _by_path(fresh)
        paths = {path: path for path in theirs}
        if ("actor" in source) != ("actor" in fresh):
            paths = _between_families(list(theirs))
        result = {}
        for path in sorted(ours, key=lambda path: path[-1] != "bias"):
            new, old = ours[path], theirs.get(their_path := paths.get(path, ()))
            if old is not None and RANGES in path and old.ndim == new.ndim:
                corner = tuple(map(slice, np.minimum(old.shape, new.shape)))
                result[path] = new.at[corner].set(old[corner])
                continue
            is_kernel = old is not None and old.ndim == new.ndim == 2
            here = is_kernel and copy.group.inputs(path, len(new))
            there = is_kernel and origin.group.inputs(their_path, len(theirs[their_path]))
            if not (here and there and theirs[their_path].shape[1] == new.shape[1]):
                result[path] = self._copied(path, old, new)
            elif here.is_global != there.is_global:
                result[path] = self._copied(path, None, new)
            else:
                result[path], offset = self._kernel(origin, copy, there, here, theirs[their_path])
                if (bias := (*path[:-1], "bias")) in result:
                    result[bias] += offset
        return jax.tree.map_with_path(lambda path, _: result[_path(path)], fresh)

    def _kernel(
        self, origin: _Copy, copy: _Copy, there: _Inputs, here: _Inputs, old: Array
    ) -> tuple[Array, Array | float]:
        """The kernel of a layer that reads the observation, and what to add to its bias."""
        self._has_carried = True
        view, monitor, clock, numbers = jnp.split(old, np.cumsum(there.sizes[:-1]))
        if here.sizes[2] < there.sizes[2]:
            self._note("the weights of the clock, which is no longer observed, are dropped")
        whole = jnp.zeros((there.whole_view, old.shape[1])).at[there.places].set(view)
        rows = [
            _rows(whole, self._view_rows(there, here)[here.places]),
            _product(self._monitor_map(origin, copy, there, here), monitor),
            _product(np.eye(here.sizes[2], there.sizes[2]), clock),
            _product(_number_map(origin.group, copy.group, there.sizes[3], here.sizes[3]), numbers),
        ]
        # An agent that no longer reads its number keeps the effect that its number had.
        offset = numbers[origin.number] if there.sizes[3] and not here.sizes[3] else 0.0
        return jnp.concatenate(rows), offset

    def _view_rows(self, there: _Inputs, here: _Inputs) -> np.ndarray:
        """For each row of the whole view, the source's row, or -1 for none."""
        if there.shapes == here.shapes and there.whole_view == here.whole_view:
            return np.arange(here.whole_view)
        what = "global state" if here.is_global else "view"
        change = f"the {what} had the shape {_listed(there.shapes)} and has {_listed(here.shapes)}"
        repeats = {x.whole_view / max(sum(map(math.prod, x.shapes)), 1) for x in (there, here)}
        if repeats not in ({1}, {2}) or [*map(len, there.shapes)] != [*map(len, here.shapes)]:
            if there.whole_view == here.whole_view:
                self._note(f"{change}, so its entries may mean something else")
                return np.arange(here.whole_view)
            self._note(f"{change}, so the weights that read it start at zero")
            return np.full(here.whole_view, -1)
        self._note(f"{change}, so only the entries at the same indices keep their weights")
        rows, first = [], 0
        for old, new in [*zip(there.shapes, here.shapes, strict=True)] * int(repeats.pop()):
            places, corner = np.full(new, -1), tuple(map(slice, np.minimum(old, new)))
            places[corner] = np.arange(first, first := first + math.prod(old)).reshape(old)[corner]
            rows.append(places.ravel())
        return np.concatenate(rows)

    def _monitor_map(self, origin: _Copy, copy: _Copy, there: _Inputs, here: _Inputs) -> np.ndarray:
        """The matrix that turns the source's weights of the monitors' features into the new ones.

        The features of the objectives come first, and those of safety and the shield follow.
        """
        old, new = _Shown.of(origin, there), _Shown.of(copy, here)
        matrix = np.zeros((here.sizes[1], there.sizes[1]))
        if (rest := len(matrix) - new.size) == there.sizes[1] - old.size:
            matrix[new.size :, old.size :] = np.eye(rest)
        else:
            self._note(
                "the weights of the safety monitor's and the shield's features start at zero"
            )
        if old.encoding != new.encoding or (new.encoding and old.width != new.width):
            self._note("the formulas are encoded in another way, so their weights start at zero")
            return matrix
        for block in range(min(old.blocks, new.blocks)):
            place = (slice(block * x.width, (block + 1) * x.width) for x in (new, old))
            matrix[*place] = np.eye(new.width) if new.encoding else self._block(old, new, block)
        return matrix

    def _block(self, old: "_Shown", new: "_Shown", block: int) -> np.ndarray:
        """The least-squares map from a new monitor's features to those of the matching states."""
        ours, theirs = [], []
        for here, there in _pairs(old, new, block):
            matches, unmatched = _matching_states(old.automaton(there), new.automaton(here))
            ours.append(new.codes[: len(matches), here])
            theirs.append(matches @ old.codes[: matches.shape[1], there])
            if unmatched and not (block or new.is_global):
                self._note(f"the source's formula has no stage that waits for {unmatched}")
        if all(map(np.array_equal, ours, theirs)):
            return np.eye(new.width)
        return np.linalg.lstsq(np.concatenate(ours), np.concatenate(theirs))[0]


@dataclass(frozen=True, eq=False)
class _Shown:
    """The objectives that a layer reads, as one block of features after another."""

    copy: _Copy
    objectives: Objectives
    is_global: bool

    @classmethod
    def of(cls, copy: _Copy, inputs: _Inputs) -> "_Shown":
        return cls(copy, copy.group.game.objectives, inputs.is_global)

    @property
    def encoding(self) -> tuple[str, ...]:
        """The vocabulary, in which all formulas are described alike. Without one, it is empty."""
        return self.objectives.options.vocabulary if self.objectives.stages else ()

    @property
    def blocks(self) -> int:
        return len(self.objectives.specs) if self.is_global else self.objectives.shown.shape[1]

    @property
    def width(self) -> int:
        return self.codes.shape[-1] if self.blocks else 0

    @property
    def size(self) -> int:
        return self.blocks * self.width

    @cached_property
    def codes(self) -> Float[np.ndarray, "states monitors width"]:
        objectives = self.objectives
        states = np.arange(objectives.monitors.max_states)[:, None].repeat(len(objectives.specs), 1)
        with jax.core.eval_context():
            return np.asarray(jax.jit(jax.vmap(objectives.encoded))(states), float)

    def monitor(self, agent: str, block: int) -> int:
        seat = self.copy.group.game.env.agents.index(agent)
        return block if self.is_global else int(self.objectives.shown[seat, block])

    def automaton(self, monitor: int) -> tuple[Automaton, bool]:
        """It comes with the verdict that its agent wants."""
        return self.objectives.monitors.automata[monitor], self.objectives.specs[monitor].maximises


def _pairs(old: _Shown, new: _Shown, block: int) -> list[tuple[int, int]]:
    """The new and the old monitor in that block, for each agent that the network plays for."""
    (ours, here), (theirs, there) = new.copy, old.copy
    agents = [(ours.agents[here], theirs.agents[there])]
    if ours.shares:
        agents = [(x, x) for x in ours.agents if x in theirs.agents] or agents
    return [(new.monitor(x, block), old.monitor(y, block)) for x, y in agents]


def _matching_states(
    old: tuple[Automaton, bool], new: tuple[Automaton, bool]
) -> tuple[Float[np.ndarray, "new old"], str]:
    """For each new state, weights over the old ones, and what the unmatched states wait for.

    A state matches one that waits for the same atoms, and of those the nearest in progress. Any
    other gets the mean of the states in which the old agent had something to do.
    """
    if old == new:
        return np.eye(new[0].num_states), ""

    def described(automaton: Automaton, wanted: bool) -> tuple[np.ndarray, list[Any]]:
        progress = potentials(automaton, wanted)
        waits = (frozenset(awaited(automaton, state, progress)) for state in range(len(progress)))
        return progress, list(zip(automaton.sinks, waits, strict=True))

    (before, theirs), (after, ours) = described(*old), described(*new)
    is_open = ~np.array(old[0].sinks)
    weights, unmatched = np.tile(is_open / max(is_open.sum(), 1), (len(ours), 1)), []
    for state, own in enumerate(ours):
        if alike := [i for i, other in enumerate(theirs) if other == own]:
            nearest = min(alike, key=lambda i: abs(before[i] - after[state]))
            weights[state] = np.arange(len(theirs)) == nearest
        elif own[1]:
            unmatched.append(" & ".join(map(spelled, sorted(own[1]))))
    return weights, " or ".join(list(dict.fromkeys(unmatched))[:4])


def _number_map(theirs: _Learners, ours: _Learners, before: int, after: int) -> np.ndarray:
    """An agent keeps the weights of its one-hot number, and a new one gets the mean of them."""
    matrix = np.zeros((after, before))
    for number, agent in enumerate(ours.agents if before and after else ()):
        known = (
            [theirs.agents.index(agent)] if agent in theirs.agents else range(len(theirs.agents))
        )
        matrix[number, known] = 1 / len(known)
    return matrix


def _between_families(paths: Sequence[Path]) -> dict[Path, Path]:
    """Where an actor's hidden layers are in a Q-network, or the reverse, each with its own path."""
    if any(path[0] == "actor" for path in paths):
        moved = {path[1:]: path for path in paths if path[0] == "actor"}
    else:
        moved = {("actor", *path): path for path in paths}
    layers = {name for path in moved for name in path[-2:-1] if re.fullmatch(r"Dense_\d+", name)}
    last = max(layers, key=lambda name: (len(name), name), default=None)
    return {new: old for new, old in moved.items() if new[-2:-1] != (last,)}


def _groups(learner: Learner) -> list[_Learners]:
    if isinstance(learner, MixedTeam):
        return [_Learners(own, key) for key, own in learner.learners.items()]
    return [_Learners(learner, None)]


def _copies(origin: _Copy, source: PyTree) -> int:
    """Joint PPO has one copy of its networks for all agents."""
    return len(jax.tree.leaves(origin.group.own(source))[0]) if origin.number else 1


def _rows(kernel: Array, rows: np.ndarray) -> Array:
    return jnp.pad(kernel, [(0, 1), (0, 0)])[rows]


def _product(matrix: np.ndarray, kernel: Array) -> Array:
    return jnp.dot(matrix.astype(np.float32), kernel, precision="highest")


def _path(keys: Sequence[Any]) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _by_path(tree: PyTree) -> dict[Path, Any]:
    return {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Path) -> str:
    """A layer's name, such as critic/Dense_0."""
    return "/".join(x for x in path[:-1] if x != "params") or path[-1]


def _listed(shapes: Sequence[tuple[int, ...]]) -> str:
    return " and ".join(map(str, shapes))
