"""The data of a warehouse episode."""

import enum

from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup

UP, DOWN, LEFT, RIGHT = range(4)

Draws = Int[Array, "goals"]
"""The noise: for each goal, the rank of the next request among the shelves not requested."""


class Action(enum.IntEnum):
    """Any other number waits."""

    WAIT = 0
    FORWARD = 1
    TURN_LEFT = 2
    TURN_RIGHT = 3
    TOGGLE_LOAD = 4


@struct.dataclass
class Breaches:
    """Who broke which rule of the queue in the last step."""

    yielding: Bool[Array, "agents"]
    lane: Bool[Array, "agents"]
    progress: Bool[Array, "agents"]


@struct.dataclass
class RwareState:
    """No two robots share a cell, nor do two shelves. So a load is the shelf on a robot's cell."""

    cells: Int[Array, "agents"]
    headings: Int[Array, "agents"]
    loaded: Bool[Array, "agents"]
    has_delivered: Bool[Array, "agents"]  # the second half of a two-stage reward is due
    shelves: Int[Array, "shelves"]  # their cells
    requests: Int[Array, "requests"]  # shelf numbers
    breaches: Breaches
    idle: Int[Array, ""]  # steps since the last delivery
    step: Int[Array, ""]

    @property
    def requested_cells(self) -> Int[Array, "requests"]:
        return lookup(self.shelves, self.requests)

    @property
    def carriers(self) -> Bool[Array, "agents"]:
        """The robots whose load is requested."""
        return self.loaded & among(self.cells, self.requested_cells)

    def standing(self, shelf_cells: Int[Array, "some"]) -> Bool[Array, "some"]:
        """Which of the shelves on these cells nobody carries."""
        return ~among(shelf_cells, self.cells, where=self.loaded)


def among(
    cells: Int[Array, "*shape"], others: Int[Array, "others"], where: Array | bool = True
) -> Bool[Array, "*shape"]:
    """Which cells are one of the others, counting only those `where` selects."""
    return ((cells[..., None] == others) & where).any(axis=-1)
