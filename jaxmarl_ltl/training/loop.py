"""The training loop: all members train with one compiled program, on the devices in use.

An accelerator takes the members as one batch. A CPU calls the program of one member for each.
The host wakes between chunks of updates, to report progress and to let the caller save it.
"""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxmarl_ltl._core import platforms
from jaxmarl_ltl._core.batching import as_numbers, is_key, over_members, take
from jaxmarl_ltl._core.executables import FOR_ONE_USE, Executable, Rows, cores_for, inlined
from jaxmarl_ltl._core.platforms import ENVS, SEEDS, fetch, mesh_for, place, sharding, tracing_on
from jaxmarl_ltl._core.random import Stream, stream_key
from jaxmarl_ltl.envs.protocol import OVERFLOW
from jaxmarl_ltl.errors import TrainingError
from jaxmarl_ltl.games.masks import FAULT
from jaxmarl_ltl.games.rollout import NOT_FINITE
from jaxmarl_ltl.learners.experience import StepBudget
from jaxmarl_ltl.learners.learner import PROFILE, Learner, Metrics
from jaxmarl_ltl.learners.settings import LearnerSettings
from jaxmarl_ltl.training import memory

_SECONDS_PER_CHUNK = 1.0  # how long a progress bar or a request to stop waits
_CURVE_POINTS = 100
_LARGEST_WEIGHT = 1e4  # a network begins with weights of about 1, and Adam moves each by its rate


class Members(Protocol):
    """Each member has its own `inputs`, which are traced, and its own training state."""

    @property
    def budget(self) -> StepBudget: ...

    def inputs(self) -> Any:
        """The inputs of all members, stacked along a first axis."""

    def init(self, inputs: Any) -> Any: ...

    def update(self, state: Any, inputs: Any) -> tuple[Any, Metrics]: ...

    def name(self, member: int) -> str: ...


@dataclass(frozen=True)
class Seeds:
    """A learner's seeds. `variants` are settings that differ from its own in traced numbers alone.

    Each variant is trained with every seed, and the first variant's seeds come first.
    """

    learner: Learner
    seeds: Sequence[int]
    variants: Sequence[LearnerSettings] = ()

    @property
    def budget(self) -> StepBudget:
        return self.learner.budget

    def inputs(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        numbers = [variant.numbers() for variant in self.variants or [self.learner.settings]]
        columns = jax.tree.map(
            lambda *x: np.repeat(x, len(self.seeds)).astype(np.float32), *numbers
        )
        return np.tile(np.array(self.seeds, np.int32), len(numbers)), columns

    def init(self, inputs: tuple[Array, dict[str, Array]]) -> Any:
        return self._with(inputs[1]).init(stream_key(inputs[0], Stream.TRAINING))

    def update(self, state: Any, inputs: tuple[Array, dict[str, Array]]) -> tuple[Any, Metrics]:
        return self._with(inputs[1]).update(state)

    def name(self, member: int) -> str:
        return f"seed {self.seeds[member % len(self.seeds)]}"

    def _with(self, numbers: dict[str, Array]) -> Learner:
        return dataclasses.replace(
            self.learner, settings=self.learner.settings.with_numbers(numbers)
        )


def state_shardings(mesh: Mesh | None, tree: PyTree, env_axis: int | None = None) -> PyTree:
    """How stacked training states lie on a mesh of devices.

    The first axis is split as seeds are. A node with `env_axes` says which of its fields are also
    split by environment. Each device of a seed holds all its parameters, and the compiler sums
    their gradients.
    """
    axes = [SEEDS] if env_axis is None else [SEEDS, *[None] * env_axis, ENVS]

    def of(node: Any) -> Any:
        if not hasattr(node, "env_axes"):
            return sharding(mesh, *axes) if node.size else sharding(mesh)
        names = (field.name for field in dataclasses.fields(node))
        fields = {x: state_shardings(mesh, getattr(node, x), node.env_axes.get(x)) for x in names}
        return dataclasses.replace(node, **fields)

    return mesh and jax.tree.map(of, tree, is_leaf=lambda node: hasattr(node, "env_axes"))


@dataclass(frozen=True)
class CurvePoint:
    """Means since the point before, shaped [seeds, agents]. NaN where no episode was counted."""

    env_steps: int
    values: dict[str, np.ndarray]

    def part(self, members: slice) -> "CurvePoint":
        return CurvePoint(self.env_steps, {name: x[members] for name, x in self.values.items()})


class Progress(NamedTuple):
    """All that training carries, by seed, to be read through `fetch`.

    Where the chunks end has no effect on the results.
    """

    state: Any
    sums: Metrics  # since the last point of the curve


class Diverged(TrainingError):
    """`member` is the place, on the seed axis, of the first whose numbers are not finite."""

    member = 0


class Trainer:
    """The compiled program of some members, on the devices in use. It holds no state.

    The program compiles in the background, and whatever needs it waits for that.
    """

    def __init__(self, members: Members) -> None:
        self._members, self.budget, inputs = members, members.budget, members.inputs()
        self._count = len(jax.tree.leaves(inputs)[0])
        self.mesh = mesh_for(self._count, self.budget.num_envs)
        self._cores = cores_for(self.mesh) if self._count > 1 else None
        by_seed = sharding(self.mesh, SEEDS)
        self._inputs = jax.tree.map(Rows.of, inputs) if self._cores else place(inputs, by_seed)
        self._of_a_call = take(inputs, slice(1)) if self._cores else self._inputs

        with tracing_on(self.mesh):
            init = inlined(over_members(members.init))
            typed = init.eval_shape(self._of_a_call)

            def update(states: Any, inputs: Any) -> tuple[Any, Metrics]:
                return _as_numbers(over_members(members.update)(_as_keys(states, typed), inputs))

            self._init = jax.jit(lambda inputs: _as_numbers(init(inputs)))
            self._update = inlined(update)
            states = self._init.eval_shape(self._of_a_call)
            shapes = Progress(*self._update.eval_shape(states, self._of_a_call))
            whole: Any = sharding(self.mesh)
            self._layout = Progress(state_shardings(self.mesh, states), whole)
            layout: dict[str, Any] = {
                "in_shardings": (self._layout, by_seed, None),
                "out_shardings": (self._layout, whole),
            }
            advance = jax.jit(self._advance).trace(shapes, self._of_a_call, 0)
            self._chunk = Executable(advance, donate_argnums=0, **layout if self.mesh else {})
        self.shapes: Progress = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self._count, *x.shape[1:]), x.dtype), shapes
        )

    @property
    def peak_bytes(self) -> int | None:
        """The most memory that the program needs on each device, if the compiler says."""
        calls = self._count if self._cores else 1
        return memory.peak_bytes(self._chunk.compiled, calls, at_once=self._cores or 1)

    @cached_property
    def starter(self) -> Executable:
        """The program that makes the first states. Asking for it begins its compilation."""
        how: dict[str, Any] = {} if self.budget.search_steps else {"compiler_options": FOR_ONE_USE}
        if self.mesh:
            how |= {
                "in_shardings": (sharding(self.mesh, SEEDS),),
                "out_shardings": self._layout.state,
            }
        with tracing_on(self.mesh):
            return Executable(self._init.trace(self._of_a_call), **how)

    def start(self) -> Progress:
        return jax.block_until_ready(
            Progress(self._call(self.starter, (self._inputs,)), self._no_sums())
        )

    def placed(self, progress: Progress) -> Progress:
        """Put host arrays on this trainer's devices, whichever devices they were saved from."""
        return place(progress, self._layout)

    def advance(self, progress: Progress, updates: int) -> tuple[Progress, Array]:
        """The progress after that many updates, and whether each seed is still finite."""
        return self._call(self._chunk, (progress, self._inputs), updates)

    def run(
        self, progress: Progress, pause_every: int | None = None, summed_since: int | None = None
    ) -> Iterator[tuple[Progress, int, CurvePoint | None]]:
        """Spend the rest of the budget. Each chunk gives the progress, its steps and any point.

        A progress is valid until the next is asked for. A chunk ends at each multiple of
        `pause_every` steps, rounded up to a whole update. If the budget has been changed, then
        `summed_since` must give the steps of the curve's last point.
        """
        budget, done, chunk = self.budget, int(fetch(progress.state.updates)[0]), 1
        spacing = _spacing(budget)
        last_point = done - done % spacing
        if summed_since is not None:
            last_point = max(summed_since - budget.search_steps, 0) // budget.steps_per_update
        while done < budget.updates:
            next_point = min(done - done % spacing + spacing, budget.updates)
            end = min(done + chunk, next_point, self._next_pause(done, pause_every))
            start = time.perf_counter()
            progress, finite = self.advance(progress, end - done)
            sums, finite = fetch((progress.sums, finite))
            chunk = _next_chunk(end - done, time.perf_counter() - start)
            env_steps = budget.steps_after(end)
            self._check(sums, np.asarray(finite), env_steps)

            done, point = end, None
            if done == next_point:
                profile = fetch(progress.state.params.get(PROFILE))
                point = CurvePoint(env_steps, _means(sums, done - last_point, profile))
                progress, last_point = Progress(progress.state, self._no_sums()), done
            yield progress, env_steps, point

    def _call(self, program: Executable, by_member: tuple[Any, ...], *shared: Any) -> Any:
        if self._cores:
            return program.row_by_row(by_member, *shared)
        return program(*by_member, *shared)

    def _advance(self, progress: Progress, inputs: Any, updates: Array) -> tuple[Progress, Array]:
        """The number of updates is an argument, so that no length of chunk needs a new program."""

        def body(_: Array, progress: Progress) -> Progress:
            state, metrics = self._update(progress.state, inputs)
            return Progress(state, jax.tree.map(jnp.add, progress.sums, metrics))

        progress = jax.lax.fori_loop(0, updates, body, progress)
        watched = jax.tree.leaves_with_path((progress.state.params, progress.sums.losses))
        weights = [x for path, x in watched if path[-1] == jax.tree_util.DictKey("kernel")]
        others = [x for path, x in watched if path[-1] != jax.tree_util.DictKey("kernel")]
        return progress, _all_below(_LARGEST_WEIGHT, weights) & _all_below(np.inf, others)

    def _no_sums(self) -> Metrics:
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes.sums)
        return place(zeros, self._layout.sums) if self.mesh else zeros

    def _next_pause(self, done: int, every: int | None) -> int:
        if every is None:
            return self.budget.updates
        pause = (self.budget.steps_after(done) // every + 1) * every
        return -(-pause // self.budget.steps_per_update) - self.budget.search_updates

    def _check(self, sums: Metrics, finite: np.ndarray, env_steps: int) -> None:
        if sums.totals.shield and sums.totals.shield.faults.any():
            raise TrainingError(f"Training stopped within {env_steps:,} steps. {FAULT}")
        if sums.totals.overflows.any():
            raise TrainingError(f"Training stopped within {env_steps:,} steps. {OVERFLOW}")
        if sums.totals.stuck.any():
            raise TrainingError(
                f"Within {env_steps:,} steps, an agent's mask allowed no action. Every state "
                "needs one."
            )
        unsound = (
            f"A loss or a parameter is not finite, or a weight has passed {_LARGEST_WEIGHT:,.0f}. "
            "Try a lower learning_rate or smaller rewards."
        )
        paid = np.isfinite(sums.totals.returns).all(axis=1)
        for fine, cause in (paid, NOT_FINITE), (finite, unsound):
            if not fine.all():
                name = self._members.name(member := int(fine.argmin()))
                error = Diverged(
                    f"Training diverged within {env_steps:,} steps, on {name}. {cause}"
                )
                error.member = member
                raise error


def _all_below(limit: float, arrays: Sequence[Array]) -> Array:
    """For each seed, whether all its entries are smaller in size than the limit."""
    if not arrays:
        return jnp.bool_(True)
    # Without the barrier, XLA would compile three kernels for each array.
    rows = jax.lax.optimization_barrier(jnp.hstack([x.reshape(len(x), -1) for x in arrays]))
    return (abs(rows) < limit).all(axis=1)


def _next_chunk(updates: int, seconds: float) -> int:
    """How many updates to take before waking again, as the slowest process would have it."""
    wish = updates * _SECONDS_PER_CHUNK / seconds
    return int(platforms.gather(int(min(max(wish, 1), 2**30))).min())


def _as_numbers(tree: Any) -> Any:
    """With any random keys, such as a state may hold, as integers that a checkpoint can store."""
    return jax.tree.map(as_numbers, tree)


def _as_keys(tree: Any, like: Any) -> Any:
    def restored(x: Array, typed: jax.ShapeDtypeStruct) -> Array:
        return jax.random.wrap_key_data(x) if is_key(typed) else x

    return jax.tree.map(restored, tree, like)


def point_steps(budget: StepBudget) -> list[int]:
    """Where the curve of a whole training has its points."""
    updates = [*range(_spacing(budget), budget.updates, _spacing(budget)), budget.updates]
    return list(map(budget.steps_after, updates))


def _spacing(budget: StepBudget) -> int:
    return max(1, budget.updates // _CURVE_POINTS)


def _means(sums: Metrics, updates: int, profile: np.ndarray | None) -> dict[str, np.ndarray]:
    """Make the curves' columns. `profile` is each seed's best, if its shield offers a choice."""
    totals = sums.totals
    divisor = np.where(totals.episodes > 0, totals.episodes, np.nan)[:, None]
    columns: dict[str, Any] = {
        "episodes": totals.episodes[:, None],
        "episode_length": totals.length[:, None] / divisor,
        "return": totals.returns / divisor,
        "satisfaction": totals.satisfied / divisor,
    }
    if totals.violations is not None:
        columns["violations"] = totals.violations[:, None]
    if totals.unsafe is not None:
        columns["unsafe_share"] = totals.unsafe[:, None] / divisor
    for number, failed in enumerate(() if totals.failed is None else totals.failed.T, 1):
        columns[f"failed_share_{number}"] = failed[:, None] / divisor
    if totals.shield is not None and (own := totals.shield.overrides):
        columns["overridden_share"] = (own.overridden / own.proposals)[:, None]
        columns["unsafe_starts"] = own.unsafe_starts[:, None]
    elif totals.shield is not None:
        columns["masked_share"] = (totals.shield.masked / totals.shield.legal)[:, None]
    if totals.shield is not None and profile is not None:
        under_it = totals.shield.episodes[np.arange(len(profile)), profile, None]
        columns |= {"profile": profile[:, None], "profile_share": under_it / divisor}
    for name, total in sums.losses.items():
        if isinstance(total, dict):  # by agent, since only some have the figure
            total = np.hstack(
                [total.get(i, divisor * np.nan) for i in range(totals.returns.shape[1])]
            )
        columns[name] = total / updates
    return {name: np.broadcast_to(x, totals.returns.shape) for name, x in columns.items()}
