"""The atoms of Flatland."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmarl_ltl.envs.flatland.state import (
    COLUMNS,
    ROWS,
    STATUSES,
    STOPPED,
    TRACK_ROW,
    FlatlandState,
)

_FLAGS = (
    "malfunction",
    "malfunction_off_map",
    "off_map",
    "at_target",
    "deadlocked",
    "stopped_by_conflict",
    "yields_to_agent_{other}_ok",
)
_CELLS = tuple(f"at_{row}_{column}" for row in range(ROWS) for column in range(COLUMNS))

ATOMS = tuple(
    f"agent_{train}_{suffix.format(other=1 - train)}"
    for train in range(2)
    for suffix in (*STATUSES, *_FLAGS, *_CELLS)
)
LOCAL_ALPHABETS = tuple(
    (f"agent_{train}_yields_to_agent_{1 - train}_ok", "agent_0_deadlocked", "agent_1_deadlocked")
    for train in range(2)
)
MEANINGS = {
    "{agent}_waiting": "the train has the status waiting",
    "{agent}_ready_to_depart": "it is ready to depart",
    "{agent}_moving": "it is moving",
    "{agent}_stopped": "it is stopped",
    "{agent}_done": "it has arrived",
    "{agent}_at_{row}_{column}": "it occupies that cell",
    "{agent}_off_map": "it occupies no cell",
    "{agent}_at_target": "it has arrived",
    "{agent}_stopped_by_conflict": "it is stopped, even by choice",
    "{agent}_deadlocked": (
        "it was deadlocked on the last step; facing the other train is not enough"
    ),
    "{agent}_yields_to_{other}_ok": (
        "it did not enter or advance on the last step while the other was unfinished; arriving "
        "is no breach"
    ),
    "{agent}_malfunction": "never",
    "{agent}_malfunction_off_map": "never",
}


def label(state: FlatlandState) -> Bool[Array, "atoms"]:
    never = jnp.zeros(2, bool)
    flags = {
        "malfunction": never,
        "malfunction_off_map": never,
        "off_map": ~state.on_track,
        "at_target": state.done,
        "deadlocked": state.deadlocked,
        "stopped_by_conflict": state.status == STOPPED,
        "yields_to_agent_{other}_ok": ~state.yield_broken,
    }
    cells = TRACK_ROW * COLUMNS + state.columns
    by_train = [
        state.status[:, None] == np.arange(len(STATUSES)),
        jnp.stack([flags[name] for name in _FLAGS], axis=1),
        state.on_track[:, None] & (cells[:, None] == np.arange(len(_CELLS))),
    ]
    return jnp.hstack(by_train).ravel()
