"""Where a program runs: the kind of device, the mesh and the processes.

A CPU branches and loops at no cost, and is fastest on what fits its cache. On an accelerator a
branch or a loop of unknown length waits for the host, and small work costs as much as large work.
So some code is chosen by the platform that the program is compiled for.

When several processes run one command, only the first, the leader, writes files. Every process must
call the functions that involve the others in the same order. With one process they cost nothing.
"""

import contextlib
import contextvars
import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool

from jaxmarl_ltl._core.settings import Count, convert
from jaxmarl_ltl.errors import TrainingError, UserError

T = TypeVar("T")
_UNROLLED = 8

# Part of the key of JAX's caches, so that code traced for one case is not reused for another.
_platform, _mesh = jax.make_user_context(None), jax.make_user_context(None)


@contextlib.contextmanager
def tracing_for(platform: str, mesh: Mesh | None = None) -> Iterator[None]:
    """Surrounds the tracing of a program, which may be split over a `mesh` of devices."""
    with _platform(platform), _mesh(mesh):
        yield


def by_platform(*arguments: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Two ways to one result. Outside `tracing_for` both are traced, and lowering keeps one."""
    if _platform.value is None:
        return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)
    return (cpu if is_for_cpu() else accelerator)(*arguments)


def is_for_cpu() -> bool:
    return _platform.value == "cpu"


def may_be_cpu() -> bool:
    return _platform.value in (None, "cpu")


def may_be_one_cpu() -> bool:
    """To branch on a whole batch, or to slice it, would make several wait for each other."""
    return may_be_cpu() and _mesh.value is None


def bounded_while(
    going: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], start: T, most: int
) -> T:
    """`while_loop`, for at most that many steps. An accelerator takes them all, some idly."""

    def until_done(start: T) -> T:
        return jax.lax.while_loop(
            lambda loop: (loop[0] < most) & going(loop[1]),
            lambda loop: (loop[0] + 1, step(loop[1])),
            (jnp.int32(0), start),
        )[1]

    def step_if_going(_: Array, old: T) -> T:
        goes = going(old)
        return jax.tree.map(lambda a, b: jnp.where(goes, a, b), step(old), old)

    return by_platform(
        start, cpu=until_done, accelerator=lambda x: jax.lax.fori_loop(0, most, step_if_going, x)
    )


def while_in_blocks(
    going: Callable[[T], Bool[Array, ""]], step: Callable[[T], T], start: T, block: int
) -> T:
    """`while_loop`, where spare steps do no harm. An accelerator asks only after each block."""

    def whole_block(state: T) -> T:
        return jax.lax.fori_loop(0, block, lambda _, state: step(state), state)

    cpu, other = (functools.partial(jax.lax.while_loop, going, x) for x in (step, whole_block))
    return by_platform(start, cpu=cpu, accelerator=other)


def either(flag: Bool[Array, ""], if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`. An accelerator computes both."""

    def from_both(flag: Array) -> T:
        return jax.tree.map(functools.partial(jnp.where, flag), if_true(), if_false())

    return by_platform(
        flag, cpu=lambda x: jax.lax.cond(x, if_true, if_false), accelerator=from_both
    )


def scan(step: Callable[[T, Any], tuple[T, Any]], start: T, inputs: Any, **how: Any) -> Any:
    """`lax.scan`. An accelerator takes several steps in a turn, which then share their writes."""

    def with_turns_of(steps: int) -> Callable[..., Any]:
        return functools.partial(jax.lax.scan, step, unroll=steps, **how)

    return by_platform(start, inputs, cpu=with_turns_of(1), accelerator=with_turns_of(_UNROLLED))


SEEDS, ENVS, _SPARE = "seeds", "envs", "spare"

_count: contextvars.ContextVar[int | None] = contextvars.ContextVar("devices", default=None)


@contextlib.contextmanager
def using_devices(count: int | None) -> Iterator[None]:
    """Within this context, training and evaluation use only the first `count` of JAX's devices."""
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
    return tracing_for(devices()[0].platform, mesh)


def replicated() -> NamedSharding | None:
    """For arrays that each device of the program being traced holds whole."""
    return sharding(_mesh.value)


def on_every_device(tree: T) -> T:
    """Inside a program that is split by environment, give each device the whole of these arrays."""
    if _mesh.value is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, replicated())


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


_MESSAGE_BYTES = 1024


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(values: Any) -> np.ndarray:
    """Every process's values, stacked. It returns once all have called it."""
    if jax.process_count() == 1:
        return np.asarray(values)[None]
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.asarray(values))


def anywhere(*flags: bool) -> list[bool]:
    """For each flag, whether any process has set it."""
    return [bool(own.any()) for own in gather(flags).T]


def check_same(value: Any, complaint: str) -> None:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    digests = gather(np.frombuffer(digest, np.uint8))
    if (digests != digests[0]).any():
        raise UserError(complaint)


def by_leader(action: Callable[..., object], *arguments: Any) -> None:
    """The leader acts while the others wait. If it fails, all raise."""
    gather(0)  # until now, another may have been reading what is about to change
    try:
        if is_leader():
            action(*arguments)
    except Exception as error:
        _leaders_text(str(error) or type(error).__name__)
        raise
    if failure := _leaders_text(""):
        raise TrainingError(failure)


@contextlib.contextmanager
def held_by_leader(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        by_leader(stack.enter_context, context)
        yield


def _leaders_text(own: str) -> str:
    padded = own.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    return gather(np.frombuffer(padded, np.uint8))[0].tobytes().decode(errors="ignore").rstrip()
