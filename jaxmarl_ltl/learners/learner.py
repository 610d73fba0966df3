"""What every learner provides, and how a budget of steps becomes updates."""

from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._settings import Between, convert
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Observation, Policy
from jaxmarl_ltl.games.rollout import Totals

Steps = Annotated[int, Between(1)]


@dataclass(frozen=True)
class Budget:
    """`updates` updates, each of `rollout_steps` steps in each of `num_envs` environments.

    The device counts updates and the host multiplies, so step counts pass 2^31 safely.
    """

    updates: int
    num_envs: int
    rollout_steps: int

    @classmethod
    def fit(cls, steps: int, num_envs: int, rollout_steps: int) -> "Budget":
        """Round `steps` up to whole updates. A budget below one update shrinks the batch."""
        steps = convert("steps", steps, Steps)
        rollout_steps = min(rollout_steps, steps)
        num_envs = min(num_envs, -(-steps // rollout_steps))
        updates = -(-steps // (num_envs * rollout_steps))
        if updates >= 2**31:
            raise UserError(f"{steps:,} steps make over 2^31 updates. Use more environments.")
        return cls(updates, num_envs, rollout_steps)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def steps(self) -> int:
        """Joint environment steps in all."""
        return self.updates * self.steps_per_update


@struct.dataclass
class Metrics:
    """What one update saw."""

    totals: Totals  # over the episodes that ended
    losses: dict[str, Float[Array, "agents"]]  # means over the gradient steps


class Learner(Protocol):
    """Pure functions over a training state, whose `params` have a leading agent axis."""

    @property
    def budget(self) -> Budget: ...

    def init(self, key: PRNGKeyArray) -> Any: ...

    def act(
        self, params: Any, obs: Observation, mask: Bool[Array, "agents actions"], key: PRNGKeyArray
    ) -> Int[Array, "agents"]: ...

    def update(
        self, state: Any, trainable: Bool[Array, "agents"] | None = None
    ) -> tuple[Any, Metrics]: ...

    def policy(self, params: Any, agent: int) -> Policy: ...
