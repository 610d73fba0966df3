"""The data of a Connector episode."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt

EMPTY, TRAIL, HEAD, TARGET = range(4)
"""Agent 0's codes on the board. Those of each further agent are 3 higher."""

OWNER = 0
"""The only agent that any board reserves a cell for."""


@struct.dataclass
class ConnectorState:
    board: UInt[Array, "cells"]
    heads: Int[Array, "agents"]
    targets: Int[Array, "agents"]
    open_ways: Bool[Array, "agents 4"]  # the legal moves; follows from the fields above
    breached: Bool[Array, "agents"]  # the reservation, in the last step
    step: Int[Array, ""]

    @property
    def connected(self) -> Bool[Array, "agents"]:
        return self.heads == self.targets

    @property
    def finished(self) -> Bool[Array, "agents"]:
        """Connected or blocked."""
        return ~self.open_ways.any(axis=1)

    @property
    def legal(self) -> Bool[Array, "agents actions"]:
        return jnp.hstack([np.ones((len(self.heads), 1), bool), self.open_ways])


def codes(kind: int, agents: int) -> UInt[np.ndarray, "agents"]:
    """Each agent's code for a `TRAIL`, a `HEAD` or a `TARGET`."""
    return (3 * np.arange(agents) + kind).astype(np.min_scalar_type(3 * agents))
