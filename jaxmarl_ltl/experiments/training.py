"""Training into a run folder: checkpoints, curves, and stopping and resuming."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from jaxmarl_ltl._settings import Between, Count, NonNegative, Settings
from jaxmarl_ltl.errors import TrainingError, UserError
from jaxmarl_ltl.experiments import runs, storage
from jaxmarl_ltl.experiments.curves import CurveFile, TensorBoard, import_tensorboard
from jaxmarl_ltl.experiments.runs import Run
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.loop import CurvePoint, Progress, Trainer


@dataclass(frozen=True)
class Recording(Settings):
    """How a run is saved. None of it changes a result, so it may differ when resuming."""

    resume: bool = False
    keep: Count = 2
    checkpoint_seconds: NonNegative = 300
    checkpoint_steps: Annotated[int, Between(1)] | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensorboard:
            import_tensorboard()


class Observer:
    """Hears how a run is going. This one stays silent."""

    def stage(self, name: str) -> None:
        """Compiling, resuming or evaluating has begun, or training has been stopped."""

    def trained(self, point: CurvePoint) -> None:
        """The learning curve has a new point."""

    def searched(self, steps: int, budget: int) -> None:
        """Each deviation has trained for this many steps."""


def train_run(run: Run, recording: Recording, observer: Observer) -> None:
    """Train from the newest checkpoint, if there is one, to the last. The caller holds the lock."""
    observer.stage("Compiling")
    start = time.perf_counter()
    trainer = Trainer(run.learner, run.seeds)
    memory.check_fits(trainer.peak_bytes)
    if saved := max(run.checkpoints.steps(), default=0):
        observer.stage(f"Resuming from {saved:,} steps")
        progress, seconds = _restore(run, saved, trainer)
    else:
        runs.write_manifest(run)
        progress, seconds = trainer.start(), {"compile": 0.0, "train": 0.0}
    seconds["compile"] += time.perf_counter() - start

    saver = _Saver(run, recording, saved, seconds)
    with _deferred_signals() as received, contextlib.closing(saver):
        try:
            for current, env_steps, point in trainer.run(progress, recording.checkpoint_steps):
                if point:
                    saver.add(point)
                    observer.trained(point)
                if received or saver.is_due(env_steps):
                    saver.save(current, env_steps)
                if received:
                    observer.stage(f"Stopped and saved at {env_steps:,} steps. Resume to go on.")
                    return
        except TrainingError as error:
            kept = f" The checkpoint at {saver.saved:,} steps is kept." if saver.saved else ""
            raise TrainingError(f"{error}{kept}") from error.__cause__


def _restore(run: Run, env_steps: int, trainer: Trainer) -> tuple[Progress, dict[str, float]]:
    try:
        return run.checkpoints.restore(env_steps, trainer.shapes)
    except UserError as error:
        earlier = run.checkpoints.steps()[-2:-1]
        fallback = f"resume from {earlier[0]:,} steps" if earlier else "start again"
        raise UserError(f"{error} Nothing was changed. To {fallback}, move it away.") from None


class _Saver:
    def __init__(
        self, run: Run, recording: Recording, saved: int, seconds: dict[str, float]
    ) -> None:
        self.run, self.recording, self.saved, self.seconds = run, recording, saved, seconds
        members = run.seeds, run.game.agents
        self.curves = CurveFile(run.path / runs.CURVES, *members, up_to=saved)
        self.board = None
        if recording.tensorboard:
            self.board = TensorBoard(run.path / "tensorboard", *members)
        self.since = time.perf_counter()

    def add(self, point: CurvePoint) -> None:
        self.curves.add(point)
        if self.board:
            self.board.add(point)

    def is_due(self, env_steps: int) -> bool:
        every = self.recording.checkpoint_steps or self.run.env_steps
        waited = time.perf_counter() - self.since >= self.recording.checkpoint_seconds
        return waited or env_steps == self.run.env_steps or env_steps // every > self.saved // every

    def save(self, progress: Progress, env_steps: int) -> None:
        """The checkpoint follows the files that go with it, since it marks them as complete."""
        self.seconds["train"] += time.perf_counter() - self.since
        try:
            self.curves.write()
            storage.write_json(self.run.path / runs.TIMINGS, self.seconds)
            self.run.checkpoints.save(env_steps, progress, self.seconds)
        except (OSError, ValueError) as error:  # Orbax reports a failed write as the latter
            cause = getattr(error, "strerror", None) or str(error).splitlines()[0][:200]
            raise TrainingError(
                f"Cannot save {self.run.path} at {env_steps:,} steps ({cause}). Is the disk full?"
            ) from error
        self.run.checkpoints.keep_newest(self.recording.keep)
        self.saved, self.since = env_steps, time.perf_counter()

    def close(self) -> None:
        if self.board:
            self.board.close()


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note a Ctrl-C or SIGTERM, and let it take its course afterwards. A second acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    in_charge = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in numbers if in_charge}
    usual = {n: handler for n, handler in usual.items() if handler not in (None, signal.SIG_IGN)}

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
