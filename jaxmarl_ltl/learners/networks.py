"""Flax networks."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl.games import Observation

Activation = Literal["tanh", "relu"]


class MLP(nn.Module):
    """Dense layers with orthogonal weights over one agent's observation.

    With `identities` > 0 the agent's one-hot number is an input too, which lets agents that share
    parameters still act differently.
    """

    hidden: tuple[int, ...]
    activation: Activation
    outputs: int
    output_gain: float
    identities: int = 0

    @nn.compact
    def __call__(self, obs: Observation, agent: Int[Array, ""]) -> Float[Array, "*batch outputs"]:
        x = obs.vector()
        if self.identities:
            identity = nn.one_hot(jnp.full(x.shape[:-1], agent), self.identities)
            x = jnp.concatenate([x, identity], axis=-1)
        for width in self.hidden:
            x = nn.Dense(width, kernel_init=orthogonal(math.sqrt(2)))(x)
            x = nn.tanh(x) if self.activation == "tanh" else nn.relu(x)
        return nn.Dense(self.outputs, kernel_init=orthogonal(self.output_gain))(x)


def orthogonal(gain: float) -> Callable[..., Float[Array, "inputs outputs"]]:
    """Uniformly random orthogonal weights, by Gram-Schmidt.

    Flax's initialiser calls LAPACK's QR. With JAX 0.10 on two cores, a program with several
    batched QRs deadlocks now and then.
    """

    def init(key: PRNGKeyArray, shape: tuple[int, int], dtype: Any = jnp.float32) -> Array:
        vectors = jax.random.normal(key, sorted(shape), dtype)
        dot = functools.partial(jnp.dot, precision="highest")

        def add_vector(i: Array, basis: Array) -> Array:
            vector = vectors[i]
            for _ in range(2):  # the second pass removes the rounding error of the first
                vector -= dot(dot(basis, vector), basis)
            return basis.at[i].set(vector / jnp.linalg.norm(vector))

        basis = jax.lax.fori_loop(0, len(vectors), add_vector, jnp.zeros_like(vectors))
        return gain * (basis.T if shape[0] > shape[1] else basis)

    return init


def masked_log_softmax(
    logits: Float[Array, "*batch actions"], mask: Bool[Array, "*batch actions"]
) -> Float[Array, "*batch actions"]:
    """Blocked actions get probability 0. Their logarithm stays finite, and so do gradients."""
    return nn.log_softmax(jnp.where(mask, logits, -1e9))
