"""Joint actions are numbered with agent 0's action as the highest digit."""

from typing import Any

import numpy as np
from jaxtyping import Int


def places(agents: int, actions: int) -> Int[np.ndarray, "agents"]:
    """What one of each agent's action adds to the number."""
    return actions ** np.arange(agents, dtype=np.int32)[::-1]


def joint_actions(agents: int, actions: int) -> Int[np.ndarray, "joint_actions agents"]:
    """Each joint action's parts."""
    return np.indices([actions] * agents, np.int32).reshape(agents, -1).T


def all_combinations(each: Any) -> Any:
    """From [..., agents, actions], the product of each joint action's parts: whether all are
    allowed, or their probability. It keeps to NumPy or to JAX."""
    *batch, agents, _ = each.shape
    joint = each[..., 0, :]
    for agent in range(1, agents):
        size = joint.shape[-1] * each.shape[-1]
        joint = (joint[..., :, None] * each[..., agent, None, :]).reshape(*batch, size)
    return joint
