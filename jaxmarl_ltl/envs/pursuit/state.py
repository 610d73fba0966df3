"""The data of a Pursuit Evasion episode."""

from flax import struct
from jaxtyping import Array, Bool, Int

NO_SLIP = -1

Slips = Int[Array, "agents"]
"""The noise: the action that replaces each agent's own, or `NO_SLIP`."""


@struct.dataclass
class PursuitState:
    cells: Int[Array, "agents"]  # the guard's first
    ending: Bool[Array, ""]  # the next step terminates the episode
    collision_ever: Bool[Array, ""]
    step: Int[Array, ""]
