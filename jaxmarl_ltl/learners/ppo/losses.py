"""PPO's losses: the critics that estimate advantages, and the objective that the actors follow.

A loss is given for each sample, so that a minibatch can be taken in slices.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from jaxmarl_ltl._core.platforms import scan
from jaxmarl_ltl._core.settings import NonNegative, Probability
from jaxmarl_ltl.games.rollout import Figures, Window
from jaxmarl_ltl.games.timestep import Observation, Playable
from jaxmarl_ltl.learners.experience import Experience, Rollout, StepBudget
from jaxmarl_ltl.learners.optimiser import Positive
from jaxmarl_ltl.networks.network import Architecture, Network, Pair, Team, WithCost
from jaxmarl_ltl.networks.numbering import Numbering
from jaxmarl_ltl.networks.policies import ActionDistribution, ActorHead
from jaxmarl_ltl.networks.value_heads import OpponentModel, ValueHead

PerAgent = Float[Array, "*batch agents"]


@struct.dataclass
class Estimates:
    """Made once per update, with the parameters from before it."""

    predictions: PerAgent
    targets: PerAgent
    advantages: PerAgent
    costs: "Estimates | None" = None  # from a `CostCritic`, with a last axis of limits


@struct.dataclass
class Samples:
    """What the losses read, with leading axes [steps, streams]."""

    obs: Any  # a `Pair`, in which the critic's is None unless it is central
    mask: Array
    actions: Array
    starts: Array
    memories: Pair  # at the first step alone
    log_probabilities: Array
    estimates: Estimates
    actor_weights: Array
    critic_weights: Array


@dataclass(frozen=True)
class Critic(ABC):
    """Says what the outputs of the critics' networks mean, and how they learn.

    The agents' actions have that `numbering`, if they can be listed. Returns lie within `range`,
    and there are that many `limits` on costs.
    """

    numbering: Numbering
    range: tuple[float, float]
    limits: int
    _: KW_ONLY
    gamma: float

    needs_policy: ClassVar[bool] = False  # whether `estimate` reads its `policies`
    fits_one_torso: ClassVar[bool] = True  # whether it can be a last layer on the actor's torso

    @abstractmethod
    def network(self, architecture: Architecture) -> Network | WithCost: ...

    @abstractmethod
    def loss(self, outputs: Array, actions: Array, known: Estimates) -> PerAgent: ...

    @abstractmethod
    def estimate(
        self, seen: Experience, outputs: tuple[Array, Array], policies: Any, importance: PerAgent
    ) -> Estimates:
        """The `outputs` and the `policies` are pairs: where the steps began, and where they led."""

    def at(self, spent: Array) -> Self:
        """The critic as it estimates once that share of the budget is spent."""
        return self

    def _gains(
        self, seen: Experience, values: Array, next_values: Array, decay: float, importance: Array
    ) -> PerAgent:
        discounts, done = self.gamma * seen.discount[..., None], seen.done[..., None]
        return generalised_advantages(
            seen.rewards, values, next_values, discounts, done, decay, importance
        )


@dataclass(frozen=True, kw_only=True)
class StateCritic(Critic):
    """Estimates the value of an observation."""

    traced: ClassVar[tuple[str, ...]] = ("gae_lambda", "final_gae_lambda", "clip")

    gae_lambda: Probability = 0.9
    """The λ of generalised advantage estimation."""
    final_gae_lambda: Probability | None = None
    """If this is given, λ moves to it during training, so that 1 - λ changes geometrically. A low λ
    has less noise, which matters while the steps are large. A high one is not misled by a critic
    that sees too little of the state."""
    clip: NonNegative = 0.2
    """PPO's clipping range, for the ratio of probabilities and for the change in value."""
    bounded_value: bool = False
    """A sigmoid keeps values within the range that verdict rewards can sum to. It has no effect
    with guidance, `novelty` or `native_weight`."""

    def network(self, architecture: Architecture) -> Network | WithCost:
        return architecture.network(1, 1.0)

    def at(self, spent: Array) -> Self:
        if (last := self.final_gae_lambda) is None:
            return self
        now: Any = 1 - (1 - self.gae_lambda) ** (1 - spent) * (1 - last) ** spent
        return dataclasses.replace(self, gae_lambda=now)

    def predict(self, outputs: Array) -> PerAgent:
        low, high = self.range
        if not (self.bounded_value and math.isfinite(high)):
            return outputs[..., 0]
        return low + (high - low) * jax.nn.sigmoid(outputs[..., 0])

    def loss(self, outputs: Array, actions: Array, known: Estimates) -> PerAgent:
        return value_loss(self.predict(outputs), known.predictions, known.targets, self.clip)

    def estimate(
        self, seen: Experience, outputs: tuple[Array, Array], policies: Any, importance: PerAgent
    ) -> Estimates:
        values, next_values = map(self.predict, outputs)
        gains = self._gains(seen, values, next_values, self.gae_lambda, importance)
        return Estimates(values, values + importance * gains, gains)


@dataclass(frozen=True, kw_only=True)
class CostCritic(StateCritic):
    """Also estimates the value of cost, with a second network."""

    traced = ("cost_gae_lambda", "cost_value_scale")
    fits_one_torso = False

    cost_gae_lambda: Probability | None = None
    """The λ of the advantages of cost. By default it is `gae_lambda`."""
    cost_value_scale: Positive = 1.0
    """The critic's outputs are multiplied by this to give the values of cost. A failure that is
    rare has small values, which the noise of an unscaled network would hide."""

    def network(self, architecture: Architecture) -> WithCost:
        return WithCost(architecture.network(1, 1.0), self.limits)

    def loss(self, outputs: Array, actions: Array, known: Estimates) -> PerAgent:
        assert known.costs is not None
        costs = value_loss(
            self._of_costs(outputs), known.costs.predictions, known.costs.targets, self.clip
        )
        return super().loss(outputs, actions, known) + costs.sum(axis=-1) / self.cost_value_scale

    def estimate(
        self, seen: Experience, outputs: tuple[Array, Array], policies: Any, importance: PerAgent
    ) -> Estimates:
        values, next_values = map(self._of_costs, outputs)
        decay = self.gae_lambda if self.cost_gae_lambda is None else self.cost_gae_lambda
        gains = seen.by_cost(
            lambda own, both: self._gains(own, both[0], both[1], decay, importance),
            jnp.stack([values, next_values]),
        )
        rewards = super().estimate(seen, outputs, policies, importance)
        return dataclasses.replace(rewards, costs=Estimates(values, values + gains, gains))

    def _of_costs(self, outputs: Array) -> Float[Array, "*batch agents limits"]:
        return self.cost_value_scale * outputs[..., 1:]


@dataclass(frozen=True, kw_only=True)
class JointCritic(Critic):
    """PR2's critic, which has a value for each joint action and regresses on λ-returns."""

    traced: ClassVar = ("pr2_lambda",)
    needs_policy = True

    model: OpponentModel
    pr2_lambda: Probability = 0.9
    """The λ of the returns on which PR2's critic is trained."""
    pr2_gain: NonNegative = 0.01
    """The scale of the first outputs of PR2's critic."""
    pr2_advantage: Literal["critic", "return"] = "return"
    """With `return`, PR2's actor learns from returns, and the critic is their baseline. With
    `critic`, as published, it learns from the critic alone. The critic's errors then point the same
    way in every sample, and training fails on some seeds."""

    @cached_property
    def head(self) -> ValueHead:
        return self.model.head(self.numbering.space.rows, self.numbering.count)

    def network(self, architecture: Architecture) -> Network:
        return architecture.network(self.head.size, self.pr2_gain)

    def loss(self, outputs: Array, actions: Array, known: Estimates) -> PerAgent:
        taken = self.head.taken(outputs, numbers := self.numbering.numbers(actions))
        regression = value_loss(taken, known.predictions, known.targets, clip=math.inf)
        return regression + self.head.model_loss(outputs, numbers)

    def estimate(
        self, seen: Experience, outputs: tuple[Array, Array], policies: Any, importance: PerAgent
    ) -> Estimates:
        values, next_values = map(self.head.values, outputs, policies)
        advantages = gains = self._gains(seen, values, next_values, self.pr2_lambda, importance)
        numbers = self.numbering.numbers(seen.actions)
        if self.pr2_advantage == "critic":
            chosen = jax.nn.one_hot(numbers, self.numbering.count)
            advantages = self.head.values(outputs[0], chosen) - values
        return Estimates(self.head.taken(outputs[0], numbers), values + gains, advantages)


@dataclass(frozen=True, kw_only=True)
class ClippedObjective:
    """The clipped surrogate, with the critic's loss and a bonus for mixed play."""

    traced: ClassVar = ("value_weight", "entropy_weight", "final_entropy_weight")

    clip: float
    value_weight: NonNegative = 0.5
    """The weight of the critic's loss."""
    regulariser: Literal["entropy", "log_barrier"] = "entropy"
    """The bonus that keeps play mixed. `log_barrier` is the mean log probability of the allowed
    actions. Unlike entropy, it still pulls on an action whose probability has vanished. For a
    continuous action, `entropy` explores by added noise that fades, and leads to an exact action,
    while `log_barrier` keeps the noise that a mixed equilibrium needs."""
    entropy_weight: NonNegative = 0.01
    """The weight of the `regulariser`."""
    final_entropy_weight: Positive | None = None
    """If this is given, the weight moves to it geometrically during training."""

    def bonus_weight(self, spent: ArrayLike) -> Float[Array, ""]:
        """The weight of the bonus, once that share of the budget is spent."""
        first, last = self.entropy_weight, self.final_entropy_weight
        return jnp.float32(first if last is None else first * (last / first) ** spent)

    def noise(self, spent: ArrayLike) -> ArrayLike:
        """The share of the most noise that is added to continuous actions.

        It falls with the learning rate. Left to itself, a policy's deviation soon becomes so small
        that each update moves the mean by many deviations. The barrier prevents that by itself.
        """
        return (1 - spent) * (self.entropy_weight > 0) if self.regulariser == "entropy" else 0.0

    def loss(
        self, spent: Array, policy: ActionDistribution, critic: PerAgent, samples: Samples
    ) -> tuple[PerAgent, Figures]:
        weights = samples.actor_weights
        ratios = jnp.exp(policy.log_probability(samples.actions) - samples.log_probabilities)
        actor = weights * policy_loss(ratios, samples.estimates.advantages, self.clip)
        is_barrier = self.regulariser == "log_barrier"
        bonus = weights * (policy.log_barrier() if is_barrier else policy.entropy_bonus())
        loss = actor + self.value_weight * critic - self.bonus_weight(spent) * bonus
        parts = {"actor_loss": actor, "critic_loss": critic, "entropy": weights * policy.entropy()}
        return loss, {"loss": loss, "ratio": weights * ratios, **parts}


@dataclass(frozen=True)
class Unconstrained:
    """The hooks of a constraint, in the order of an update. Here they change nothing.

    Each hook is given the constraint's own state as `own`.
    """

    game: Playable
    budget: StepBudget

    critic: ClassVar[type[Critic]] = StateCritic
    moves_actors: ClassVar[bool] = False  # whether `step` does, in place of the clipped objective

    def init(self, key: PRNGKeyArray, obs: Observation) -> Any:
        return None

    def review(
        self, own: Any, rollout: Rollout, spent: Array, learns: Array
    ) -> tuple[Any, Figures]:
        """Take stock of a rollout, before anything is estimated."""
        return own, {}

    def experience(self, own: Any, seen: Experience, window: Window) -> Experience:
        return seen

    def estimates(self, own: Any, estimates: Estimates) -> Estimates:
        return estimates

    def advantages(self, advantages: PerAgent, weights: PerAgent) -> PerAgent:
        """Rescale the advantages of one minibatch."""
        return standardised(advantages, weights)

    def step(
        self,
        own: Any,
        actors: Team,
        head: ActorHead,
        params: PyTree,
        samples: Samples,
        learns: Array,
    ) -> tuple[PyTree, Figures] | None:
        """The actors' next parameters, if they are not the optimiser's to move."""
        return None


def generalised_advantages(
    rewards: Float[Array, "steps *batch"],
    values: Float[Array, "steps *batch"],
    next_values: Float[Array, "steps *batch"],
    discounts: Float[Array, "steps *batch"],
    done: Bool[Array, "steps *batch"],
    gae_lambda: float,
    importance: ArrayLike = 1.0,
) -> Float[Array, "steps *batch"]:
    """`next_values` are of the states that the steps led to, before any reset.

    A truncated step may bootstrap, through its discount, but no advantage crosses an ending.
    With `importance` below 1 this is V-trace, whose value target is values + importance × result.
    """
    errors = rewards + discounts * next_values - values
    decays = jnp.where(done, 0.0, gae_lambda * discounts)

    def backwards(later: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        error, decay, weight = step
        advantage = error + decay * later
        return weight * advantage, advantage

    steps = errors, decays, jnp.broadcast_to(importance, errors.shape)
    return scan(backwards, jnp.zeros_like(errors[0]), steps, reverse=True)[1]


def normalised(weights: Float[Array, "steps streams agents"]) -> Array:
    """Scale each agent's weights to a mean of 1, unless they are all 0."""
    return weights / jnp.maximum(weights.mean(axis=(0, 1)), 1e-12)


def standardised(values: Float[Array, "steps streams agents"], weights: ArrayLike = 1.0) -> Array:
    """Give each agent's values a mean of 0 and a variance of 1, under `normalised` weights."""
    centred = values - (weights * values).mean(axis=(0, 1))
    return centred / jnp.sqrt((weights * centred**2).mean(axis=(0, 1)) + 1e-8)


def policy_loss(
    ratios: Float[Array, "*samples"], advantages: Float[Array, "*samples"], clip: float
) -> Float[Array, "*samples"]:
    """The clipped surrogate."""
    # A comparison has a cheaper gradient than `minimum` and `clip`, which look for ties.
    bound = jnp.where(advantages > 0, 1 + clip, 1 - clip)
    return -advantages * jnp.where((ratios - bound) * advantages > 0, bound, ratios)


def value_loss(
    values: Float[Array, "*samples"],
    old_values: Float[Array, "*samples"],
    targets: Float[Array, "*samples"],
    clip: float,
) -> Float[Array, "*samples"]:
    """Half the squared error of the value or of its clipped version, whichever is worse."""
    clipped = jax.lax.stop_gradient(jnp.clip(values, old_values - clip, old_values + clip))
    is_worse = abs(clipped - targets) > abs(values - targets)
    return 0.5 * (jnp.where(is_worse, clipped, values) - targets) ** 2
