"""The mathematics of PPO."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float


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
    return jax.lax.scan(backwards, jnp.zeros_like(errors[0]), steps, reverse=True)[1]


def policy_loss(
    ratios: Float[Array, "*samples"],
    advantages: Float[Array, "*samples"],
    clip: float,
    weights: ArrayLike = 1.0,
) -> Float[Array, ""]:
    """The clipped surrogate, on advantages standardised within the minibatch."""
    return clipped_loss(ratios, standardised(advantages, weights), clip, weights)


def standardised(
    values: Float[Array, "*samples"], weights: ArrayLike = 1.0
) -> Float[Array, "*samples"]:
    centred = values - weighted_mean(values, weights)
    return centred / jnp.sqrt(weighted_mean(centred**2, weights) + 1e-8)


def clipped_loss(
    ratios: Float[Array, "*samples"],
    advantages: Float[Array, "*samples"],
    clip: float,
    weights: ArrayLike = 1.0,
) -> Float[Array, ""]:
    """The clipped surrogate, on advantages as they are."""
    clipped = jnp.clip(ratios, 1 - clip, 1 + clip)
    return -weighted_mean(jnp.minimum(ratios * advantages, clipped * advantages), weights)


def value_loss(
    values: Float[Array, "*samples"],
    old_values: Float[Array, "*samples"],
    targets: Float[Array, "*samples"],
    clip: float,
    weights: ArrayLike = 1.0,
) -> Float[Array, ""]:
    """Half the squared error of the value or of its clipped version, whichever is worse."""
    clipped = old_values + jnp.clip(values - old_values, -clip, clip)
    errors = jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2)
    return 0.5 * weighted_mean(errors, weights)


def entropy(log_probabilities: Float[Array, "*batch actions"]) -> Float[Array, "*batch"]:
    return -(jnp.exp(log_probabilities) * log_probabilities).sum(axis=-1)


def log_barrier(
    log_probabilities: Float[Array, "*batch actions"], mask: Bool[Array, "*batch actions"]
) -> Float[Array, "*batch"]:
    """The mean log probability of the allowed actions.

    Like entropy it is highest for uniform play, but its pull on an action does not vanish with
    the action's probability. So an action that was once bad can come back.
    """
    return jnp.where(mask, log_probabilities, 0).sum(axis=-1) / jnp.maximum(mask.sum(axis=-1), 1)


def agent_means(
    values: Float[Array, "*samples agents"], weights: Float[Array, "*samples agents"]
) -> Float[Array, "agents"]:
    return jax.vmap(weighted_mean, in_axes=-1)(values, weights)


def weighted_mean(values: Float[Array, "*samples"], weights: ArrayLike) -> Float[Array, ""]:
    """0 if no sample has any weight."""
    weights = jnp.broadcast_to(weights, values.shape).astype(jnp.float32)
    return (weights * values).sum() / jnp.maximum(weights.sum(), 1e-12)
