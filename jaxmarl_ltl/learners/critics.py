"""PPO's two critics: a value for the observation, and PR2's for each joint action."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.heads import Actions, Head, Outputs, Strategies
from jaxmarl_ltl.learners.ppo_losses import generalised_advantages
from jaxmarl_ltl.learners.settings import PPOSettings

PerAgent = Float[Array, "*batch agents"]


@struct.dataclass
class Estimates:
    """Made once per update, with the parameters from before it."""

    predictions: PerAgent
    targets: PerAgent
    advantages: PerAgent


@dataclass(frozen=True)
class StateCritic:
    settings: PPOSettings
    bounds: tuple[float, float] | None  # of a sigmoid on the value

    needs_policy: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return 1

    @property
    def output_gain(self) -> float:
        return 1.0

    @property
    def clip(self) -> float:
        return self.settings.clip

    def predict(self, outputs: Outputs, actions: Actions) -> PerAgent:
        if self.bounds is None:
            return outputs[..., 0]
        low, high = self.bounds
        return low + (high - low) * jax.nn.sigmoid(outputs[..., 0])

    def model_loss(self, outputs: Outputs, actions: Actions) -> PerAgent:
        return jnp.zeros(actions.shape)

    def estimate(
        self,
        experience: Experience,
        outputs: tuple[Outputs, Outputs],
        policies: tuple[Strategies, Strategies],
        importance: PerAgent,
    ) -> Estimates:
        """Each pair is of where the steps began, and of where they led."""
        values, next_values = (self.predict(x, experience.actions) for x in outputs)
        gains = self._gains(experience, values, next_values, self.settings.gae_lambda, importance)
        return Estimates(values, values + importance * gains, gains)

    def _gains(
        self, seen: Experience, values: Array, next_values: Array, decay: float, importance: Array
    ) -> PerAgent:
        discounts, done = self.settings.gamma * seen.discount[..., None], seen.done[..., None]
        return generalised_advantages(
            seen.rewards, values, next_values, discounts, done, decay, importance
        )


@dataclass(frozen=True)
class JointCritic(StateCritic):
    """The actor's advantage comes from this critic alone, which regresses on λ-returns."""

    head: Head

    needs_policy: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return self.head.size

    @property
    def output_gain(self) -> float:
        return self.settings.pr2_gain

    @property
    def clip(self) -> float:
        return math.inf

    def predict(self, outputs: Outputs, actions: Actions) -> PerAgent:
        return self.head.taken(outputs, actions)

    def model_loss(self, outputs: Outputs, actions: Actions) -> PerAgent:
        return self.head.model_loss(outputs, actions)

    def estimate(
        self,
        experience: Experience,
        outputs: tuple[Outputs, Outputs],
        policies: tuple[Strategies, Strategies],
        importance: PerAgent,
    ) -> Estimates:
        values, next_values = map(self.head.values, outputs, policies)
        gains = self._gains(experience, values, next_values, self.settings.pr2_lambda, importance)
        chosen = jax.nn.one_hot(experience.actions, self.head.actions)
        advantages = self.head.values(outputs[0], chosen) - values
        return Estimates(self.predict(outputs[0], experience.actions), values + gains, advantages)
