"""`jaxmarl-ltl run`."""

import sys
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import tyro

from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions
from jaxmarl_ltl.cli.placement import Placement
from jaxmarl_ltl.cli.progress import ProgressBar
from jaxmarl_ltl.runs.driver import complete_runs, plan_run
from jaxmarl_ltl.runs.run import Run
from jaxmarl_ltl.runs.saving import Recording
from jaxmarl_ltl.tasks.files import load_task
from jaxmarl_ltl.tasks.task import Task


@dataclass(frozen=True)
class Train(Placement, TaskOptions):
    """Train agents on a task, then measure their satisfaction, or return and violations."""

    task: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="TASK")]
    """A task id, an environment (for its default task), a TOML file or a model file. See `list`."""

    _: KW_ONLY

    algorithm: Annotated[str, tyro.conf.arg(metavar="NAME")] = "ippo"
    """The learner: see `list`, or give your own as module:Class."""

    seeds: Number = 1
    """How many seeds to train side by side."""

    seed: Number = 0
    """The first seed."""

    steps: Number = None
    """Joint environment steps per seed, in place of the task's budget."""

    episodes: Number = None
    """Evaluation episodes, in place of the task's."""

    out: Annotated[str | None, tyro.conf.arg(metavar="DIR")] = None
    """The run folder, in place of one under exports/ that is named after the settings."""

    resume: bool = False
    """Go on from the newest checkpoint. A missing run starts, and a finished one is shown."""

    keep: Number = Recording.keep
    """How many of the newest checkpoints stay."""

    checkpoint_seconds: Number = Recording.checkpoint_seconds
    """Save after this much training. Ctrl-C and SIGTERM save too."""

    checkpoint_steps: Number = None
    """Save every so many steps as well."""

    tensorboard: bool = False
    """Write the curves for TensorBoard too, into the run folder."""

    profile: bool = False
    """Write a trace of one update into the run folder, for Perfetto or XProf."""

    def resolved(self, changes: dict[str, Any]) -> Task:
        flags = {"steps": self.steps, "episodes": self.episodes} | changes
        return load_task(self.task, self.preset, self.overrides(**flags), self.algorithm)

    def recording(self) -> Recording:
        return Recording(**{name: getattr(self, name) for name in Recording.names()})

    def __call__(self) -> None:
        task, recording = self.resolved({}), self.recording()
        plan = plan_run(task, self.algorithm, self.seeds, self.seed, self.out, recording)
        run, stored = Run(plan), plan.is_finished
        if stored:
            print(f"{run.path} already holds this run; showing its stored result.", file=sys.stderr)
        else:
            bar = ProgressBar()
            with bar.progress:
                complete_runs([plan], recording, bar)

        evaluation, seconds = run.evaluation, run.seconds
        if self.json:
            result = run.facts() | evaluation.to_json()
            display.print_json(
                result | {"device": run.device, "seconds": seconds, "stored": stored}
            )
            return
        print(display.describe_run(run))
        display.print_evaluation(run, evaluation)
        print(
            "Seconds: " + ", ".join(f"{stage} {time:.1f}" for stage, time in seconds.items()) + "."
        )
        print(f"Device: {run.device}")
        print(f"Run folder: {run.path}")
