"""Which reactions start on a step, and which slots they take."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8

from jaxmarl_ltl._core.batching import lookup, put
from jaxmarl_ltl._core.random import choose
from jaxmarl_ltl.envs.chemistry.reactions import ACTIVATED, Reaction
from jaxmarl_ltl.envs.chemistry.state import MAX_REACTANTS, NO_REACTION, ChemistryNoise
from jaxmarl_ltl.envs.grid.geometry import NOWHERE, Grid

_RANGE = ((0, -1), (-1, 0), (0, 0), (1, 0), (0, 1))  # in reading order
_NOTHING = 255  # pads a short list of reactants


class Started(NamedTuple):
    compounds: UInt8[Array, "slots"]  # `ACTIVATED` where reserved
    products: UInt8[Array, "slots"]  # of those reserved on this step; 0 elsewhere
    reacting: Int[Array, "agents"]


class Reactor:
    """A variant's reactions as tables."""

    def __init__(self, grid: Grid, compounds: Sequence[str], reactions: Sequence[Reaction]) -> None:
        self._grid = grid
        self._in_range = grid.offset(*np.transpose(_RANGE))
        self._reactants = np.full((len(reactions), MAX_REACTANTS), _NOTHING, np.uint8)
        self._products = np.zeros_like(self._reactants)
        for row, (_, reactants, products) in enumerate(reactions):
            self._reactants[row, : len(reactants)] = [compounds.index(c) for c in reactants]
            self._products[row, : len(products)] = [compounds.index(c) for c in products]
        self._once, self._twice = (_needed(self._reactants, times) for times in (1, 2))

    def start(
        self,
        compounds: UInt8[Array, "slots"],
        trying: Bool[Array, "slots"],
        players: Int[Array, "agents"],
        noise: ChemistryNoise,
    ) -> Started:
        """Give every initiator its turn. The loop has no cap, and skips those with no prospect."""

        def waiting(loop: tuple[Array, Started]) -> Array:
            return loop[0].min() < jnp.inf

        def next_turn(loop: tuple[Array, Started]) -> tuple[Array, Started]:
            turns, started = loop
            slot = turns.argmin()
            started = self._initiate(slot, compounds[slot], started, players, noise)
            return turns.at[slot].set(jnp.inf), started

        turns = jnp.where(trying & self._has_prospects(compounds, players), noise.turns, jnp.inf)
        nothing_yet = Started(compounds, 0 * compounds, jnp.full_like(players, NO_REACTION))
        return jax.lax.while_loop(waiting, next_turn, (turns, nothing_yet))[1]

    def _has_prospects(self, compounds: Array, players: Array) -> Bool[Array, "slots"]:
        """Whether every kind of reactant of some reaction of the slot's compound is in range."""
        own, size = _bit(compounds), self._grid.size
        here = own[:size].at[players].set(own[players] | own[size:])
        near = functools.reduce(operator.or_, self._grid.around(here, _RANGE))
        near = jnp.concatenate([near, near[players]])
        usable = (jnp.where(near & needs == needs, needs, 0) for needs in np.unique(self._once))
        return functools.reduce(operator.or_, usable) & own != 0

    def _initiate(
        self, slot: Array, compound: Array, started: Started, players: Array, noise: ChemistryNoise
    ) -> Started:
        size = self._grid.size
        ground = lookup(self._in_range, jnp.where(slot < size, slot, lookup(players, slot - size)))
        carriers = (players[:, None] == ground).any(axis=1)
        vesicles = jnp.where(carriers, size + np.arange(len(players)), NOWHERE)
        slots = jnp.concatenate([ground, vesicles])
        held = jnp.where(slots == NOWHERE, ACTIVATED, lookup(started.compounds, slots))

        copies = (held[:, None] == held).sum(axis=1)
        once, twice = (jnp.bitwise_or.reduce(_bit(held) * (copies >= n)) for n in (1, 2))
        missing = (self._once & ~once) | (self._twice & ~twice)
        feasible = (missing == 0) & (self._once & _bit(compound) != 0)
        reaction = choose(noise.reactions[slot], feasible)
        reactants = jnp.where(feasible.any(), lookup(self._reactants, reaction), _NOTHING)

        on_ground, places = np.arange(len(slots)) < len(ground), jnp.full(len(slots), -1)
        for k, draw in enumerate(noise.reactants[slot]):
            eligible = (held == reactants[k]) & (places < 0)
            eligible &= on_ground == (eligible & on_ground).any()
            places = jnp.where(np.arange(len(slots)) == choose(draw, eligible), k, places)

        taken = jnp.where(places < 0, NOWHERE, slots)
        return Started(
            put(started.compounds, taken, ACTIVATED),
            put(started.products, taken, lookup(lookup(self._products, reaction), places)),
            jnp.where(places[len(ground) :] < 0, started.reacting, reaction),
        )


def _bit(compounds: Array) -> Array:
    return jnp.uint32(1) << compounds.astype(jnp.uint32)


def _needed(reactants: np.ndarray, times: int) -> np.ndarray:
    """For each reaction, the compounds that it needs that many times, as a set of bits."""
    copies = (reactants[:, :, None] == np.arange(32)).sum(axis=1)
    return ((copies >= times) << np.arange(32)).sum(axis=1).astype(np.uint32)
