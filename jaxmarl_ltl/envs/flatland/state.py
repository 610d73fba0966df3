"""The track, and the data of a Flatland episode. Reversing a pair gives the other train's value."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

ROWS, COLUMNS, TRACK_ROW = 3, 7, 1
ENTRIES, TARGETS = np.array([1, 5], np.int32), np.array([5, 1], np.int32)
EAST, WEST = 1, -1
HEADINGS = np.array([EAST, WEST], np.int32)

STATUSES = ("waiting", "ready_to_depart", "moving", "stopped", "done")
WAITING, READY, MOVING, STOPPED, DONE = range(len(STATUSES))


@struct.dataclass
class FlatlandState:
    status: Int[Array, "agents"]
    columns: Int[Array, "agents"]  # a train's entry until it enters, and its target once done
    deadlocked: Bool[Array, "agents"]  # in the last step
    yield_broken: Bool[Array, "agents"]  # in the last step
    step: Int[Array, ""]

    @property
    def on_track(self) -> Bool[Array, "agents"]:
        return (self.status == MOVING) | (self.status == STOPPED)

    @property
    def done(self) -> Bool[Array, "agents"]:
        return self.status == DONE

    @property
    def distances(self) -> Int[Array, "agents"]:
        return jnp.abs(TARGETS - self.columns)
