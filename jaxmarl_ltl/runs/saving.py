"""Training into a run folder: checkpoints, curves, and stopping and resuming."""

import contextlib
import dataclasses
import errno
import importlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import numpy as np

from jaxmarl_ltl._core import platforms, storage
from jaxmarl_ltl._core.optional import NOTEBOOK
from jaxmarl_ltl._core.platforms import ENVS, SEEDS, devices, fetch
from jaxmarl_ltl._core.settings import Between, Count, NonNegative, Settings
from jaxmarl_ltl.errors import TrainingError, UserError
from jaxmarl_ltl.evaluation.seeds import prepare_seeds
from jaxmarl_ltl.runs import folders
from jaxmarl_ltl.runs.checkpoints import OtherProgram
from jaxmarl_ltl.runs.curves import CurveFile, TensorBoard, import_tensorboard
from jaxmarl_ltl.runs.folders import RunPlan, write_plan
from jaxmarl_ltl.runs.run import Run
from jaxmarl_ltl.training import memory
from jaxmarl_ltl.training.loop import CurvePoint, Diverged, Progress, Seeds, Trainer

_NO_ROOM = (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # Orbax's errors have no number
_LARGE_UPDATE = 2**20  # steps of all seeds together


class Observer:
    """Hears how a run is going.

    This one is silent, unless the run has so many seeds that a single update is a long wait. It
    then logs what it hears.
    """

    is_large, total_steps = False, 1

    @staticmethod
    def for_python() -> contextlib.AbstractContextManager["Observer"]:
        """The observer of a call from Python. In a notebook, it shows a bar until the call ends."""
        ipython = sys.modules.get("IPython")
        if not hasattr(ipython and ipython.get_ipython(), "kernel"):
            return contextlib.nullcontext(Observer())
        return contextlib.closing(importlib.import_module(NOTEBOOK).NotebookBar())

    def stage(self, name: str) -> None:
        """Compiling, resuming or evaluating has begun, or training has been stopped."""
        if self.is_large:
            logging.getLogger(__name__).warning("%s", name)

    def began(self, plan: RunPlan) -> None:
        """The points that follow are this run's, with those of any that train beside it."""
        self.total_steps = plan.env_steps
        self.is_large = len(plan.seeds) * plan.learner.budget.steps_per_update >= _LARGE_UPDATE

    def trained(self, point: CurvePoint) -> None:
        """The learning curve has a new point."""
        self.stage(f"Training: {point.env_steps:,} of {self.total_steps:,} steps")

    def searched(self, steps: int, budget: int) -> None:
        """Each deviation has trained for this many steps."""


@dataclass(frozen=True)
class Recording(Settings):
    """How a run is saved. None of it changes a result, so it may differ when resuming."""

    resume: bool = False
    keep: Count = 2
    checkpoint_seconds: NonNegative = 300
    checkpoint_steps: Annotated[int, Between(1)] | None = None
    tensorboard: bool = False
    profile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensorboard:
            import_tensorboard()


class RunDiverged(TrainingError):
    plan: RunPlan


@memory.explaining_exhaustion()
def train_runs(
    group: Sequence[RunPlan], recording: Recording, observer: Observer
) -> Sequence[RunPlan]:
    """Train from the newest checkpoint, if there is one, to the last. The caller holds the locks.

    The runs share a program: they differ in traced numbers alone, and have come equally far. The
    result has their plans, with the batch that fitted the device.
    """
    first, start = group[0], time.perf_counter()
    observer.began(first)
    observer.stage(f"Compiling for {devices()[0].device_kind}")
    group, trainer = _fitting(group, observer)
    first, compiled = group[0], time.perf_counter()
    if len(devices()) > 1:
        observer.stage(_describe_layout(trainer))
    if observer.is_large:
        size = f", in {trainer.peak_bytes / 2**30:,.1f} GiB" if trainer.peak_bytes else ""
        steps = len(first.seeds) * trainer.budget.steps_per_update
        observer.stage(f"Starting {len(first.seeds):,} seeds{size}. An update is {steps:,} steps")
    if saved := first.steps_saved:
        observer.stage(f"Resuming from {saved:,} steps")
        parts, seconds = zip(*(_restore(plan, saved, trainer) for plan in group), strict=True)
        progress = trainer.placed(jax.tree.map(lambda *each: np.concatenate(each), *parts))
    else:
        for plan in group:
            platforms.by_leader(write_plan, plan)
        platforms.check_same(
            (first.path / folders.MANIFEST).exists(),
            f"Every process must see {first.path}. Choose a folder on a shared file system.",
        )
        progress, seconds = _start(group, trainer), ({"compile": 0.0, "train": 0.0},)
    seconds[0]["compile"] += compiled - start
    seconds[0]["train"] += time.perf_counter() - compiled  # with any search for guidance

    saver = _Saver(group, recording, saved, seconds[0])
    summed_since = saver.folders[0].curves.last_steps if first.earlier_steps else None
    chunks = trainer.run(progress, recording.checkpoint_steps, summed_since)
    if recording.profile and platforms.is_leader():
        chunks = _with_first_traced(chunks, first, observer)
    with deferred_signals() as received, contextlib.closing(saver):
        try:
            for current, env_steps, point in chunks:
                if point:
                    saver.add(point)
                    observer.trained(point)
                stop, due = platforms.anywhere(bool(received), saver.is_due(env_steps))
                if stop or due:
                    saver.save(fetch(current), env_steps)
                if stop:
                    observer.stage(f"Stopped and saved at {env_steps:,} steps. Resume to go on.")
                    break
        except TrainingError as error:
            kept = f" The checkpoint at {saver.saved:,} steps is kept." if saver.saved else ""
            if not isinstance(error, Diverged):
                raise TrainingError(f"{error}{kept}") from error.__cause__
            named = RunDiverged(f"{error}{kept}")
            named.plan = group[error.member // len(first.seeds)]
            raise named from None
    if stop:
        raise KeyboardInterrupt  # another process got the signal
    return group


def _fitting(group: Sequence[RunPlan], observer: Observer) -> tuple[Sequence[RunPlan], Trainer]:
    """The compiled training. A batch that grew too large for the device is halved until it fits."""
    first = group[0]
    seeds = Seeds(first.learner, first.seeds, tuple(x.learner.settings for x in group))
    is_fixed = first.batch_growth == 1 or first.steps_saved
    try:
        trainer = Trainer(seeds)
        _prepare_the_rest(first, trainer)
        if is_fixed or memory.fits(trainer.peak_bytes):
            memory.check_fits(trainer.peak_bytes)
            return group, trainer
    except jax.errors.JaxRuntimeError as error:
        if is_fixed or not memory.is_exhaustion(error):
            raise
    observer.stage("That batch does not fit. Compiling for half of it")
    return _fitting([x.with_growth(x.batch_growth // 2) for x in group], observer)


def _prepare_the_rest(plan: RunPlan, trainer: Trainer) -> None:
    """Trace the first states and the evaluation while the training compiles, and queue them."""
    starter = None if plan.steps_saved else trainer.starter
    blank = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), trainer.shapes.state.params)
    policies = (plan.learner.policy(blank, agent) for agent in range(plan.game.num_agents))
    prepare_seeds(plan.game, [dataclasses.replace(own, game=plan.game) for own in policies])
    _ = starter and starter.compiled  # so that this wait is not counted as training


def _describe_layout(trainer: Trainer) -> str:
    seeds, envs = (trainer.mesh.shape[axis] if trainer.mesh else 1 for axis in (SEEDS, ENVS))
    return (
        f"Using {seeds * envs} of {len(devices())} devices: seeds in {seeds} equal parts, and "
        f"environments in {envs}"
    )


def _with_first_traced(chunks: Iterator[Any], plan: RunPlan, observer: Observer) -> Iterator[Any]:
    """The first chunk is one update. A whole training would fill gigabytes with its like."""
    folder = plan.path / folders.TRACE
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        first = next(chunks)
    observer.stage(f"A trace of one update is in {folder}")
    yield first
    yield from chunks


def _start(group: Sequence[RunPlan], trainer: Trainer) -> Progress:
    """Runs that share a program also share any run that they start from."""
    progress = trainer.start()
    if (warm_start := group[0].warm_start) is None:
        return progress
    states = warm_start(fetch(progress.state), group[0].seeds * len(group))
    return trainer.placed(Progress(jax.device_get(states), fetch(progress.sums)))


def _restore(plan: RunPlan, env_steps: int, trainer: Trainer) -> tuple[Progress, dict[str, float]]:
    def own(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(plan.seeds), *x.shape[1:]), x.dtype)

    try:
        return plan.checkpoints.restore(env_steps, jax.tree.map(own, trainer.shapes))
    except OtherProgram:
        raise
    except UserError as error:
        earlier = plan.checkpoints.steps()[-2:-1]
        fallback = f"resume from {earlier[0]:,} steps" if earlier else "start again"
        raise UserError(f"{error} Nothing was changed. To {fallback}, move it away.") from None


class _Folder:
    """One run's files, and which places on the seed axis are its own."""

    def __init__(self, plan: RunPlan, number: int, recording: Recording, saved: int) -> None:
        self.plan, self.keep = plan, recording.keep
        self.own = slice(number * len(plan.seeds), (number + 1) * len(plan.seeds))
        self.curves = CurveFile(
            plan.path / folders.CURVES, plan.seeds, plan.game.agents, up_to=saved
        )
        self.violations = [0] * len(plan.seeds) * bool(plan.game.safety)  # none if they are unknown
        if saved:
            self.violations = list(Run(plan).training_violations(saved).values())
        self.board = None
        if recording.tensorboard and platforms.is_leader():
            self.board = TensorBoard(plan.path / "tensorboard", self.curves)

    def add(self, point: CurvePoint) -> None:
        self.curves.add(own := point.part(self.own))
        self.violations = [
            count + int(own.values["violations"][i, 0]) for i, count in enumerate(self.violations)
        ]
        if self.board:
            self.board.add(own)
        if (callback := self.plan.task.parts.callback) and platforms.is_leader():
            callback({"env_steps": own.env_steps, "run": self.plan.path, **own.values})

    def save(self, progress: Progress, env_steps: int, seconds: dict[str, float]) -> None:
        """The checkpoint follows the files that go with it, since it marks them as complete."""
        plan = self.plan
        try:
            self.curves.write()
            storage.write_json(plan.path / folders.TIMINGS, seconds)
            own = jax.tree.map(lambda x: x[self.own], progress)
            plan.checkpoints.save(env_steps, own, seconds, self.violations)
        except UserError:
            raise
        except (OSError, ValueError) as error:  # Orbax reports a failed write as the latter
            storage.check_held(plan.checkpoints.folder)
            cause = getattr(error, "strerror", None) or str(error).splitlines()[0][:100]
            hint = " Is the disk full?" * (getattr(error, "errno", None) in _NO_ROOM)
            raise TrainingError(
                f"Cannot save {plan.path} at {env_steps:,} steps ({cause}).{hint}"
            ) from error
        plan.checkpoints.keep_newest(self.keep, plan.earlier_steps)


class _Saver:
    def __init__(
        self, group: Sequence[RunPlan], recording: Recording, saved: int, seconds: dict[str, float]
    ) -> None:
        self.recording, self.saved, self.seconds = recording, saved, seconds
        self.budget = group[0].env_steps
        self.folders = [_Folder(plan, i, recording, saved) for i, plan in enumerate(group)]
        self.since = time.perf_counter()

    def add(self, point: CurvePoint) -> None:
        for folder in self.folders:
            folder.add(point)

    def is_due(self, env_steps: int) -> bool:
        every = self.recording.checkpoint_steps or self.budget
        waited = time.perf_counter() - self.since >= self.recording.checkpoint_seconds
        return waited or env_steps == self.budget or env_steps // every > self.saved // every

    def save(self, progress: Progress, env_steps: int) -> None:
        self.seconds["train"] += time.perf_counter() - self.since
        for folder in self.folders:
            platforms.by_leader(folder.save, progress, env_steps, self.seconds)
        self.saved, self.since = env_steps, time.perf_counter()

    def close(self) -> None:
        for folder in self.folders:
            if folder.board:
                folder.board.close()


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note a signal to stop, and let it take its course afterwards. A second acts at once."""
    received: list[int] = []
    in_charge = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in signal.Signals if in_charge and _would_stop(n)}

    def reinstate() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        reinstate()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        reinstate()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the program's own handler returned, but the run is unfinished


def _would_stop(number: signal.Signals) -> bool:
    if number.name in ("SIGINT", "SIGTERM"):
        return signal.getsignal(number) not in (None, signal.SIG_IGN)
    # Schedulers warn with these. A program that handles one has its own use for it.
    warns = number.name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
    return warns and signal.getsignal(number) == signal.SIG_DFL
