"""Learners' frozen policies. They are values and not closures, so equal ones share their code."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmarl_ltl._batching import take
from jaxmarl_ltl.games import GameState, Observation, Policy
from jaxmarl_ltl.learners.heads import Head
from jaxmarl_ltl.learners.networks import Memory, Network, Team, masked_log_softmax

Decide = Callable[[Any, Any, Any, Array], tuple[Float[Array, "actions"], Any]]
"""Maps parameters, memory, observation and mask to log-probabilities and the new memory."""


def deciding(
    decide: Decide,
    params: Any,
    memory: Memory = None,
    observe: Callable[[GameState], tuple[Any, Array]] | None = None,
) -> Policy:
    odds = _Odds(decide) if memory is None else None
    return Policy(_Sample(decide), params, memory, odds, observe)


def own_network(team: Team, params: Any, agent: int, head: Head | None = None) -> Policy:
    """Samples from the softmax of the agent's network, or with a `head` is greedy in it."""
    own = {"network": take(params, agent), "agent": np.int32(agent) + team.first_seat}
    return deciding(_ByOwnNetwork(team.network, head), own, team.network.blank_memory())


def network_of(policy: Policy) -> Any:
    """The parameters of a policy that `own_network` made, and otherwise None."""
    is_own = isinstance(policy.apply, _Sample) and isinstance(policy.apply.decide, _ByOwnNetwork)
    return policy.params["network"] if is_own else None


def sharpened(policy: Policy, greedy: bool) -> Policy:
    """A learner's policy, which if `greedy` takes its likeliest action. Both share their code."""
    assert isinstance(policy.apply, _Sample)
    params = {"policy": policy.params, "greedy": np.bool_(greedy)}
    sharp = deciding(_Sharpened(policy.apply.decide), params, policy.init_carry, policy.observe)
    return dataclasses.replace(sharp, shield_profile=policy.shield_profile)


@dataclass(frozen=True)
class _Sharpened:
    decide: Decide

    def __call__(self, params: Any, memory: Any, obs: Any, mask: Array) -> tuple[Array, Any]:
        log_odds, memory = self.decide(params["policy"], memory, obs, mask)
        best = jnp.log(jax.nn.one_hot(log_odds.argmax(), len(log_odds)))
        return jnp.where(params["greedy"], best, log_odds), memory


@dataclass(frozen=True)
class _ByOwnNetwork:
    network: Network
    head: Head | None

    def __call__(
        self, params: Any, memory: Memory, obs: Observation, mask: Array
    ) -> tuple[Array, Memory]:
        result: Any = self.network.apply(params["network"], memory, obs, params["agent"])
        outputs, memory = result
        if self.head is None:
            return masked_log_softmax(outputs, mask), memory
        return jnp.log(self.head.strategies(outputs, mask)), memory


@dataclass(frozen=True)
class _Sample:
    decide: Decide

    def __call__(
        self, params: Any, memory: Any, obs: Any, mask: Array, key: PRNGKeyArray
    ) -> tuple[Array, Any]:
        log_odds, memory = self.decide(params, memory, obs, mask)
        return jax.random.categorical(key, log_odds), memory


@dataclass(frozen=True)
class _Odds:
    decide: Decide

    def __call__(self, params: Any, obs: Any, mask: Array) -> Array:
        return jnp.exp(self.decide(params, None, obs, mask)[0])
