"""Simultaneous turning and walking."""

import enum

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxmarl_ltl._batching import lookup
from jaxmarl_ltl.envs.grid.geometry import Grid


class Move(enum.IntEnum):
    """The actions of every gridworld. Any other number moves nobody."""

    NOOP = 0
    FORWARD = 1
    BACKWARD = 2
    STEP_LEFT = 3
    STEP_RIGHT = 4
    TURN_LEFT = 5
    TURN_RIGHT = 6


def turn(facings: Int[Array, "agents"], actions: Int[Array, "agents"]) -> Int[Array, "agents"]:
    return (facings + (actions == Move.TURN_RIGHT) - (actions == Move.TURN_LEFT)) & 3


def walk(
    grid: Grid,
    cells: Int[Array, "agents"],
    facings: Int[Array, "agents"],
    actions: Int[Array, "agents"],
    solid: Bool[ArrayLike, "cells"],
    present: Bool[Array, "agents"] | bool = True,
) -> Int[Array, "agents"]:
    """Move everyone whose target is open, was empty beforehand, and is wanted by nobody else.

    So swaps fail, followers are blocked, all contenders lose, and player order plays no part.
    Absent players neither move nor block.
    """
    sideways = (actions == Move.STEP_RIGHT).astype(jnp.int32) - (actions == Move.STEP_LEFT)
    directions = (facings + sideways + 2 * (actions == Move.BACKWARD)) & 3
    walks = present & (actions >= Move.FORWARD) & (actions <= Move.STEP_RIGHT)
    targets = jnp.where(walks, grid.ahead(cells, directions), cells)

    others = ~np.eye(len(cells), dtype=bool) & present
    clashes = others & ((targets[:, None] == cells) | (targets[:, None] == targets))
    return jnp.where(clashes.any(axis=1) | lookup(solid, targets), cells, targets)
