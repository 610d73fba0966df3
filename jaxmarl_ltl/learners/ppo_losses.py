"""The mathematics of PPO."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def generalised_advantages(
    rewards: Float[Array, "steps *batch"],
    values: Float[Array, "steps *batch"],
    next_values: Float[Array, "steps *batch"],
    discounts: Float[Array, "steps *batch"],
    done: Bool[Array, "steps *batch"],
    gae_lambda: float,
) -> Float[Array, "steps *batch"]:
    """`next_values` are of the states that the steps led to, before any reset.

    A truncated step may bootstrap, through its discount, but no advantage crosses an ending.
    """
    errors = rewards + discounts * next_values - values
    decays = jnp.where(done, 0.0, gae_lambda * discounts)

    def backwards(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, decay = step
        advantage = error + decay * later
        return advantage, advantage

    return jax.lax.scan(backwards, jnp.zeros_like(errors[0]), (errors, decays), reverse=True)[1]


def policy_loss(
    ratios: Float[Array, "samples"], advantages: Float[Array, "samples"], clip: float
) -> Float[Array, ""]:
    """The clipped surrogate, on advantages standardised within the minibatch."""
    advantages = (advantages - advantages.mean()) / jnp.sqrt(advantages.var() + 1e-8)
    clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
    return -jnp.minimum(ratios * advantages, clipped * advantages).mean()


def value_loss(
    values: Float[Array, "samples"],
    old_values: Float[Array, "samples"],
    targets: Float[Array, "samples"],
    clip: float,
) -> Float[Array, ""]:
    """Half the squared error of the value or of its clipped version, whichever is worse."""
    clipped = old_values + jnp.clip(values - old_values, -clip, clip)
    return 0.5 * jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2).mean()


def entropy(log_probabilities: Float[Array, "*batch actions"]) -> Float[Array, "*batch"]:
    return -(jnp.exp(log_probabilities) * log_probabilities).sum(axis=-1)
