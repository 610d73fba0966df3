"""Drawing wires."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.connector.state import (
    EMPTY,
    HEAD,
    OWNER,
    TARGET,
    TRAIL,
    ConnectorState,
    codes,
)
from jaxmarl_ltl.envs.grid.geometry import Grid

STAY, UP, RIGHT, DOWN, LEFT = range(5)
WAYS = np.arange(4, dtype=np.int32)  # the moves from `UP` on, which are `Grid.ahead`'s facings


def start(grid: Grid, heads: Int[Array, "agents"], targets: Int[Array, "agents"]) -> ConnectorState:
    count = len(heads)
    board = jnp.zeros(grid.size, codes(HEAD, count).dtype)
    board = _write(_write(board, targets, TARGET), heads, HEAD)
    ways = open_ways(grid, board, heads, targets)
    return ConnectorState(board, heads, targets, ways, jnp.zeros(count, bool), jnp.int32(0))


def advance(
    grid: Grid, reserved: int, state: ConnectorState, actions: Int[Array, "agents"]
) -> ConnectorState:
    """`reserved` is a cell, or `NOWHERE`."""
    legal = (state.open_ways & (actions[:, None] - UP == WAYS)).any(axis=1)
    wanted = jnp.where(legal, grid.ahead(state.heads, actions - UP), state.heads)
    moved = legal & ~outranked(wanted)
    heads = jnp.where(moved, wanted, state.heads)
    board = _write(_write(state.board, state.heads, TRAIL), heads, HEAD)

    crossed = moved & ((heads == reserved) | (state.heads == reserved))
    breached = crossed & (np.arange(len(heads)) != OWNER) & ~state.connected[OWNER]
    ways = open_ways(grid, board, heads, state.targets)
    return ConnectorState(board, heads, state.targets, ways, breached, state.step + 1)


def open_ways(
    grid: Grid,
    board: UInt[Array, "cells"],
    heads: Int[Array, "agents"],
    targets: Int[Array, "agents"],
) -> Bool[Array, "agents 4"]:
    ahead = grid.ahead(heads[:, None], WAYS)  # at an edge the head itself, which is not empty
    free = (lookup(board, ahead) == EMPTY) | (ahead == targets[:, None])
    return free & (heads != targets)[:, None]


def outranked(wanted: Int[Array, "agents"]) -> Bool[Array, "agents"]:
    """Who wants the same cell as an agent of a higher index."""
    return ((wanted[:, None] == wanted) & ~np.tri(len(wanted), dtype=bool)).any(axis=1)


def _write(
    board: UInt[Array, "cells"], cells: Int[Array, "agents"], kind: int
) -> UInt[Array, "cells"]:
    for cell, code in zip(cells, codes(kind, len(cells)), strict=True):
        board = jnp.where(np.arange(len(board)) == cell, code, board)
    return board
