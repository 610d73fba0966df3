"""Gradient steps for a team whose members may be frozen, or share their parameters."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxmarl_ltl.learners.learner import Figures
from jaxmarl_ltl.learners.settings import NetworkSettings


@dataclass(frozen=True)
class Optimiser:
    """For each agent, after clipping its gradient: Adam, or any `transformation` of Optax.

    Every array has the agent axis first. With `share_parameters` the agents' copies of the
    networks get the same gradient, so one agent can still be frozen while others learn.
    """

    settings: NetworkSettings
    epsilon: float  # Adam's
    transformation: optax.GradientTransformation | None = None

    def init(self, params: Any) -> Any:
        return jax.vmap(self._chain.init)(params)

    def run(
        self,
        state: Any,
        loss: Callable[[Any, Any], tuple[Array, Figures]],
        batches: Any,
        spent: Float[Array, ""],
        learns: Bool[Array, "agents"],
    ) -> tuple[Any, Figures]:
        """Move the state's `params` and `optimiser` once per batch, with that share of the budget
        `spent`. Figures are averaged."""
        scale = 1 if self.transformation else -self.settings.rate_after(spent)

        def move(params: Any, optimiser: Any, grads: Any, learns: Array) -> Any:
            steps, new_optimiser = self._chain.update(grads, optimiser, params)
            moved = optax.apply_updates(params, jax.tree.map(lambda x: scale * x, steps))
            new, old = (moved, new_optimiser), (params, optimiser)
            return jax.tree.map(lambda a, b: jnp.where(learns, a, b).astype(b.dtype), new, old)

        def descend(carry: tuple[Any, Any], batch: Any) -> tuple[Any, Figures]:
            grads, figures = jax.grad(loss, has_aux=True)(carry[0], batch)
            if self.settings.share_parameters:
                grads = _mean_of(grads, learns)
            return jax.vmap(move)(*carry, grads, learns), figures

        with jax.named_scope("descent"):
            start = state.params, state.optimiser
            (params, optimiser), each = jax.lax.scan(descend, start, batches)
        state = dataclasses.replace(state, params=params, optimiser=optimiser)
        return state, jax.tree.map(lambda x: x.mean(axis=0), each)

    @property
    def _chain(self) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return optax.chain(clip, self.transformation or optax.scale_by_adam(eps=self.epsilon))


def _mean_of(grads: Any, learns: Bool[Array, "agents"]) -> Any:
    weights = learns / jnp.maximum(learns.sum(dtype=jnp.float32), 1)
    return jax.tree.map(lambda g: jnp.broadcast_to(jnp.tensordot(weights, g, 1), g.shape), grads)
