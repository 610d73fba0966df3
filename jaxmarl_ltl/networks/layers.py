"""The layers that our networks are made of."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxmarl_ltl._core.platforms import may_be_cpu
from jaxmarl_ltl.games.timestep import Observation

_WIDE_VIEW = 128


class Dense(nn.Module):
    """`nn.Dense` with orthogonal weights, which reads an observation as its `vector()`.

    On a CPU a wide view gets a product of its own, since joining it to the rest would copy it.
    """

    width: int
    gain: float

    @nn.compact
    def __call__(self, x: Array | Observation) -> Float[Array, "... width"]:
        parts = x.parts() if isinstance(x, Observation) else [x]
        inputs, first = sum(part.shape[-1] for part in parts), parts[0].shape[-1]
        kernel = self.param("kernel", orthogonal(self.gain), (inputs, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        if not (_WIDE_VIEW <= first < inputs and may_be_cpu()):
            return _product(jnp.concatenate(parts, axis=-1), kernel) + bias
        own, others = jnp.split(kernel, [first])
        return _product(parts[0], own) + _product(jnp.concatenate(parts[1:], -1), others) + bias


def _product(x: Array, kernel: Array) -> Array:
    return x @ (_with_transposed_gradient(kernel) if may_be_cpu() else kernel)


@jax.custom_jvp
def _with_transposed_gradient(kernel: Array) -> Array:
    """XLA would fold that transposition into the product, and lose its fast CPU kernel."""
    return kernel


_with_transposed_gradient.defjvps(lambda change, *_: jax.lax.optimization_barrier(change.T).T)


def signed_log(view: Array) -> Float[Array, "..."]:
    """Nearly the identity around 0, and a logarithm far from it."""
    x = view.astype(jnp.float32)
    return jnp.sign(x) * jnp.log1p(jnp.abs(x))


def neighbourhoods(
    grid: Float[Array, "*batch height width channels"], size: int, stride: int
) -> Float[Array, "*batch rows columns features"]:
    """What a convolution with "same" padding reads at each place, as one vector.

    A dense layer on these is that convolution, and under `vmap` over agents' parameters it stays
    a matrix product, where `nn.Conv` would become a grouped convolution.
    """
    places = [-(-side // stride) for side in grid.shape[-3:-1]]
    spare = [
        (n - 1) * stride + size - side for n, side in zip(places, grid.shape[-3:-1], strict=True)
    ]
    batch = grid.shape[:-3]
    grid = jnp.pad(grid, [(0, 0)] * len(batch) + [(n // 2, n - n // 2) for n in spare] + [(0, 0)])
    if size == stride:
        tiles = grid.reshape(*batch, places[0], size, places[1], -1)
        return tiles.swapaxes(-2, -3).reshape(*batch, *places, -1)
    shifted = [
        grid[..., row::stride, column::stride, :][..., : places[0], : places[1], :]
        for row, column in itertools.product(range(size), repeat=2)
    ]
    return jnp.concatenate(shifted, axis=-1)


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


def of_action(per_action: Float[Array, "*batch actions"], actions: Array) -> Float[Array, "*batch"]:
    """The chosen entries. Unlike a gather, this has a gradient that needs no scatter."""
    chosen = actions[..., None] == jnp.arange(per_action.shape[-1])
    return jnp.where(chosen, per_action, 0).sum(axis=-1)
