"""Working with batches of arrays.

The first part helps code that runs under `vmap`. The second works through a large batch in slices
that stay in a CPU's cache; there every array has the leading axes [steps, streams], and a slice has
some of the streams. The last turns arrays into rows of 32-bit words, which can be compared, sorted
and hashed.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

from jaxmarl_ltl._core.executables import compiled_for_one_use, inlined
from jaxmarl_ltl._core.platforms import by_platform, is_for_cpu, may_be_one_cpu

T = TypeVar("T")
_SHORT = 16  # an axis that is unrolled


def take(tree: Any, index: Any) -> Any:
    """One member, or some, of a pytree of stacked arrays."""
    return jax.tree.map(lambda x: x[index], tree)


def for_each(function: Callable[..., Any], *stacked: Any) -> Any:
    """`function` of each member, as host arrays, compiled for this one use."""
    return jax.device_get(compiled_for_one_use(jax.vmap(function))(*stacked))


def as_rows(x: Array) -> Array:
    """With one axis after the first two. A CPU copies that far faster than several short ones."""
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def over_members(function: Callable[..., T]) -> Callable[..., T]:
    """`vmap`, which for a single member leaves the program as it is: batching turns slices into
    gathers, and takes long to trace."""

    def mapped(*stacked: Any) -> T:
        if len(jax.tree.leaves(stacked)[0]) > 1:
            return jax.vmap(function)(*stacked)
        return take(function(*take(stacked, 0)), None)

    return mapped


def call_alike_together(calls: Sequence[tuple[Callable[..., T], tuple[Any, ...]]]) -> list[T]:
    """The result of each function on its arguments.

    Calls of one function on arguments of the same types are traced and compiled only once. A
    CPU loops over them, and so keeps their branches. An accelerator takes them all at once.
    """
    groups = collections.defaultdict(list)
    for i, (function, arguments) in enumerate(calls):
        leaves, structure = jax.tree.flatten(arguments)
        groups[function, structure, *map(jax.typeof, leaves)].append(i)

    results: dict[int, T] = {}
    for (function, *_), members in groups.items():
        if len(members) < (2 if is_for_cpu() else 3):  # stacking a pair would add launches
            results |= {i: function(*calls[i][1]) for i in members}
            continue
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *(calls[i][1] for i in members))
        each = by_platform(*stacked, cpu=_looped(function), accelerator=jax.vmap(function))
        results |= {i: take(each, place) for place, i in enumerate(members)}
    return [results[i] for i in range(len(calls))]


def _looped(function: Callable[..., T]) -> Callable[..., T]:
    return lambda *stacked: jax.lax.map(lambda own: function(*own), stacked)


def lookup(table: ArrayLike, index: Array | tuple[Array, ...]) -> Array:
    """`table[index]`, with indices clamped instead of wrapped and masked."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def first_max(values: Array) -> Int[Array, "..."]:
    """`argmax` of the last axis. A short one is unrolled, which vectorises and fuses."""
    if values.shape[-1] > _SHORT:
        return values.argmax(axis=-1).astype(jnp.int32)
    best, *others = jnp.unstack(values, axis=-1)
    index = jnp.zeros(best.shape, jnp.int32)
    for i, value in enumerate(others, 1):
        index, best = jnp.where(value > best, i, index), jnp.maximum(value, best)
    return index


def any_along(flags: Bool[Array, "..."], axis: int) -> Bool[Array, "..."]:
    """`any`. An accelerator unrolls a short axis, since each reduction costs it a kernel.

    A CPU would then fuse all that came before into what follows, and repeat it for every cell.
    """

    def unrolled(flags: Array) -> Array:
        return functools.reduce(operator.or_, jnp.unstack(flags, axis=axis))

    if not 0 < flags.shape[axis] <= _SHORT:
        return flags.any(axis=axis)
    return by_platform(flags, cpu=lambda flags: flags.any(axis=axis), accelerator=unrolled)


def put(array: Array, indices: Array, values: ArrayLike) -> Array:
    """`array` with `values` at `indices`. A negative index is skipped."""
    written = jnp.asarray(values).astype(array.dtype)
    return array.at[indices].set(written, mode="drop", wrap_negative_indices=False)


def overwrite(array: Array, indices: Array, values: ArrayLike) -> Array:
    """`put` on a vector. An accelerator compares with a few indices, since that fuses."""

    def by_comparing(array: Array, indices: Array, values: Array) -> Array:
        for index, value in zip(indices.ravel(), values.ravel(), strict=True):
            array = jnp.where(jnp.arange(len(array)) == index, value, array)
        return array

    if indices.size > _SHORT:
        return put(array, indices, values)
    values = jnp.broadcast_to(jnp.asarray(values).astype(array.dtype), indices.shape)
    return by_platform(array, indices, values, cpu=put, accelerator=by_comparing)


def in_player_order(
    act: Callable[[T, Array], tuple[T, Any]], start: T, players: int
) -> tuple[T, Any]:
    """Scan over player numbers. Small teams are unrolled, which lets their turns fuse."""
    return jax.lax.scan(act, start, jnp.arange(players), unroll=players <= 8)


def replace_if(flag: Bool[Array, ""], usual: T, compute: Callable[..., T], *arguments: Any) -> T:
    """`compute(*arguments) if flag else usual`, for a flag that is seldom set.

    Under `vmap` a plain `cond` always runs both branches. Here, on one CPU device, `compute` runs
    only if the flag is set somewhere in the batch. It must get every traced value as an argument.
    """

    def select(flag: Array, usual: T, arguments: tuple[Any, ...]) -> T:
        return jax.tree.map(lambda new, old: jnp.where(flag, new, old), compute(*arguments), usual)

    return (_only_if_any(select) if may_be_one_cpu() else select)(flag, usual, arguments)


def _only_if_any(select: Callable[..., T]) -> Callable[..., T]:
    @jax.custom_batching.custom_vmap
    def guarded(flag: Array, usual: T, arguments: tuple[Any, ...]) -> T:
        # The compiler removes a branch that is always taken, and `select` is traced only once.
        needed = by_platform(flag, cpu=jnp.any, accelerator=lambda _: jnp.bool_(True))
        return jax.lax.cond(needed, select, lambda _, usual, __: usual, flag, usual, arguments)

    @guarded.def_vmap
    def _(size: int, batched: list[Any], flag: Array, usual: T, arguments: Any) -> tuple[T, Any]:
        usual = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *jnp.shape(x))),
            usual,
            batched[1],
        )
        flag_axis, _, argument_axes = jax.tree.map(lambda b: 0 if b else None, list(batched))
        over_batch = jax.vmap(select, in_axes=(flag_axis, 0, argument_axes))
        return _only_if_any(over_batch)(flag, usual, arguments), jax.tree.map(lambda _: True, usual)

    return guarded


_SAMPLES = 256  # in a slice


def mean_over_slices(mean_of: Callable[[Any], Any], batch: Any) -> Any:
    """`mean_of(batch)`, for a function that averages something over the streams."""
    if (count := _count(batch)) == 1:
        return mean_of(batch)
    mean_of = inlined(mean_of)  # so that its shapes and its code come from one trace

    def in_slices(batch: Any) -> Any:
        cut = _cutter(batch, count)

        def add(i: Any, total: Any) -> Any:
            return jax.tree.map(lambda x, y: x + y / count, total, mean_of(cut(i)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(mean_of, cut(0)))
        return jax.lax.fori_loop(0, count, add, zeros)

    return by_platform(batch, cpu=in_slices, accelerator=mean_of)


def map_over_slices(function: Callable[[Any], Any], batch: Any) -> Any:
    """`function(batch)`, for one that treats each stream by itself and keeps the leading axes."""
    if (count := _count(batch)) == 1:
        return function(batch)

    def in_slices(batch: Any) -> Any:
        cut = _cutter(batch, count)
        results = jax.lax.map(lambda i: function(cut(i)), jnp.arange(count))
        return jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), results)

    return by_platform(batch, cpu=in_slices, accelerator=function)


def vmap_in_slices(function: Callable[..., Any], *stacked: Any) -> Any:
    """`vmap(function)(*stacked)`, for arrays whose first axis is the streams."""

    def of_one_step(batch: Any) -> Any:
        return take(jax.vmap(function)(*take(batch, 0)), None)

    if _count(batch := take(stacked, None)) == 1:
        return jax.vmap(function)(*stacked)
    return take(map_over_slices(inlined(of_one_step), batch), 0)


def _count(batch: Any) -> int:
    """Of the equal parts that the streams can be cut into, those nearest to the best size."""
    if not may_be_one_cpu():
        return 1
    steps, streams = max(x.shape[:2] for x in jax.tree.leaves(batch))
    divisors = (n for n in range(1, streams + 1) if streams % n == 0)
    return min(divisors, key=lambda n: abs(math.log(steps * streams / n / _SAMPLES)))


def _cutter(batch: Any, count: int) -> Callable[[Any], Any]:
    """From a slice's number to the slice."""
    rows = jax.tree.map(as_rows, batch)

    def cut(number: Any, x: Any, like: Any) -> Any:
        size = x.shape[1] // count
        own = jax.lax.dynamic_slice_in_dim(x, number * size, size, axis=1)
        return own.reshape(len(x), size, *like.shape[2:])

    return lambda number: jax.tree.map(partial(cut, number), rows, batch)


def as_words(tree: Any) -> UInt32[Array, "words"]:
    """Equal exactly for equal trees of one type. Zero has no sign."""
    leaves = [as_numbers(leaf).ravel() for leaf in jax.tree.leaves(tree)]
    flags = [leaf for leaf in leaves if leaf.dtype == bool]
    parts = [_reinterpreted(leaf) for leaf in leaves if leaf.dtype != bool]
    parts += [pack_bits(jnp.concatenate(flags))] if flags else []
    return jnp.concatenate([jnp.zeros(0, jnp.uint32), *parts])


def hashed(tree: Any) -> UInt32[Array, ""]:
    """One word, which is equal for equal trees and seldom for others."""
    words = as_words(tree)
    x = (words ^ (words >> 15)) + np.uint32(0x9E3779B9) * np.arange(len(words), dtype=np.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return (x ^ (x >> 16)).sum(dtype=jnp.uint32)


def pack_bits(bits: ArrayLike) -> UInt32[Array, "words"]:
    """The first is the lowest bit of the first word."""
    ones = jnp.asarray(bits, jnp.uint32)
    words = jnp.pad(ones, (0, -len(ones) % 32)).reshape(-1, 32) << np.arange(32, dtype=np.uint32)
    return words.sum(axis=1, dtype=jnp.uint32)


def unpack_bits(words: UInt32[np.ndarray, "rows words"], count: int) -> np.ndarray:
    """`pack_bits` undone, for many rows on the host."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return np.unpackbits(octets, axis=1, count=count, bitorder="little").view(bool)


def distinct_rows(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first appears, and which of those each row equals.

    Sorting hashes is many times faster than sorting rows, and the result is checked.
    """
    hashes = np.zeros(len(keys), np.uint64)
    for column in keys.T:
        hashes = (hashes ^ (hashes >> 29) ^ column) * np.uint64(0x9E3779B97F4A7C15)
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    if not (keys == keys[firsts[groups]]).all():
        _, firsts, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return firsts, groups


def is_key(array: Array | np.ndarray | np.generic | jax.ShapeDtypeStruct) -> bool:
    """Whether an array, or the shape and type of one, holds random keys."""
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def with_dtype_of(x: ArrayLike, like: Array | jax.ShapeDtypeStruct) -> Array:
    """The array, cast to the other's type. Random keys cannot be cast, and need not be."""
    array = jnp.asarray(x)
    return array if is_key(array) else array.astype(like.dtype)


def as_numbers(leaf: Any) -> Array:
    """The leaf as an array. A random key becomes its integers."""
    array = jnp.asarray(leaf)
    return jax.random.key_data(array) if is_key(array) else array


def _reinterpreted(numbers: Array) -> UInt32[Array, "words"]:
    size = numbers.dtype.itemsize
    bits = numbers.view(f"uint{8 * min(size, 8)}")
    if jnp.issubdtype(numbers.dtype, jnp.floating):
        bits = jnp.where(numbers == 0, 0, bits)
    return jnp.pad(bits, (0, -len(bits) % max(4 // size, 1))).view(jnp.uint32)
