"""The data of a CookingZoo episode."""

import enum

from flax import struct
from jaxtyping import Array, Bool, Int

FOODS = ("tomato", "lettuce", "carrot", "banana")


class Action(enum.IntEnum):
    """The four directions are also the facings. Any other number waits."""

    WAIT = 0
    LEFT = 1
    RIGHT = 2
    DOWN = 3
    UP = 4
    USE = 5
    TAKE_FROM_PLATE = 6
    CHOP = 7


@struct.dataclass
class Contents:
    """What some hands or stations hold: each has a plate with its foods, one food, or nothing."""

    plates: Bool[Array, "*places plates"]
    foods: Bool[Array, "*places foods"]  # including those on a plate
    has_plate: Bool[Array, "*places"]
    has_raw: Bool[Array, "*places"]
    has_chopped: Bool[Array, "*places"]  # and no plate

    @property
    def empty(self) -> Bool[Array, "*places"]:
        return ~(self.has_plate | self.has_raw | self.has_chopped)


@struct.dataclass
class CookingZooState:
    """A held thing is on its cook's cell, and a plated food on its plate's."""

    cells: Int[Array, "agents"]
    facings: Int[Array, "agents"]
    plates: Int[Array, "plates"]  # their cells
    foods: Int[Array, "foods"]  # their cells, in the order of `FOODS`
    chopped: Bool[Array, "foods"]
    layers: Int[Array, "foods"]  # 1 for the first food on a plate, and 0 off a plate
    bad_delivery: Bool[Array, "agents"]  # in the last step
    hatches_swapped: Bool[Array, ""]  # in the observation only
    step: Int[Array, ""]

    def contents(self, cells: Int[Array, "*places"]) -> Contents:
        plates, foods = self.plates == cells[..., None], self.foods == cells[..., None]
        has_plate = plates.any(axis=-1)
        return Contents(
            plates=plates,
            foods=foods,
            has_plate=has_plate,
            has_raw=(foods & ~self.chopped).any(axis=-1),
            has_chopped=(foods & self.chopped).any(axis=-1) & ~has_plate,
        )
