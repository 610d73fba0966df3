"""Cells, their coordinates and their neighbours."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._batching import lookup

Coordinate = TypeVar("Coordinate", int, Array, np.ndarray)


@dataclass(frozen=True)
class Grid:
    """A bounded rectangle, with x growing eastward and y southward."""

    rows: int
    columns: int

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

    def ahead(self, cells: Int[Array, "*shape"], facings: Array) -> Int[Array, "*shape"]:
        """The neighbouring cells, or at an edge the cells themselves."""
        return lookup(self._neighbours, 4 * cells + facings)

    def occupancy(self, cells: Int[Array, "agents"]) -> Bool[Array, "agents cells"]:
        """One map per agent, true where it stands. Comparing is faster than scattering."""
        return cells[:, None] == jnp.arange(self.size)

    @cached_property
    def _neighbours(self) -> np.ndarray:
        x, y = (axis[:, None] for axis in self.coordinates)
        next_x = np.clip(x + np.array([0, 1, 0, -1]), 0, self.columns - 1)
        next_y = np.clip(y + np.array([-1, 0, 1, 0]), 0, self.rows - 1)
        return self.cell(next_x, next_y).ravel().astype(np.int32)
