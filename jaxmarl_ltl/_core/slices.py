"""Working through a batch in slices that stay in a CPU's cache. An accelerator takes it whole.

Every array of a batch has leading axes [steps, streams], and a slice has some of the streams.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmarl_ltl._core.batching import as_rows, take
from jaxmarl_ltl._core.platforms import by_platform, may_be_one_cpu

_SAMPLES = 256  # in a slice


def mean_over_slices(mean_of: Callable[[Any], Any], batch: Any) -> Any:
    """`mean_of(batch)`, for a function that averages something over the streams."""
    if (count := _count(batch)) == 1:
        return mean_of(batch)
    mean_of = jax.jit(mean_of)  # so that its shapes and its code come from one trace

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
    return take(map_over_slices(jax.jit(of_one_step), batch), 0)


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
