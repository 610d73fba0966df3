"""The data of a Gift Refinements episode."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int, UInt8

EVENTS = (
    "token_collected",
    "gift_given",
    "gift_received",
    "refined_gift_received",
    "tokens_consumed",
)


@struct.dataclass
class GiftState:
    tokens: Bool[Array, "cells"]
    beams: UInt8[Array, "cells"]  # 1 where a gift beam passed or struck on the latest step
    cells: Int[Array, "agents"]
    facings: Int[Array, "agents"]
    cooldowns: Int[Array, "agents"]
    inventories: Int[Array, "agents grades"]  # raw first
    ever: Bool[Array, "events agents"]  # which of `EVENTS` have happened to whom
    step: Int[Array, ""]


@struct.dataclass
class GiftNoise:
    """Uniform draws. A chance succeeds if its draw is below it."""

    growth: Float[Array, "cells"]
    ending: Float[Array, ""]
