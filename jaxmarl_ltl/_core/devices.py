"""Which devices a program runs on, and moving arrays to and from them."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl._core.settings import Count, convert
from jaxmarl_ltl.errors import UserError

SEEDS, ENVS, _SPARE = "seeds", "envs", "spare"

_count: contextvars.ContextVar[int | None] = contextvars.ContextVar("devices", default=None)


@contextlib.contextmanager
def using_devices(count: int | None) -> Iterator[None]:
    """Inside, training and evaluation use JAX's first `count` devices instead of all of them."""
    count, found = convert("devices", count, Count | None), jax.device_count()
    if count is not None and count > found:
        raise UserError(f"{count} devices were asked for, and JAX finds {found}.")
    if count not in (None, found) and jax.process_count() > 1:
        raise UserError(f"Several processes must use all their devices, which number {found}.")
    token = _count.set(count)
    try:
        yield
    finally:
        _count.reset(token)


def devices() -> list[Any]:
    return jax.devices()[: _count.get()]


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def mesh_for(seeds: int, envs: int) -> Mesh | None:
    """Devices share out the seeds, which need no communication, and then the environments.

    Shares are equal, so some devices may stay idle. None means the default device alone.
    """
    found = devices()
    across_seeds = math.gcd(seeds, len(found))
    across_envs = math.gcd(envs, len(found) // across_seeds)
    if jax.process_count() == 1:  # otherwise each must take part, if only by repeating work
        found = found[: across_seeds * across_envs]
    if len(found) == 1:
        return None
    return Mesh(np.reshape(found, (across_seeds, across_envs, -1)), (SEEDS, ENVS, _SPARE))


def sharding(mesh: Mesh | None, *axes: str | None) -> NamedSharding | None:
    """For arrays whose leading axes are split over these axes of the mesh."""
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*axes))


def tracing_on(mesh: Mesh | None) -> contextlib.AbstractContextManager[None]:
    """Surrounds the tracing of a program that the compiler will split over the mesh."""
    return tracing_for(devices()[0].platform, split=mesh is not None)


def place(tree: Any, shardings: Any) -> Any:
    """Copies of host arrays that every process holds whole. `shardings` is a prefix of `tree`."""

    def put(where: NamedSharding | None, value: Any) -> jax.Array:
        if where is None:
            return jax.device_put(np.array(value))
        whole = np.array(value)
        return jax.make_array_from_callback(whole.shape, where, whole.__getitem__)

    def put_all(where: NamedSharding | None, values: Any) -> Any:
        return jax.tree.map(lambda value: put(where, value), values)

    return jax.tree.map(put_all, shardings, tree, is_leaf=lambda where: where is None)


def fetch(tree: Any) -> Any:
    """Whole NumPy arrays, in every process. They are gathered one by one, to spare memory."""

    def whole(x: Any) -> Any:
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            x = jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
        return jax.device_get(x)

    return jax.tree.map(whole, tree) if jax.process_count() > 1 else jax.device_get(tree)
