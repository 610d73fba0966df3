"""Cells, their coordinates and their neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped, UInt8

from jaxmarl_ltl._core.batching import lookup, overwrite

Coordinate = TypeVar("Coordinate", int, Array, np.ndarray)

NOWHERE = -1
"""The cell of an absent player, or of a step off the map."""


def turned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Offsets given for a player who faces north, stacked for each of the four facings."""
    return np.array([x, -y, -x, y]), np.array([y, x, -y, -x])


@dataclass(frozen=True)
class Grid:
    """A rectangle, with x growing eastward and y southward. A torus has no edges."""

    rows: int
    columns: int
    torus: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def cell(self, x: Coordinate, y: Coordinate) -> Coordinate:
        return y * self.columns + x

    @property
    def coordinates(self) -> tuple[Int[np.ndarray, "cells"], Int[np.ndarray, "cells"]]:
        """The x and the y of every cell."""
        y, x = np.divmod(np.arange(self.size, dtype=np.int32), self.columns)
        return x, y

    def offset(self, east: npt.ArrayLike, south: npt.ArrayLike) -> Int[np.ndarray, "cells ..."]:
        """For every cell, the cells at these offsets from it, or `NOWHERE`."""
        x, y = map(np.add.outer, self.coordinates, (east, south))
        inside = self.torus | ((x >= 0) & (x < self.columns) & (y >= 0) & (y < self.rows))
        cells = self.cell(x % self.columns, y % self.rows)
        return np.where(inside, cells, NOWHERE).astype(np.int32)

    def ahead(self, cells: Int[Array, "*shape"], facings: ArrayLike) -> Int[Array, "*shape"]:
        """The neighbouring cells, or at an edge the cells themselves."""
        return lookup(self._neighbours, 4 * cells + facings)

    def towards(self, cells: Int[Array, "*shape"], directions: Array) -> Int[Array, "*shape"]:
        """The cells that a `Direction` leads to, or at an edge the cells themselves."""
        moved = self.ahead(cells, lookup(np.array([0, 0, 2, 3, 1]), directions))
        return jnp.where(directions > 0, moved, cells)

    def around(
        self, board: Shaped[Array, "cells"], offsets: Sequence[tuple[int, int]]
    ) -> list[Shaped[Array, "cells"]]:
        """For each offset, what lies there from every cell of a bounded map, and 0 off it."""
        assert not self.torus
        reach = max((abs(self.cell(*offset)) for offset in offsets), default=0)
        border = jnp.zeros(reach, board.dtype)
        padded = jnp.concatenate([border, board, border])
        return [
            padded[reach + self.cell(*offset) :][: self.size] * (self.offset(*offset) != NOWHERE)
            for offset in offsets
        ]

    def occupancy(self, cells: Int[Array, "agents"]) -> Bool[Array, "agents cells"]:
        """One map per agent, true where it stands."""
        return cells[:, None] == jnp.arange(self.size)

    def mark(self, cells: Int[Array, "*shape"], codes: ArrayLike = 1) -> UInt8[Array, "cells"]:
        """A map of zeros with codes at some cells. `NOWHERE` is skipped."""
        return overwrite(jnp.zeros(self.size, jnp.uint8), cells, codes)

    @cached_property
    def _neighbours(self) -> np.ndarray:
        reached = self.offset(*turned(np.array(0), np.array(-1)))
        here = np.arange(self.size, dtype=np.int32)[:, None]
        return np.where(reached == NOWHERE, here, reached).ravel()
