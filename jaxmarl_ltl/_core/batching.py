"""Helpers for stacked arrays and for code that runs under `vmap`."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxmarl_ltl._core.platforms import by_platform, compiled_for_one_use, may_be_one_cpu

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


def lookup(table: ArrayLike, index: Array) -> Array:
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
