"""Gradient steps for a team whose members may be frozen, or share their parameters."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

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

    def step(
        self,
        params: Any,
        optimiser: Any,
        grads: Any,
        rate: Float[Array, ""],
        learns: Bool[Array, "agents"],
    ) -> tuple[Any, Any]:
        if self.settings.share_parameters:
            weights = learns / jnp.maximum(learns.sum(), 1)
            grads = jax.tree.map(
                lambda g: jnp.broadcast_to(jnp.tensordot(weights, g, axes=1), g.shape), grads
            )

        def move(params: Any, optimiser: Any, grads: Any, learns: Array) -> Any:
            directions, new_optimiser = self._adam.update(grads, optimiser)
            moved = jax.tree.map(lambda p, d: p - rate * d, params, directions), new_optimiser
            return jax.tree.map(lambda a, b: jnp.where(learns, a, b), moved, (params, optimiser))

        return jax.vmap(move)(params, optimiser, grads, learns)

    @property
    def _adam(self) -> Any:
        clip = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return optax.chain(clip, optax.scale_by_adam(eps=self.epsilon))
