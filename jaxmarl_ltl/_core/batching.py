"""Helpers for stacked arrays and for code that runs under `vmap`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxmarl_ltl._core.devices import branches_are_cheap

T = TypeVar("T")
_QUICKLY = {"xla_backend_optimization_level": 0}


def take(tree: Any, index: Any) -> Any:
    """One member, or some, of a pytree of stacked arrays."""
    return jax.tree.map(lambda x: x[index], tree)


def for_each(function: Callable[..., Any], *stacked: Any) -> Any:
    """`function` of each member, as host arrays, compiled for this one use."""
    mapped = jax.jit(jax.vmap(function), compiler_options=_QUICKLY)
    return jax.device_get(mapped(*stacked))


def lookup(table: ArrayLike, index: Array) -> Array:
    """`table[index]`, with indices clamped instead of wrapped and masked."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def put(array: Array, indices: Array, values: ArrayLike) -> Array:
    """`array` with `values` at `indices`. A negative index is skipped."""
    written = jnp.asarray(values).astype(array.dtype)
    return array.at[indices].set(written, mode="drop", wrap_negative_indices=False)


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

    return (_only_if_any(select) if branches_are_cheap() else select)(flag, usual, arguments)


def _only_if_any(select: Callable[..., T]) -> Callable[..., T]:
    @jax.custom_batching.custom_vmap
    def guarded(flag: Array, usual: T, arguments: tuple[Any, ...]) -> T:
        return jax.lax.cond(flag.any(), select, lambda _, usual, __: usual, flag, usual, arguments)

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
