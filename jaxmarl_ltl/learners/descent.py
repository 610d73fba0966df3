"""Gradient steps for a team whose members may be frozen, or share their parameters."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._batching import lookup
from jaxmarl_ltl._random import deal, uniforms
from jaxmarl_ltl.learners.learner import Figures
from jaxmarl_ltl.learners.settings import LearnerSettings


@dataclass(frozen=True)
class Descent:
    """Adam for each agent, after clipping its gradient. Every array has the agent axis first.

    Agents always hold their own copy of the networks. With `share_parameters` the copies get the
    same gradient, so one agent can still be frozen while others learn.
    """

    settings: LearnerSettings
    epsilon: float

    def init(self, params: Any) -> Any:
        return jax.vmap(self._adam.init)(params)

    def run(
        self,
        state: Any,
        loss: Callable[[Any, Any], tuple[Array, Figures]],
        batches: Any,
        rate: Float[Array, ""],
        learns: Bool[Array, "agents"],
    ) -> tuple[Any, Figures]:
        """Move the state's `params` and `optimiser` once per batch. Figures are averaged."""

        def descend(carry: tuple[Any, Any], batch: Any) -> tuple[Any, Figures]:
            grads, figures = jax.grad(loss, has_aux=True)(carry[0], batch)
            return self._step(*carry, grads, rate, learns), figures

        with jax.named_scope("descent"):
            start = state.params, state.optimiser
            (params, optimiser), each = jax.lax.scan(descend, start, batches)
        state = dataclasses.replace(state, params=params, optimiser=optimiser)
        return state, jax.tree.map(lambda x: x.mean(axis=0), each)

    def _step(
        self,
        params: Any,
        optimiser: Any,
        grads: Any,
        rate: Float[Array, ""],
        learns: Bool[Array, "agents"],
    ) -> tuple[Any, Any]:
        if self.settings.share_parameters:
            weights = learns / jnp.maximum(learns.sum(dtype=jnp.float32), 1)
            grads = jax.tree.map(
                lambda g: jnp.broadcast_to(jnp.tensordot(weights, g, axes=1), g.shape), grads
            )

        def move(params: Any, optimiser: Any, grads: Any, learns: Array) -> Any:
            directions, new_optimiser = self._adam.update(grads, optimiser)
            moved = optax.apply_updates(params, jax.tree.map(lambda d: -rate * d, directions))
            new, old = (moved, new_optimiser), (params, optimiser)
            return jax.tree.map(lambda a, b: jnp.where(learns, a, b), new, old)

        return jax.vmap(move)(params, optimiser, grads, learns)

    @property
    def _adam(self) -> Any:
        clip = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return optax.chain(clip, optax.scale_by_adam(eps=self.epsilon))


def as_streams(settings: LearnerSettings, samples: Any) -> Any:
    """Of leading axes [steps, streams]. Without memory each step becomes a stream of its own, so
    that all can be shuffled. An environment's steps stay together, and so on one device."""
    if settings.recurrent:
        return samples
    return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 0, 2)[None], samples)


def minibatches(
    key: PRNGKeyArray, samples: Any, epochs: int, most: int
) -> Int[Array, "gradient_steps groups"]:
    """Every minibatch of every epoch, for `select`. An epoch has up to `most`, of equal size.

    Each group of neighbouring streams deals one to each minibatch, in an order of its own. Unlike
    one shuffle of everything, that needs no sort and moves nothing between devices.
    """
    size = jax.tree.leaves(samples)[0].shape[1]
    count = next(n for n in range(min(most, size), 0, -1) if size % n == 0)
    draws = uniforms(key, (epochs, count, size // count))
    hands = jax.vmap(jax.vmap(lambda draws: deal(draws, count), 1, 1))(draws)
    return jax.lax.collapse(hands, 0, 2)


def select(samples: Any, minibatch: Int[Array, "groups"]) -> Any:
    """One stream of each group."""

    def of(x: Array) -> Array:
        groups = x.reshape(len(x), len(minibatch), x.shape[1] // len(minibatch), *x.shape[2:])
        return jax.vmap(jax.vmap(lookup), (0, None))(groups, minibatch)

    return jax.tree.map(of, samples)
