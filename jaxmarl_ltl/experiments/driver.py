"""Taking runs from their plans to their reports."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from jaxmarl_ltl import _hosts
from jaxmarl_ltl._settings import Between, Seed, convert
from jaxmarl_ltl.envs.fingerprints import Fingerprint
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.evaluation.play import check_playable
from jaxmarl_ltl.experiments import batches, locks, runs, storage
from jaxmarl_ltl.experiments.runs import Run
from jaxmarl_ltl.experiments.task import Task
from jaxmarl_ltl.experiments.training import Observer, Recording, train_runs
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.shields.objectives import warn_of_lost_objectives


def plan_run(
    task: Task,
    algorithm: str,
    seeds: int | Sequence[int],
    first_seed: int,
    out: str | os.PathLike[str] | None,
    recording: Recording,
    *,
    fit_device: bool = True,
) -> Run:
    """Check everything that can be checked without compiling a learner or writing.

    With `fit_device`, a new run's batch grows to suit an accelerator. The default folder does
    not depend on that, so the same command resumes the run on any device.
    """
    algorithm = resolve_name("algorithm", algorithm, ALGORITHMS)
    chosen = chosen_seeds(seeds, first_seed)
    rules = Fingerprint.of(task.parameters)
    game = task.make_game()
    check_playable(game)
    task = task.settled(algorithm, game)
    folder = runs.default_folder(task, algorithm, chosen) if out is None else Path(out).expanduser()
    steps = task.make_learner(algorithm, game).budget.steps
    run = Run(folder, task, algorithm, chosen, game, game.env.version, steps, rules=rules)
    if (folder / runs.MANIFEST).exists():
        run = batches.as_begun(run, runs.read_manifest(folder))
    elif fit_device:
        run = batches.for_device(run)
    _hosts.check_same(
        [runs.identity(run.task, algorithm, chosen, run.env_version), runs.steps_saved(run)],
        "The processes differ in their settings or in the checkpoints that they see. Give each "
        "the same command, and a folder on a shared file system.",
    )
    _check_folder(run, recording)
    if run.shield and run.checkpoints.steps():
        run = _with_stored_shield(run)
    if not runs.is_trained(run):
        memory.check_fits(memory.least_bytes(run.learner, len(chosen)))
        warn_of_lost_objectives(run.game)
    return run


def complete_runs(group: Sequence[Run], recording: Recording, observer: Observer) -> None:
    """Do whichever of training and evaluation the folders still lack.

    The runs must differ in `NUMBERS` alone. Those that have come equally far train side by side.
    """
    with contextlib.ExitStack() as held:
        for run in group:
            held.enter_context(_hosts.held_by_leader(locks.sole_writer(run.path)))
            _check_folder(run, recording)  # another process may have claimed it since the plan
        untrained = [run for run in group if not (runs.is_finished(run) or runs.is_trained(run))]
        reached = [runs.steps_saved(run) for run in untrained]
        for steps in sorted(set(reached)):
            alike = [run for run, own in zip(untrained, reached, strict=True) if own == steps]
            train_runs(alike, recording, observer)

        for run in [run for run in group if not runs.is_finished(run)]:
            observer.stage("Evaluating")
            start = time.perf_counter()
            evaluation = run.measure(run.task.evaluation)  # as saved, not as in memory
            _hosts.by_leader(runs.write_evaluation, run, evaluation, time.perf_counter() - start)


def _with_stored_shield(run: Run) -> Run:
    """A run keeps the shield that it began with, even if a later release would find another."""
    stored = runs.read_manifest(run.path)
    stored.check_rules()
    return stored


def chosen_seeds(seeds: int | Sequence[int], first: int) -> tuple[int, ...]:
    if isinstance(seeds, str) or not isinstance(seeds, Sequence):
        count = convert("seeds", seeds, Annotated[int, Between(1, 10_000)])
        first = convert("seed", first, Seed)
        seeds = range(first, first + count)
    chosen = convert("seeds", list(seeds), tuple[Seed, ...])
    if not chosen or len(set(chosen)) < len(chosen):
        raise UserError(f"'seeds' must be a count or a list of distinct seeds, not {seeds}.")
    return chosen


def _check_folder(run: Run, recording: Recording) -> None:
    """Refuse a folder that holds anything but this very run."""
    if (run.path / runs.MANIFEST).exists():
        there = runs.read_manifest(run.path)
        stored, wanted = (
            runs.identity(r.task, r.algorithm, r.seeds, r.env_version) for r in (there, run)
        )
        changed = [
            f"{key} is {stored.get(key)} there and {value} here"
            for key, value in wanted.items()
            if stored.get(key) != value
        ]
        if not changed and run.rules and not run.rules.matches(there.rules):
            changed = [f"the rules of {run.task.env_name} have changed since"]
        if changed:
            raise UserError(
                f"{run.path} holds another run ({'; '.join(changed[:3])}), and runs are never "
                "overwritten. Choose another folder."
            )
        if (saved := run.checkpoints.steps()) and not runs.is_trained(run):
            run.checkpoints.check_format(saved[-1])
            if not recording.resume:
                raise UserError(
                    f"{run.path} holds this run, trained for {saved[-1]:,} of {run.env_steps:,} "
                    "steps. To go on with it, pass --resume, or in Python resume=True."
                )
    elif run.path.is_dir():
        names, first_files = set(os.listdir(run.path)), {runs.MODEL, runs.SHIELD}  # noqa: PTH208
        ours = {name for name in names if name.startswith(locks.LOCK)}
        ours |= first_files if ours else set()  # of a start that was cut short
        if names - ours - {name + storage.PARTIAL for name in (runs.MANIFEST, *first_files)}:
            raise UserError(f"{run.path} is not empty and holds no run. Choose another folder.")
