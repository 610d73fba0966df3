"""The data of a Harvest episode."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt8

EVENTS = ("apple_collected", "punishment_received", "zapped")


@struct.dataclass
class HarvestState:
    apples: Bool[Array, "cells"]
    beams: UInt8[Array, "cells"]  # 1 where a zap passed or struck on the latest step
    cells: Int[Array, "agents"]  # an absent player keeps its last cell and facing
    facings: Int[Array, "agents"]
    cooldowns: Int[Array, "agents"]
    absences: Int[Array, "agents"]  # the respawn timer, which is 0 for a present player
    ever: Bool[Array, "events agents"]  # which of `EVENTS` have happened to whom
    step: Int[Array, ""]


@struct.dataclass
class HarvestNoise:
    """Uniform draws. A chance succeeds if its draw is below it.

    A returning player takes the free outer spawn of rank ⌊draw × how many are free⌋, in reading
    order, and the facing ⌊draw × 4⌋.
    """

    growth: Float[Array, "cells"]
    respawn_cells: Float[Array, "agents"]
    respawn_facings: Float[Array, "agents"]
    ending: Float[Array, ""]
