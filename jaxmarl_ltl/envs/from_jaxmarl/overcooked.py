"""Overcooked, as JaxMARL implements it."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree, UInt8

from jaxmarl_ltl._core.settings import Count
from jaxmarl_ltl._core.spaces import Box
from jaxmarl_ltl.envs.from_jaxmarl.adapter import FromJaxMARL, WrappedState
from jaxmarl_ltl.envs.from_jaxmarl.stepping import Inner, jaxmarl_module
from jaxmarl_ltl.errors import resolve_name

_NOTHING, _ONION, _PLATE, _SOUP = 1, 3, 5, 9  # JaxMARL's numbers for what a cook holds
_FULL_POT, _READY_POT = 20, 0  # a pot's status counts down from one to the other


@dataclass(frozen=True)
class Overcooked(FromJaxMARL):
    """Two cooks put three onions in a pot, wait 20 steps, plate the soup and serve it.

    Both see the whole kitchen as a grid. A cook moves up, down, right or left, stays, or interacts
    with what it faces. Each soup that is served pays 20 to both. JaxMARL's shaped reward, for the
    steps of the recipe, is `state.info["shaped_reward"]`.
    """

    idle_action: ClassVar[int] = 4
    atom_meanings: ClassVar[Mapping[str, str]] = {
        "delivered": "some cook has just served a soup",
        "soup_cooking": "some pot is cooking",
        "soup_ready": "some pot holds a finished soup",
        "collision": "a cook tried to step onto free floor, and the other cook blocked it",
        "{agent}_delivered": "the cook has just served a soup",
        "{agent}_potted_onion": "the cook has just put an onion in a pot",
        "{agent}_plated_soup": "the cook has just taken a soup from a pot",
        "{agent}_put_down": "the cook has just left something on a counter",
        "{agent}_holds_onion": "the cook holds an onion",
        "{agent}_holds_plate": "the cook holds an empty plate",
        "{agent}_holds_soup": "the cook holds a soup",
    }

    max_cycles: Count = 400
    """The length of an episode."""

    layout: str = "cramped_room"
    """The name of one of JaxMARL's kitchens."""

    random_reset: bool = False
    """Whether the cooks' places and loads, and the pots' contents, are random at the start."""

    def make(self) -> Inner:
        overcooked = jaxmarl_module("overcooked", "Overcooked")
        layouts = overcooked.overcooked_layouts
        layout = layouts[resolve_name("layout", self.layout, layouts)]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return overcooked.Overcooked(layout, self.random_reset, self.max_cycles)

    def label(
        self, before: PyTree, actions: dict[str, Array], after: PyTree
    ) -> Mapping[str, ArrayLike]:
        had, has = before.agent_inv, after.agent_inv
        let_go = (had != _NOTHING) & (has == _NOTHING)
        delivered = let_go & _faces(before, before.goal_pos)
        potted = let_go & _faces(before, before.pot_pos)

        x, y = (after.pot_pos + self.inner.agent_view_size - 1).T  # the map has a margin
        pots = after.maze_map[y, x, 2]

        # A move turns a cook whether or not it succeeds, so the cook faces where it wanted to go.
        x, y = _in_front(after).T
        moves = jnp.stack([actions[agent] for agent in self.agents]) < self.idle_action
        stayed = (after.agent_pos == before.agent_pos).all(axis=1) & (after.step > before.step)
        return {
            "delivered": delivered.any(),
            "soup_cooking": ((pots > _READY_POT) & (pots <= _FULL_POT)).any(),
            "soup_ready": (pots == _READY_POT).any(),
            "collision": (moves & stayed & ~after.wall_map[y, x]).any(),
            "{agent}_delivered": delivered,
            "{agent}_potted_onion": potted,
            "{agent}_plated_soup": (had == _PLATE) & (has == _SOUP),
            "{agent}_put_down": let_go & ~delivered & ~potted,
            "{agent}_holds_onion": has == _ONION,
            "{agent}_holds_plate": has == _PLATE,
            "{agent}_holds_soup": has == _SOUP,
        }

    @cached_property
    def observation_space(self) -> Box:
        """Most entries are the same in every state of one kitchen, and the bounds say so."""
        low, high = (x.ravel() if self.flat_views else x for x in _bounds(self.inner))
        return Box(low.shape, jnp.float32 if self.flat_views else jnp.uint8, low, high)

    def exploring_reset(self, key: PRNGKeyArray) -> WrappedState:
        """A start as with `random_reset`, from which a soup may be only a few steps away."""
        return self._with_random_starts.reset(key)

    @cached_property
    def _with_random_starts(self) -> "Overcooked":
        return dataclasses.replace(self, random_reset=True)


def _bounds(game: Inner) -> tuple[UInt8[np.ndarray, "height width planes"], ...]:
    """The least and the greatest value of each entry of a view, in JaxMARL's order of planes."""

    def cells(name: str) -> Bool[np.ndarray, "height width"]:
        numbers = np.arange(game.height * game.width).reshape(game.height, game.width)
        return np.isin(numbers, np.asarray(game.layout[f"{name}_idx"]))

    wall, pot, onions, plates, hatch = map(
        cells, ("wall", "pot", "onion_pile", "plate_pile", "goal")
    )
    floor, table, never = ~wall, wall & ~(pot | onions | plates | hatch), np.zeros_like(wall)
    beside_floor = np.any([np.roll(floor, by, axis) for by in (-1, 1) for axis in (0, 1)], axis=0)
    counter = table & beside_floor
    loose = floor | counter  # where a thing can lie, or be held
    low = [*[never] * 10, pot, table & ~counter, onions, never, plates, hatch, *[never] * 10]
    high = [
        *[floor] * 10,  # the cooks' places and directions
        *(pot, table, onions, never, plates, hatch),
        *(3 * pot, never, 3 * (pot | loose), never),  # onions in pots and in soups
        *((_FULL_POT - 1) * pot, pot | loose),  # a pot's timer, and finished soups
        *(loose, loose, never, ~never),  # plates, onions, tomatoes, and whether the end is near
    ]
    return tuple(np.stack(planes, axis=-1).astype(np.uint8) for planes in (low, high))


def _in_front(state: PyTree) -> Int[Array, "agents 2"]:
    return state.agent_pos.astype(jnp.int32) + state.agent_dir


def _faces(state: PyTree, cells: Int[Array, "cells 2"]) -> Bool[Array, "agents"]:
    return (_in_front(state)[:, None] == cells.astype(jnp.int32)).all(axis=-1).any(axis=-1)
