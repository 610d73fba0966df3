"""Refusing a training that cannot fit, before anything is allocated."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from jaxmarl_ltl._core.machine import host_bytes
from jaxmarl_ltl._core.platforms import devices, tracing_on
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.learners.learner import Learner

_HEADROOM = 16  # networks widen stored bytes to floats, and keep their activations
_ADVICE = (
    "Use fewer seeds at once, or lower num_envs, rollout_steps, replay_steps or batch_windows."
)


def least_bytes(learner: Learner, seeds: int) -> int:
    """A device's share of the training states and of one update's observations: a lower bound
    that compiles nothing."""
    key = jax.eval_shape(jax.random.key, 0)
    with tracing_on(None):  # as training will, which then finds much of this in JAX's caches
        state = jax.eval_shape(learner.init, key)
        observation = jax.eval_shape(learner.game.observe, jax.eval_shape(learner.game.start, key))
    window = learner.budget.steps_per_update * _size(observation)
    return seeds * (_size(state) + window) // len(devices())


def room_for(learner: Learner, seeds: int) -> int | None:
    """How many such trainings a device should take, and at least one. None if that is unknown."""
    limit = device_bytes()
    return limit and max(1, limit // (_HEADROOM * least_bytes(learner, seeds)))


def peak_bytes(program: jax.stages.Compiled, calls: int = 1, at_once: int = 1) -> int | None:
    """What that many calls of a program hold while some of them run, if the compiler says."""
    if (usage := program.memory_analysis()) is None:
        return None
    results = usage.output_size_in_bytes - usage.alias_size_in_bytes
    held = calls * (usage.argument_size_in_bytes + results)
    return held + min(calls, at_once) * usage.temp_size_in_bytes


def fits(needed: int | None) -> bool:
    return needed is None or (limit := device_bytes()) is None or needed <= limit


def check_fits(needed: int | None) -> None:
    if needed and not fits(needed) and (limit := device_bytes()):
        raise UserError(
            f"This training needs at least {needed / 2**30:,.1f} GiB of memory, and the device has "
            f"{limit / 2**30:,.1f}. {_ADVICE}"
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """A training that fits the device can still lack the memory that something else has taken."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_exhaustion(error):
            raise
        raise UserError(f"This training ran out of memory. {_ADVICE}") from error


def is_exhaustion(error: jax.errors.JaxRuntimeError) -> bool:
    """Whether the device lacked memory. A TPU's compiler says so before the program has run."""
    return "RESOURCE_EXHAUSTED" in str(error)


def device_bytes() -> int | None:
    """An accelerator's memory, or for a CPU the host's. None if that is unknown."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


def _size(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
