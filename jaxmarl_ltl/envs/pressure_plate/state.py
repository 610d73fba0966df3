"""The data of a Pressure Plate episode."""

from flax import struct
from jaxtyping import Array, Bool, Int

RUNNER = -1
"""The last agent. Each one before it holds the door of its own number."""

Order = Int[Array, "agents"]
"""The noise: the agents' numbers, the first mover's first."""


@struct.dataclass
class PressurePlateState:
    """The three flags describe the last step. Doors and the goal follow from the cells."""

    cells: Int[Array, "agents"]
    hold_breach: Bool[Array, "doors"]  # the holder left its plate
    wait_breach: Bool[Array, "doors"]  # the runner aimed at the closed door
    crossing: Bool[Array, "doors"]  # the runner entered the door, or left it towards the goal
    step: Int[Array, ""]
