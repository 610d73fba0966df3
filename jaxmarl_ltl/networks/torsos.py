"""The built-in torso, and the layers that it is made of.

A torso turns a batch of one agent's observations into features, and may keep a memory.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from jaxmarl_ltl._core.platforms import may_be_cpu, may_be_one_cpu
from jaxmarl_ltl._core.settings import Between, Count
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.timestep import Observation
from jaxmarl_ltl.networks.constants import VaryingEntries

Activation = Literal["tanh", "relu"]
Memory = Float[Array, "*batch width"] | None  # None for a feed-forward network

RANGES = "ranges"  # the collection of variables in which `ScaleToRange` keeps what it has seen

_LARGEST_GRID = 32  # a side longer than this is a picture, and is read in patches
_ROUNDING = 1e-5  # what a difference of equal floats can come to, once the compiler has fused it
_WIDE_VIEW = 128  # entries
_NARROWEST = 1e-6  # a range below this share of its values is rounding error
_USUAL_SIZE, _CONTEXT_GAIN = 0.7, 0.3  # of dynamic filters, for planes that are mostly empty


class Torso(Protocol):
    """A torso is called with the network that it is part of, and keeps its parameters there.

    If `starts` is given, the first axis is time, and the memory is cleared where an episode starts.
    """

    @property
    def memory_width(self) -> int: ...

    def __call__(
        self, network: nn.Module, memory: Memory, obs: Observation, starts: Array | None
    ) -> tuple[Array | Observation, Memory]: ...


@dataclass(frozen=True)
class MLP:
    """Dynamic filters and convolutions, if there are any, followed by dense layers."""

    channels_last: bool = False
    varying: VaryingEntries = field(default_factory=VaryingEntries)
    _: KW_ONLY
    hidden: tuple[Count, ...] = (64, 64)
    """The widths of the hidden layers."""
    activation: Activation = "tanh"
    """The activation function of the hidden layers."""
    recurrent: bool = False
    """The last hidden layer is recurrent. Its memory is cleared when an episode starts."""
    channels: tuple[Count, ...] = ()
    """The widths of 3×3 convolutions, which read grids and pictures before the dense layers. On a
    picture more than 32 pixels wide, the first one reads patches."""
    dynamic_filters: Annotated[int, Between(0, 2**31 - 1)] = 0
    """The number of 1×1 filters that replace the planes of each grid. Their weights are computed
    from the monitor and the rest of the observation. They help when the plane that matters depends
    on the formula or on what the agent holds, and can double the cost of a step."""
    layer_norm: bool = False
    """Each dense hidden layer is normalised before its activation."""
    scale_inputs: bool = False
    """Each real-valued entry of the observation is scaled by the range that it has in the first
    half of training. Entries that run from 0 to 1 are left as they are."""
    mark_zeros: bool = False
    """The network also reads which entries of the observation are within 1e-5 of 0. In a relative
    position, 0 means "here", which a dense layer is slow to single out."""

    def __post_init__(self) -> None:
        if self.recurrent and not self.hidden:
            raise UserError("'recurrent' makes the last hidden layer a GRU, but 'hidden' is empty.")

    @property
    def memory_width(self) -> int:
        return self.hidden[-1] if self.recurrent else 0

    @property
    def entries_read(self) -> VaryingEntries:
        """Dense layers skip the constants of a view, but a convolution needs the whole grid."""
        return VaryingEntries() if self.channels or self.dynamic_filters else self.varying

    def __call__(
        self, network: nn.Module, memory: Memory, obs: Observation, starts: Array | None
    ) -> tuple[Array | Observation, Memory]:
        obs = Observation(self.entries_read.view_of(obs), obs.monitor, obs.clock)
        obs = Observation(self._encode(obs), obs.monitor, obs.clock)
        x: Any = obs
        gain = 1.0 if self.recurrent else math.sqrt(2)
        for width in self.hidden[:-1] if self.recurrent else self.hidden:
            if self.layer_norm:
                x = self._activate(nn.LayerNorm()(Dense(width, gain)(x)))
            else:
                x = Dense(width, gain)(x, self._activate, suits_columns(obs))
        if self.recurrent:
            x = memory = self._remember(memory, obs.vector() if x is obs else x, starts)
        return x, memory

    def _encode(self, obs: Observation) -> Any:
        """The view as the dense layers read it."""

        def encode(part: Array) -> Array:
            if self.scale_inputs and part.size and jnp.issubdtype(part.dtype, jnp.floating):
                part = ScaleToRange(obs.clock.ndim - 1)(part)
            if not _is_grid(part, obs):
                return part
            part = self._filter(part, obs) if self.dynamic_filters else part
            return self._convolve(part) if self.channels else part

        view = jax.tree.map(encode, obs.view)
        return (view, jax.tree.map(_is_zero, obs.view)) if self.mark_zeros else view

    def _filter(self, grid: Array, obs: Observation) -> Array:
        others = [x for x in jax.tree.leaves(obs.view) if not _is_grid(x, obs)]
        # The 1 is for a game in which grids are all there is to see.
        one = jnp.ones((*obs.clock.shape[:-1], 1), jnp.float32)
        context, planes = Observation(others, obs.monitor, one), -1 if self.channels_last else -3
        grid = jnp.moveaxis(grid, planes, -3).astype(jnp.float32)
        return jnp.moveaxis(
            DynamicFilters(self.dynamic_filters)(grid, context.vector()), -3, planes
        )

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

    def _convolve(self, grid: Array) -> Array:
        x = (grid if self.channels_last else jnp.moveaxis(grid, -3, -1)).astype(jnp.float32)
        side = max(x.shape[-3:-1])
        patch = 2 ** math.ceil(math.log2(side / 16)) if side > _LARGEST_GRID else 0
        for layer, width in enumerate(self.channels):
            size, stride = (patch, patch) if patch and layer == 0 else (3, 1)
            x = self._activate(Dense(width, math.sqrt(2))(neighbourhoods(x, size, stride)))
        return x


def _is_grid(part: Array, obs: Observation) -> bool:
    return part.ndim - (obs.clock.ndim - 1) == 3


def _is_zero(part: Array) -> Array:
    return jnp.abs(part.astype(jnp.float32)) < _ROUNDING


class Dense(nn.Module):
    """`nn.Dense` with orthogonal weights, which reads an observation as its `vector()`.

    On a CPU a wide view gets a product of its own, since joining it to the rest would copy it.
    """

    width: int
    gain: float

    @nn.compact
    def __call__(
        self,
        x: Array | Observation,
        activate: Callable[[Array], Array] = lambda x: x,
        as_columns: bool = False,
    ) -> Float[Array, "... width"]:
        parts = x.parts() if isinstance(x, Observation) else [x]
        inputs, first = sum(part.shape[-1] for part in parts), parts[0].shape[-1]
        # Flax traces the initialiser on every call, only to check the shape.
        first_weights = orthogonal(self.gain) if self.is_initializing() else nn.initializers.zeros
        kernel = self.param("kernel", first_weights, (inputs, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        if _WIDE_VIEW <= first < inputs and may_be_cpu():
            (own, others), rest = jnp.split(kernel, [first]), jnp.concatenate(parts[1:], axis=-1)
            return activate(_product(parts[0], own) + _product(rest, others) + bias)
        rows = jnp.concatenate(parts, axis=-1)
        if not as_columns:
            return activate(_product(rows, kernel) + bias)
        columns = rows.reshape(math.prod(rows.shape[:-1]), inputs).T
        if isinstance(x, Observation):  # XLA would fold this transposition into slower products
            columns = jax.lax.optimization_barrier(columns)
        return activate(kernel.T @ columns + bias[:, None]).T.reshape(*rows.shape[:-1], self.width)


def suits_columns(obs: Observation) -> bool:
    """Whether dense layers should hold these samples as columns, which gives the same results.

    Each layer's last transposition then cancels the next one's first, and the gradient needs none.
    That saves a CPU time on batches of steps and streams, unless the view is too wide to transpose.
    """
    return obs.clock.ndim == 3 and obs.parts()[0].shape[-1] < _WIDE_VIEW and may_be_one_cpu()


def _product(x: Array, kernel: Array) -> Array:
    return x @ (_with_transposed_gradient(kernel) if may_be_cpu() else kernel)


@jax.custom_jvp
def _with_transposed_gradient(kernel: Array) -> Array:
    """XLA would fold that transposition into the product, and lose its fast CPU kernel."""
    return kernel


_with_transposed_gradient.defjvps(lambda change, *_: jax.lax.optimization_barrier(change.T).T)


def orthogonal(gain: float) -> Callable[..., Float[Array, "inputs outputs"]]:
    """Uniformly random orthogonal weights, by Gram-Schmidt.

    Flax's initialiser calls LAPACK's QR. With JAX 0.10 on two cores, a program with several
    batched QRs deadlocks now and then.
    """
    return lambda key, shape, dtype=jnp.float32: gain * _orthogonal(key, tuple(shape), dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))  # so that each shape is traced once
def _orthogonal(key: PRNGKeyArray, shape: tuple[int, int], dtype: Any) -> Array:
    vectors = jax.random.normal(key, sorted(shape), dtype)
    dot = functools.partial(jnp.dot, precision="highest")

    def add_vector(i: Array, basis: Array) -> Array:
        vector = vectors[i]
        for _ in range(2):  # the second pass removes the rounding error of the first
            vector -= dot(dot(basis, vector), basis)
        return basis.at[i].set(vector / jnp.linalg.norm(vector))

    basis = jax.lax.fori_loop(0, len(vectors), add_vector, jnp.zeros_like(vectors))
    return basis.T if shape[0] > shape[1] else basis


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


class DynamicFilters(nn.Module):
    """A 1×1 convolution whose weights are made from the rest of the observation.

    What an agent should look for often depends on what it holds or was asked. A dense layer has to
    learn that for each cell apart, and these filters learn it once. The idea is from De Brabandere
    et al., "Dynamic Filter Networks" (2016).
    """

    count: int

    @nn.compact
    def __call__(
        self, grid: Float[Array, "*batch planes height width"], context: Float[Array, "*batch _"]
    ) -> Float[Array, "*batch count height width"]:
        """An empty cell gives 0, so that the many empty cells do not drown the others."""
        *batch, planes, height, width = grid.shape
        usual = self.param("kernel", nn.initializers.normal(_USUAL_SIZE), (self.count, planes))
        made = Dense(self.count * (planes + 1), _CONTEXT_GAIN)(context)
        change, bias = jnp.split(made.reshape(*batch, self.count, -1), [planes], axis=-1)
        cells = (usual + change) @ grid.reshape(*batch, planes, -1)
        return (nn.relu(cells + bias) - nn.relu(bias)).reshape(*batch, -1, height, width)


class ScaleToRange(nn.Module):
    """Maps each entry's range to [-1, 1], but leaves alone an entry that runs from 0 to 1.

    The ranges are variables in a collection of their own, so a frozen policy carries them along
    and no gradient moves them. If that collection is mutable, they first widen to hold the input.
    """

    batch_axes: int

    @nn.compact
    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        x, batch = x.astype(jnp.float32), tuple(range(self.batch_axes))
        lowest = self.variable(RANGES, "lowest", x.min, batch)
        highest = self.variable(RANGES, "highest", x.max, batch)
        if self.is_mutable_collection(RANGES):
            lowest.value = jnp.minimum(lowest.value, x.min(axis=batch))
            highest.value = jnp.maximum(highest.value, x.max(axis=batch))
        low, high = jax.lax.stop_gradient((lowest.value, highest.value))
        middle, radius = (high + low) / 2, (high - low) / 2
        is_unit = (low == 0) & (high == 1)
        is_scaled = ~is_unit & (radius > _NARROWEST * abs(middle))
        return (x - jnp.where(is_unit, 0, middle)) * jnp.where(is_scaled, 1 / radius, 1)


def with_ranges_of(source: PyTree, params: PyTree, chosen: Bool[Array, "agents"]) -> PyTree:
    """A team's `params`, in which the chosen agents have the ranges of `source`."""

    def choose(path: tuple[Any, ...], new: Array, old: Array) -> Array:
        is_range = jax.tree_util.DictKey(RANGES) in path
        return jax.vmap(jnp.where)(chosen, new, old) if is_range else old

    return jax.tree.map_with_path(choose, source, params)
