"""Flax networks: one architecture with options, and a copy of it for each agent."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._batching import take
from jaxmarl_ltl.games import Observation

Activation = Literal["tanh", "relu"]
Memory = Float[Array, "*batch width"] | None  # None for a feed-forward network

_WIDE_VIEW = 128
_LARGEST_GRID = 32  # a side longer than this is a picture, and is read in patches


class Network(nn.Module):
    """Optional convolutions, then dense layers, over one agent's observation.

    If `recurrent`, the last hidden layer is a GRU. With `identities` > 0 the agent's one-hot
    number is an input too, which lets agents that share parameters still act differently.
    """

    hidden: tuple[int, ...]
    activation: Activation
    outputs: int
    output_gain: float
    identities: int = 0
    recurrent: bool = False
    channels: tuple[int, ...] = ()
    channels_last: bool = False
    log_inputs: bool = False
    layer_norm: bool = False

    @nn.compact
    def __call__(
        self,
        memory: Memory,
        obs: Observation,
        agent: Int[Array, ""],
        starts: Bool[Array, "steps *batch"] | None = None,
    ) -> tuple[Float[Array, "... outputs"], Memory]:
        """The outputs, and the memory after each observation.

        With `starts`, the first axis is time, and the memory is cleared wherever one is true.
        """
        if self.log_inputs:
            obs = Observation(jax.tree.map(signed_log, obs.view), obs.monitor, obs.clock)
        if self.channels:
            encode = functools.partial(self._convolve, batch_axes=obs.clock.ndim - 1)
            obs = Observation(jax.tree.map(encode, obs.view), obs.monitor, obs.clock)
        if self.identities:
            identity = nn.one_hot(jnp.full(obs.clock.shape[:-1], agent), self.identities)
            obs = Observation(obs.view, obs.monitor, jnp.concatenate([obs.clock, identity], -1))
        x: Any = obs
        gain = 1.0 if self.recurrent else math.sqrt(2)
        for width in self.hidden[:-1] if self.recurrent else self.hidden:
            x = Dense(width, gain)(x)
            x = self._activate(nn.LayerNorm()(x) if self.layer_norm else x)
        if self.recurrent:
            x = memory = self._remember(memory, obs.vector() if x is obs else x, starts)
        return Dense(self.outputs, self.output_gain)(x), memory

    def blank_memory(self, *batch: int) -> Memory:
        return jnp.zeros((*batch, self.hidden[-1]), jnp.float32) if self.recurrent else None

    def _activate(self, x: Array) -> Array:
        return nn.tanh(x) if self.activation == "tanh" else nn.relu(x)

    def _remember(self, memory: Any, inputs: Array, starts: Array | None) -> Array:
        cell = nn.GRUCell(self.hidden[-1], recurrent_kernel_init=orthogonal(1.0))
        if starts is None:
            return cell(memory, inputs)[0]

        def step(cell: nn.GRUCell, memory: Array, x: Array, fresh: Array) -> tuple[Array, Array]:
            return cell(jnp.where(fresh[..., None], 0, memory), x)

        unrolled = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return unrolled(cell, memory, inputs, starts)[1]

    def _convolve(self, view: Array, batch_axes: int) -> Array:
        if view.ndim - batch_axes != 3:
            return view
        x = (view if self.channels_last else jnp.moveaxis(view, -3, -1)).astype(jnp.float32)
        side = max(x.shape[-3:-1])
        patch = 2 ** math.ceil(math.log2(side / 16)) if side > _LARGEST_GRID else 0
        for layer, width in enumerate(self.channels):
            size, stride = (patch, patch) if patch and layer == 0 else (3, 1)
            x = self._activate(Dense(width, math.sqrt(2))(neighbourhoods(x, size, stride)))
        return x


class Dense(nn.Module):
    """`nn.Dense` with orthogonal weights, which reads an observation as its `vector()`.

    A wide view gets a product of its own, since joining it to the other features would copy it.
    """

    width: int
    gain: float

    @nn.compact
    def __call__(self, x: Array | Observation) -> Float[Array, "... width"]:
        parts = x.parts() if isinstance(x, Observation) else [x]
        inputs, first = sum(part.shape[-1] for part in parts), parts[0].shape[-1]
        kernel = self.param("kernel", orthogonal(self.gain), (inputs, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        if not _WIDE_VIEW <= first < inputs:
            return jnp.concatenate(parts, axis=-1) @ kernel + bias
        own, others = jnp.split(kernel, [first])
        return parts[0] @ own + jnp.concatenate(parts[1:], axis=-1) @ others + bias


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


@dataclass(frozen=True)
class Team:
    """A network for each agent. Parameters have the agent axis first, data after the batch axes."""

    network: Network
    size: int
    first_seat: Int[ArrayLike, ""] = 0  # the environment's number for the team's first agent

    def init(self, keys: PRNGKeyArray, obs: Observation) -> Any:
        """From a key per agent, and all agents' observations of one state."""
        init = jax.vmap(self.network.init, in_axes=(0, None, None, 0))
        return init(
            keys, self.network.blank_memory(), take(obs, 0), self.first_seat + jnp.arange(self.size)
        )

    def blank_memory(self, *batch: int) -> Memory:
        return self.network.blank_memory(*batch, self.size)

    def apply(
        self, params: Any, memory: Memory, obs: Observation, starts: Array | None = None
    ) -> tuple[Float[Array, "... agents outputs"], Memory]:
        """As `Network`, for everyone."""
        axis = obs.clock.ndim - 2
        each: Any = jax.vmap(self.network.apply, (0, -2, axis, 0, None), axis)
        return each(params, memory, obs, self.first_seat + jnp.arange(self.size), starts)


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
