"""What PPO carries between updates, and what its losses read."""

from typing import Any, ClassVar

from flax import struct
from jaxtyping import Array

from jaxmarl_ltl.learners.learner import TrainingState
from jaxmarl_ltl.learners.ppo.critics import Estimates
from jaxmarl_ltl.learners.ppo.networks import Pair
from jaxmarl_ltl.networks.torsos import Memory


@struct.dataclass
class PPOState(TrainingState):
    """`params` has an "actor" and a "critic". The actor's memory is in `episodes`."""

    critic_memory: Memory = None
    constraint: Any = None

    env_axes: ClassVar[dict[str, int]] = {"episodes": 0, "critic_memory": 0}


@struct.dataclass
class Samples:
    """With leading axes [steps, streams]."""

    obs: Any  # a `Pair`, in which the critic's is None unless it is central
    mask: Array
    actions: Array
    starts: Array
    memories: Pair  # at the first step alone
    log_probabilities: Array
    estimates: Estimates
    actor_weights: Array
    critic_weights: Array
