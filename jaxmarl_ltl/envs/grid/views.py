"""What part of a grid each player sees."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt, UInt8

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.grid.geometry import Grid, turned
from jaxmarl_ltl.errors import UserError


class Window(NamedTuple):
    """How far a player sees, in a view turned so that it faces up."""

    ahead: int
    behind: int
    aside: int


LOCAL = Window(ahead=9, behind=1, aside=5)


class Plane(NamedTuple):
    """A map of small codes, in which 0 means nothing there."""

    codes: Int[ArrayLike, "cells"] | Bool[ArrayLike, "cells"]
    largest: int = 1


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
        self, planes: Sequence[Plane], cells: Int[Array, "agents"], facings: Array
    ) -> tuple[list[UInt[Array, "agents seen"]], Int[Array, "agents seen"]]:
        """What each player sees of each plane, row by row, and which cells those are.

        Off the map the codes are 0 and the cell is negative. The gather is the costly part of
        observing, so the planes go through it together, packed into one integer per cell.
        """
        widths = [plane.largest.bit_length() for plane in planes]
        *shifts, bits = itertools.accumulate(widths, initial=0)
        assert bits <= 32
        dtype = np.min_scalar_type(2**bits - 1)
        parts = (jnp.asarray(p.codes, dtype) << s for p, s in zip(planes, shifts, strict=True))
        seen, visible = self._gather(jnp.asarray(sum(parts)), cells, facings)
        return [seen >> s & (2**w - 1) for s, w in zip(shifts, widths, strict=True)], visible

    def stack(self, planes: Sequence[Bool[Array, "agents seen"]]) -> UInt8[Array, "agents ..."]:
        """Binary planes, shaped [agents, planes, height, width]."""
        joined = jnp.concatenate([plane.astype(jnp.uint8) for plane in planes], axis=1)
        return joined.reshape(len(joined), len(planes), *self.shape)

    def _gather(self, board: Array, cells: Array, facings: Array) -> tuple[Array, Array]:
        if self.window is None:
            shape = (len(cells), self.grid.size)
            return jnp.broadcast_to(board, shape), jnp.broadcast_to(jnp.arange(shape[1]), shape)
        x_part, y_part = self._tables
        y, x = jnp.divmod(cells, self.grid.columns)
        visible = lookup(x_part, 4 * x + facings) + lookup(y_part, 4 * y + facings)
        # Unlike a pad, a border on both sides is not folded into the gather, which would slow it.
        border = jnp.zeros(1, board.dtype)
        return lookup(jnp.concatenate([border, board, border]), visible + 1), visible

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """What a viewer's x and its y, each with its facing, contribute to the cells in view.

        Apart, the two stay small on a large map. Off the map either makes the sum negative.
        """
        assert self.window is not None
        ahead, behind, aside = self.window
        y, x = np.mgrid[-ahead : behind + 1, -aside : aside + 1].reshape(2, -1)
        east, south = turned(x, y)
        dtype = np.int16 if 2 * self.grid.size < 2**15 else np.int32

        def table(offsets: np.ndarray, length: int, stride: int) -> np.ndarray:
            reached = np.arange(length)[:, None, None] + offsets
            if self.grid.torus:
                reached %= length
            inside = (reached >= 0) & (reached < length)
            return np.where(inside, reached * stride, -self.grid.size).reshape(-1, x.size)

        x_part = table(east, self.grid.columns, 1)
        y_part = table(south, self.grid.rows, self.grid.columns)
        return x_part.astype(dtype), y_part.astype(dtype)
