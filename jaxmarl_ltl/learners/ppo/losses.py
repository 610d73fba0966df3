"""The mathematics of PPO. A loss is given for each sample."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxmarl_ltl._core.platforms import scan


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
    """With a mean of 1 for each agent, or 0 if none of its samples has any weight."""
    return weights / jnp.maximum(weights.mean(axis=(0, 1)), 1e-12)


def standardised(values: Float[Array, "steps streams agents"], weights: ArrayLike = 1.0) -> Array:
    """For each agent, under `normalised` weights."""
    centred = values - (weights * values).mean(axis=(0, 1))
    return centred / jnp.sqrt((weights * centred**2).mean(axis=(0, 1)) + 1e-8)


def policy_loss(
    ratios: Float[Array, "*samples"], advantages: Float[Array, "*samples"], clip: float
) -> Float[Array, "*samples"]:
    """The clipped surrogate."""
    return -jnp.minimum(ratios * advantages, jnp.clip(ratios, 1 - clip, 1 + clip) * advantages)


def value_loss(
    values: Float[Array, "*samples"],
    old_values: Float[Array, "*samples"],
    targets: Float[Array, "*samples"],
    clip: float,
) -> Float[Array, "*samples"]:
    """Half the squared error of the value or of its clipped version, whichever is worse."""
    clipped = old_values + jnp.clip(values - old_values, -clip, clip)
    return 0.5 * jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2)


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
