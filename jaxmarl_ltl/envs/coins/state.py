"""The data of a Coins episode."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt8

COLOURS = {  # their codes are 1 to 5
    "red": (238, 102, 119),
    "blue": (68, 119, 170),
    "yellow": (204, 187, 68),
    "green": (34, 136, 51),
    "purple": (170, 51, 119),
}

# Terrain. The codes of the first three are the observed ones; a site is observed as floor.
VOID, FLOOR, WALL, SITE = range(4)


@struct.dataclass
class CoinsState:
    terrain: UInt8[Array, "cells"]
    coins: UInt8[Array, "cells"]  # 0 for none, or 1 + the player whose colour it has
    cells: Int[Array, "agents"]
    facings: Int[Array, "agents"]
    colours: UInt8[Array, "agents"]
    harmed: Bool[Array, "agents"]  # the partner took this player's colour on the latest step
    step: Int[Array, ""]


@struct.dataclass
class CoinsNoise:
    """Uniform draws. An empty site grows a coin if its draw is below the regrowth rate: of player
    0's colour in the lower half of that range, and of player 1's in the upper."""

    growth: Float[Array, "cells"]
    ending: Float[Array, ""]
