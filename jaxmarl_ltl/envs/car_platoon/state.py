"""The data of a Car Platoon episode."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int

FRONT, REAR = slice(None, -1), slice(1, None)
"""Of an array by car, the car before each gap and the car behind it, which that agent drives."""

LeadAction = Int[Array, ""]
"""The noise: what the leader does."""


@struct.dataclass
class CarPlatoonState:
    velocities: Float[Array, "cars"]  # the leader's first
    gaps: Float[Array, "agents"]
    damaged: Bool[Array, "cars"]
    follow_breach: Bool[Array, "agents"]  # in the last step
    lead_breach: Bool[Array, "agents"]  # in the last step
    step: Int[Array, ""]
