"""A JaxMARL environment under our monitors."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmarl_ltl._settings import Count
from jaxmarl_ltl.envs import Box, Environment, Outcome
from jaxmarl_ltl.errors import UserError


@struct.dataclass
class WrappedState:
    inner: Any
    views: Float[Array, "agents features"]  # JaxMARL gives them with each step
    step: Int[Array, ""]


@dataclass(frozen=True)
class FromJaxMARL(Environment[WrappedState, Array]):
    """Subclass it with `make` and `label`. Actions must be discrete.

    An episode ends when JaxMARL's does, or after `max_cycles` steps. Observations are flattened,
    and shorter ones padded with zeros. JaxMARL draws inside its step, so the noise is only a key,
    and the game cannot be enumerated or shielded.
    """

    version: ClassVar[int] = 1

    max_cycles: Count = 1000

    @abstractmethod
    def make(self) -> Any:
        """The JaxMARL environment, as from `jaxmarl.make`. Afterwards it is `self.inner`."""

    @abstractmethod
    def label(self, before: Any, actions: dict[str, Array], after: Any) -> Mapping[str, ArrayLike]:
        """Each atom's truth on a step between two of JaxMARL's states, before any reset."""

    @cached_property
    def inner(self) -> Any:
        with jax.ensure_compile_time_eval():  # the first use may be inside a traced function
            return self.make()

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(self.inner.agents)

    @property
    def num_actions(self) -> int:
        return max(self._action_counts)

    @cached_property
    def atoms(self) -> tuple[str, ...]:
        names: list[str] = []

        def probe(key: PRNGKeyArray) -> None:
            state = self.inner.reset(key)[1]
            names.extend(self.label(state, dict.fromkeys(self.agents, jnp.int32(0)), state))

        jax.eval_shape(probe, jax.random.PRNGKey(0))
        return tuple(names)

    @property
    def horizon(self) -> int:
        return self.max_cycles

    @cached_property
    def observation_space(self) -> Box:
        views = jax.eval_shape(self.reset, jax.random.key(0)).views
        return Box(views.shape[1:], jnp.float32, -math.inf, math.inf)

    def reset(self, key: PRNGKeyArray) -> WrappedState:
        def step(state: Any) -> Any:
            idle = dict.fromkeys(self.agents, jnp.int32(0))
            return self.inner.step_env(jax.random.PRNGKey(0), state, idle)[1]

        views, state = self.inner.reset(jax.random.bits(key, (2,)))
        # Some reset with other types than they step with.
        state = jax.tree.map(_with_type_of, state, jax.eval_shape(step, state))
        return WrappedState(state, self._stacked(views), jnp.int32(0))

    def sample_noise(self, key: PRNGKeyArray, state: WrappedState) -> UInt32[Array, "2"]:
        return jax.random.bits(key, (2,))  # a legacy key, which is what JaxMARL is tested with

    def transition(
        self, state: WrappedState, actions: Int[Array, "agents"], noise: Array
    ) -> tuple[WrappedState, Outcome]:
        by_agent = dict(zip(self.agents, actions, strict=True))
        views, inner, rewards, dones, _ = self.inner.step_env(noise, state.inner, by_agent)
        inner = jax.tree.map(_with_type_of, inner, state.inner)
        labels = self.label(state.inner, by_agent, inner)
        if wide := [name for name, value in labels.items() if jnp.shape(value)]:
            raise UserError(f"The atom '{wide[0]}' must be one truth value, and not an array.")
        outcome = Outcome(
            jnp.stack(
                [jnp.reshape(rewards[agent], ()) for agent in self.agents], dtype=jnp.float32
            ),
            jnp.stack([jnp.asarray(labels[atom], bool) for atom in self.atoms]),
            terminated=jnp.asarray(dones["__all__"], bool).reshape(()),
            truncated=state.step + 1 >= self.max_cycles,
        )
        return WrappedState(inner, self._stacked(views), state.step + 1), outcome

    def observe(self, state: WrappedState) -> Float[Array, "agents features"]:
        return state.views

    def action_mask(self, state: WrappedState) -> Bool[Array, "agents actions"]:
        try:
            legal = self.inner.get_avail_actions(state.inner)
        except (AttributeError, NotImplementedError):
            legal = dict(zip(self.agents, map(jnp.ones, self._action_counts), strict=True))
        return self._stacked(legal) > 0

    @cached_property
    def _action_counts(self) -> list[int]:
        spaces = [self.inner.action_space(agent) for agent in self.agents]
        if not all(hasattr(space, "n") for space in spaces):
            raise UserError(f"{type(self.inner).__name__} does not have discrete actions.")
        return [int(space.n) for space in spaces]

    def _stacked(self, by_agent: Mapping[str, Any]) -> Float[Array, "agents features"]:
        rows = [
            jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(by_agent[agent])])
            for agent in self.agents
        ]
        width = max(map(len, rows))
        return jnp.stack([jnp.pad(row, (0, width - len(row))) for row in rows], dtype=jnp.float32)


def _with_type_of(value: Any, like: Any) -> Array:
    return jnp.asarray(value).astype(like.dtype)
