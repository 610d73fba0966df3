"""The data of a Territory episode."""

from flax import struct
from jaxtyping import Array, Bool, Float, Int, Int16, UInt8

PAINT, ZAP = 1, 2  # what a cell of `beams` shows


@struct.dataclass
class Blocks:
    """Maps of the resource blocks. All are 0 where there never was one."""

    placed: Bool[Array, "cells"]  # at reset, whether or not it still stands
    health: UInt8[Array, "cells"]  # 0 once destroyed
    owners: UInt8[Array, "cells"]  # 1 + the player, or 0
    ages: Int16[Array, "cells"]  # of the claim, up to `payout_delay`; 0 without an owner
    repair_waits: Int16[Array, "cells"]  # last hit + `repair_delay` - this step, down to 0


@struct.dataclass
class Avatars:
    """Each timer counts the steps until its effect ends: after a hit on step t, `freezes` reads
    `freeze_steps`, and the player acts again on the step that takes it to 0."""

    present: Bool[Array, "agents"]
    doomed: Bool[Array, "agents"]  # vanishes when the next step begins, or has vanished
    cooldowns: Int[Array, "agents"]  # does not fall while frozen
    freezes: Int[Array, "agents"]
    marks: Int[Array, "agents"]


@struct.dataclass
class TerritoryState:
    blocks: Blocks
    avatars: Avatars
    beams: UInt8[Array, "cells"]  # of the latest step
    cells: Int[Array, "agents"]  # a vanished player keeps its last cell and facing
    facings: Int[Array, "agents"]
    ever_claimed: Bool[Array, "agents"]
    ever_paid: Bool[Array, ""]
    step: Int[Array, ""]


@struct.dataclass
class TerritoryNoise:
    """Uniform draws. A chance succeeds if its draw is below it."""

    payouts: Float[Array, "cells"]
    repairs: Float[Array, "cells"]
    ending: Float[Array, ""]
