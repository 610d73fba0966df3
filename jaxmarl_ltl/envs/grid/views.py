"""What part of a grid each player sees, and the published encodings of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxmarl_ltl._batching import lookup
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.envs.protocol import Box
from jaxmarl_ltl.errors import UserError


class Window(NamedTuple):
    """How far a player sees, in a view turned so that it faces up."""

    ahead: int
    behind: int
    aside: int


LOCAL = Window(ahead=9, behind=1, aside=5)


@dataclass(frozen=True)
class View:
    """A window onto a map, or with `window=None` the whole map with north up."""

    grid: Grid
    window: Window | None

    @classmethod
    def choose(cls, grid: Grid, fully_observable: bool, egocentric: bool) -> "View":
        """The global, focal or local view."""
        if not fully_observable:
            if egocentric:
                raise UserError(
                    "'egocentric' turns the whole map, so it needs fully_observable=true. "
                    "The local view always turns with the player."
                )
            return cls(grid, LOCAL)
        reach = max(grid.rows, grid.columns) - 1
        return cls(grid, Window(reach, reach, reach) if egocentric else None)

    @property
    def shape(self) -> tuple[int, int]:
        if self.window is None:
            return self.grid.rows, self.grid.columns
        return self.window.ahead + self.window.behind + 1, 2 * self.window.aside + 1

    def look(
        self, board: UInt8[Array, "cells"], cells: Int[Array, "agents"], facings: Array
    ) -> tuple[UInt8[Array, "agents seen"], Int[Array, "agents seen"]]:
        """What each player sees of the board, row by row, and which cells those are.

        Off the map the value is 0 and the cell negative. This is the costly part of observing:
        pack what a cell shows into one byte, look once, and find players by comparing cells.
        """
        if self.window is None:
            shape = (len(cells), self.grid.size)
            return jnp.broadcast_to(board, shape), jnp.broadcast_to(jnp.arange(shape[1]), shape)
        x_part, y_part = self._tables
        y, x = jnp.divmod(cells, self.grid.columns)
        visible = lookup(x_part, 4 * x + facings) + lookup(y_part, 4 * y + facings)
        # Unlike a pad, a border on both sides is not folded into the gather, which would slow it.
        border = jnp.zeros(1, board.dtype)
        return lookup(jnp.concatenate([border, board, border]), visible + 1), visible

    def stack(self, planes: Sequence[Bool[Array, "agents seen"]]) -> UInt8[Array, "agents ..."]:
        """Binary planes, shaped [agents, planes, height, width]."""
        joined = jnp.concatenate([plane.astype(jnp.uint8) for plane in planes], axis=1)
        return joined.reshape(len(joined), len(planes), *self.shape)

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """What a viewer's x and its y, each with its facing, contribute to the cells in view.

        Apart, the two stay small on a large map. Off the map either makes the sum negative.
        """
        assert self.window is not None
        ahead, behind, aside = self.window
        y, x = np.mgrid[-ahead : behind + 1, -aside : aside + 1].reshape(2, -1)
        dtype = np.int16 if 2 * self.grid.size < 2**15 else np.int32

        def table(offsets: list[np.ndarray], length: int, stride: int) -> np.ndarray:
            reached = np.arange(length)[:, None, None] + np.array(offsets)
            inside = (reached >= 0) & (reached < length)
            return np.where(inside, reached * stride, -self.grid.size).reshape(-1, x.size)

        x_part = table([x, -y, -x, y], self.grid.columns, 1)
        y_part = table([y, x, -y, -x], self.grid.rows, self.grid.columns)
        return x_part.astype(dtype), y_part.astype(dtype)


def flat_space(fields: Mapping[str, Box]) -> Box:
    return Box((sum(math.prod(box.shape) for box in fields.values()),), jnp.float32)


def flatten(values: Mapping[str, Array], fields: Mapping[str, Box]) -> Float[Array, "agents size"]:
    """The published vector: fields in ASCII order, each divided by its largest code."""
    scaled = [
        values[name].reshape(len(values[name]), -1).astype(jnp.float32) / fields[name].high
        for name in sorted(fields)
    ]
    return jnp.concatenate(scaled, axis=1)
