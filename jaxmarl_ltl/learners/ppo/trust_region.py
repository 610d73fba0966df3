"""The mathematics of Constrained Policy Optimization (Achiam et al., 2017), for one policy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl._core.platforms import bounded_while
from jaxmarl_ltl.learners.settings import PPOSettings
from jaxmarl_ltl.networks.layers import of_action

Vector = Float[Array, "parameters"]
Scalar = Float[Array, ""]

_TINY = 1e-12


class Step(NamedTuple):
    direction: Vector
    infeasible: Bool[Array, ""]  # nothing within the radius meets the constraint


def improve(
    log_policy: Callable[[Any], Float[Array, "*samples actions"]],
    params: Any,
    actions: Int[Array, "*samples"],
    advantages: Float[Array, "2 *samples"],
    excess: Scalar,
    settings: PPOSettings,
) -> tuple[Any, dict[str, Scalar]]:
    """The parameters after one step, with figures for the curves.

    `advantages` are of reward and of cost, and `excess` is the cost per step above the limit.
    """
    start, unflatten = ravel_pytree(params)
    old, push = jax.linearize(lambda flat: log_policy(unflatten(flat)), start)
    probabilities, chosen = jnp.exp(old), jax.nn.one_hot(actions, old.shape[-1])

    def mean_gradient(weights: Array) -> Vector:
        return jax.linear_transpose(push, start)(weights)[0] / actions.size

    def fisher(vector: Vector) -> Vector:
        return mean_gradient(probabilities * push(vector)) + settings.cpo_damping * vector

    gradients = jax.vmap(mean_gradient)(advantages[..., None] * chosen)
    natural = jax.vmap(lambda g: conjugate_gradients(fisher, g, settings.cpo_iterations))(gradients)
    step = constrained_step(gradients, natural, excess, settings.kl_radius)

    def acceptable(size: Scalar) -> Bool[Array, ""]:
        new = log_policy(unflatten(start + size * step.direction))
        changes = jnp.expm1(of_action(new - old, actions)) * advantages
        gain, cost = changes.reshape(2, -1).mean(axis=1)
        near = (probabilities * (old - new)).sum(axis=-1).mean() <= settings.kl_radius
        # Above the limit, reward may be given up.
        return near & ((gain >= 0) | (excess > 0)) & (cost <= jnp.maximum(-excess, 0))

    size = backtrack(acceptable, settings.cpo_shrink, settings.cpo_backtracks)
    figures = {"step_size": size, "infeasible": 1.0 * step.infeasible}
    return unflatten(start + size * step.direction), figures


def constrained_step(
    gradients: Float[Array, "2 parameters"],
    natural: Float[Array, "2 parameters"],
    excess: Scalar,
    radius: float,
) -> Step:
    """The x with the most g·x, given that excess + b·x ≤ 0 and x·Hx / 2 ≤ radius.

    `gradients` are g and b, and `natural` is H⁻¹ times each. If no x qualifies, this is the one
    within the radius that lowers the cost most.
    """
    (g, b), (uphill, costlier) = gradients, natural
    q, r, s = _dot(g, uphill), _dot(b, uphill), jnp.maximum(_dot(b, costlier), _TINY)
    free_size = jnp.sqrt(2 * radius / jnp.maximum(q, _TINY))
    binds = (excess + free_size * r > 0) & (s > _TINY)

    # Go straight to the constraint's plane, then spend what is left of the radius along it.
    left = 2 * radius - excess**2 / s
    slope = jnp.maximum(q - r**2 / s, 1e-4 * q + _TINY)  # parallel gradients leave only rounding
    along = jnp.sqrt(jnp.maximum(left, 0) / slope) * (uphill - r / s * costlier)
    bound = jnp.where(left > 0, along - excess / s * costlier, -jnp.sqrt(2 * radius / s) * costlier)
    return Step(jnp.where(binds, bound, free_size * uphill), binds & (left <= 0))


def conjugate_gradients(
    multiply: Callable[[Vector], Vector], target: Vector, iterations: int
) -> Vector:
    """Approximately the x whose product with a positive definite matrix is `target`."""

    def iterate(_: Array, carry: tuple[Vector, Vector, Vector]) -> tuple[Vector, Vector, Vector]:
        x, residual, direction = carry
        product, error = multiply(direction), _dot(residual, residual)
        size = error / (_dot(direction, product) + _TINY**2)
        residual -= size * product
        kept = _dot(residual, residual) / (error + _TINY**2)
        return x + size * direction, residual, residual + kept * direction

    return jax.lax.fori_loop(0, iterations, iterate, (jnp.zeros_like(target), target, target))[0]


def backtrack(acceptable: Callable[[Scalar], Bool[Array, ""]], shrink: float, tries: int) -> Scalar:
    """The first acceptable one of 1, shrink, shrink², ..., or 0 after that many tries."""

    def attempt(carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        size, _ = carry
        return size * shrink, jnp.where(acceptable(size), size, 0)

    start = jnp.float32(1), jnp.float32(0)
    return bounded_while(lambda carry: carry[1] == 0, attempt, start, tries)[1]


def _dot(a: Vector, b: Vector) -> Scalar:
    return jnp.dot(a, b, precision="highest")  # accelerators round products by default
