"""How the two trains move."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmarl_ltl.envs.flatland.state import (
    DONE,
    HEADINGS,
    MOVING,
    READY,
    STOPPED,
    TARGETS,
    WAITING,
    FlatlandState,
)

CARRY_ON, LEFT, FORWARD, RIGHT, STOP = range(5)

_GIVES_WAY = np.array([False, True])  # when both ask for one cell


def advance(state: FlatlandState, actions: Int[Array, "agents"]) -> FlatlandState:
    go = (actions >= LEFT) & (actions <= RIGHT)
    at_rest = (state.status == READY) | (state.status == STOPPED)
    asks = (at_rest & go) | ((state.status == MOVING) & (actions != STOP))
    wanted = state.columns + HEADINGS * state.on_track

    occupied = asks & state.on_track[::-1] & (wanted == state.columns[::-1])
    contested = asks[::-1] & (wanted == wanted[::-1])
    # An occupied cell is never vacated: its train stands still, or asks for a head-on swap.
    granted = asks & ~occupied & ~(contested & _GIVES_WAY)
    arrived = granted & (wanted == TARGETS)

    halted = jnp.where(state.on_track, STOPPED, state.status + (state.status == WAITING))
    return FlatlandState(
        status=jnp.where(arrived, DONE, jnp.where(granted, MOVING, halted)),
        columns=jnp.where(granted, wanted, state.columns),
        deadlocked=occupied & occupied[::-1],
        yield_broken=granted & ~arrived & ~state.done[::-1],
        step=state.step + 1,
    )
