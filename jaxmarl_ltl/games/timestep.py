"""What a game tells a learner."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PyTree

ASKED = "asked"


@struct.dataclass
class Observation:
    """The environment's view, kept compact, beside the game's own features.

    The parts stay apart so that a learner can store the view once and relabel the monitor.
    """

    view: PyTree[Array]
    monitor: Float[Array, "*batch monitor_features"]
    clock: Float[Array, "*batch clock_features"]  # t/H, or empty if the game hides it

    def vector(self) -> Float[Array, "*batch features"]:
        """Everything as one float32 vector, for a dense network. Leading axes are kept."""
        return jnp.concatenate(self.parts(), axis=-1)

    def parts(self) -> list[Float[Array, "*batch _"]]:
        """What `vector` joins."""
        batch = self.clock.shape[:-1]
        views = [x.reshape(*batch, -1).astype(jnp.float32) for x in jax.tree.leaves(self.view)]
        return [*views, self.monitor, self.clock]


def with_asked(view: Any, planes: Any) -> dict[str, Any]:
    """A view, or its space, with the planes that mark what formulas ask about."""
    can_join = isinstance(view, dict) and ASKED not in view
    return {**(view if can_join else {"view": view}), ASKED: planes}


@struct.dataclass
class TimeStep:
    """One step of one episode. `obs` and `mask` have a leading agent axis.

    The first four fields are what to act on next, so once an episode ends they belong to the
    new one. All the others describe the step just taken, from before any reset.
    """

    obs: Observation
    mask: Bool[Array, "agents actions"]
    global_state: Observation
    monitor_state: Int[Array, "objectives"]

    final_obs: Observation
    final_mask: Bool[Array, "agents actions"]
    final_global_state: Observation
    final_monitor_state: Int[Array, "objectives"]

    rewards: Float[Array, "agents"]
    native_rewards: Float[Array, "agents"]  # the environment's own, whatever the game pays
    labels: Bool[Array, "atoms"]
    done: Bool[Array, ""]
    terminated: Bool[Array, ""]
    truncated: Bool[Array, ""]
    discount: Float[Array, ""]  # the weight of `final_obs`'s value in a target: 1, or 0 at an end
    satisfied: Bool[Array, "agents"]  # the verdicts if `done`, and otherwise false
    violation: Bool[Array, ""]  # of the safety formula; true at most once in an episode
    fault: Bool[Array, ""]  # of the shield; once true it stays so, with empty masks
    overflow: Bool[Array, ""]  # of a bounded loop in the rules; the rewards are then NaN
    joint_mask: Bool[Array, "joint_actions"] | None = None  # under a joint shield alone
    final_joint_mask: Bool[Array, "joint_actions"] | None = None
