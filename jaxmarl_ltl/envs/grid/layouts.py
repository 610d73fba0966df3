"""Maps written as text."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from jaxmarl_ltl._core.data import shipped_folder
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.errors import UserError

Rows = tuple[str, ...]
"""A `layout` parameter: a list of rows, or one text with a row on each line."""

_LONGEST_SIDE = 256


@dataclass(frozen=True)
class Layout:
    """A map, as rows of symbols."""

    rows: Rows
    torus: bool = False

    @classmethod
    def read(cls, text: Sequence[str], symbols: str, *, torus: bool = False) -> "Layout":
        """Check a map that may use these symbols."""
        rows = tidy_rows(text)
        if not rows:
            raise UserError("The layout is empty.")
        for y, row in enumerate(rows):
            if unknown := [symbol for symbol in row if symbol not in symbols]:
                raise UserError(
                    f"Row {y} of the layout has the unknown symbol {unknown[0]!r}. "
                    f"Choose from: {' '.join(symbols)}"
                )
            if len(row) != len(rows[0]):
                raise UserError(
                    f"The layout is ragged: row {y} has {len(row)} cells, and row 0 has "
                    f"{len(rows[0])}."
                )
        if max(len(rows), len(rows[0])) > _LONGEST_SIDE:
            raise UserError(f"The layout may have at most {_LONGEST_SIDE} rows and columns.")
        return cls(rows, torus)

    @cached_property
    def grid(self) -> Grid:
        return Grid(len(self.rows), len(self.rows[0]), self.torus)

    def has(self, symbols: str) -> Bool[np.ndarray, "cells"]:
        """Where the map has any of these symbols."""
        return np.array([symbol in symbols for symbol in "".join(self.rows)])

    def find(self, symbols: str) -> Int[np.ndarray, "found"]:
        """Those cells, in reading order."""
        return np.flatnonzero(self.has(symbols)).astype(np.int32)

    def codes(
        self, by_symbol: Mapping[str, float], default: int = 0, dtype: type = np.uint8
    ) -> np.ndarray:
        """A value for each cell, chosen by its symbol."""
        return np.array([by_symbol.get(symbol, default) for symbol in "".join(self.rows)], dtype)


def tidy_rows(text: Sequence[str]) -> Rows:
    """One row for each line, without indentation and blank lines."""
    lines = "\n".join(text).removeprefix("\N{BYTE ORDER MARK}").splitlines()
    return tuple(filter(None, map(str.strip, lines)))


@functools.cache
def shipped_rows(env_name: str, map_name: str) -> Rows:
    return tuple((shipped_folder() / env_name / f"{map_name}.txt").read_text("utf-8").split())


def check_seats(players: int, seats: int) -> None:
    if players > seats:
        raise UserError(f"'num_agents' is {players}, but the map has only {seats} spawn cells.")
