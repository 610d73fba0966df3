"""Code that suits one kind of device, chosen by what a program is compiled for.

A CPU branches and loops for nothing, and is fastest on what fits its cache. On an accelerator a
branch or a loop of unknown length waits for the host, and small work costs as much as large.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

T = TypeVar("T")
_UNROLLED = 8

# Part of the key of JAX's caches, so that code traced for one case is not reused for another.
_platform, _is_split = jax.make_user_context(None), jax.make_user_context(False)


@contextlib.contextmanager
def tracing_for(platform: str, split: bool = False) -> Iterator[None]:
    """Surrounds the tracing of a program, which may be `split` over several devices."""
    with _platform(platform), _is_split(split):
        yield


def by_platform(*arguments: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Two ways to one result. Outside `tracing_for` both are traced, and lowering keeps one."""
    if _platform.value is None:
        return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)
    return (cpu if _platform.value == "cpu" else accelerator)(*arguments)


def may_be_cpu() -> bool:
    return _platform.value in (None, "cpu")


def may_be_one_cpu() -> bool:
    """To branch on a whole batch, or to slice it, would make several wait for each other."""
    return may_be_cpu() and not _is_split.value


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


def compiled_for_one_use(function: Callable[..., T], **how: Any) -> Any:
    """`jit`, without the optimisations that would take longer than the one call."""
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # later ones have lost the simpler code generator
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, compiler_options=options, **how)
