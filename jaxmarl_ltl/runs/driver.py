"""Planning a run, and taking it from its plan to its report.

Planning has two steps. A draft finds every mistake, and compiles no game and no learner. Only then
is it settled whether the run needs guidance, which takes some episodes of random play.
"""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from jaxmarl_ltl._core import platforms, storage
from jaxmarl_ltl._core.settings import Between, Seed, convert
from jaxmarl_ltl.envs.fingerprints import (
    EXPLORING_RESET,
    LOOP_BOUND,
    PLACES,
    Fingerprint,
    reward_hook,
)
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.evaluation.play import check_playable
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.runs import folders
from jaxmarl_ltl.runs.advice import advice
from jaxmarl_ltl.runs.batches import fitted_to_device
from jaxmarl_ltl.runs.folders import RunPlan, read_plan
from jaxmarl_ltl.runs.more_steps import extended, record_extension
from jaxmarl_ltl.runs.run import Run, write_evaluation
from jaxmarl_ltl.runs.saving import Observer, Recording, train_runs
from jaxmarl_ltl.runs.sources import opened
from jaxmarl_ltl.runs.warm_start import WarmStart, settled_for_source
from jaxmarl_ltl.shields import Shield
from jaxmarl_ltl.shields.backup.shield import BackupShield
from jaxmarl_ltl.shields.synthesis import warn_of_lost_objectives
from jaxmarl_ltl.tasks.task import Task
from jaxmarl_ltl.training import memory

_STEPS = "training.steps"
_log = logging.getLogger(__name__)


def draft_run(
    task: Task,
    algorithm: str,
    seeds: Sequence[int],
    out: str | os.PathLike[str] | None,
    recording: Recording,
) -> RunPlan:
    """Check everything that can be checked without compiling a learner or writing."""
    rules = Fingerprint.of(task.parameters)
    folder, begun = find_folder(task := with_sources(task, algorithm, out), algorithm, seeds, out)
    task, wanted = continuing(task, algorithm, begun), task.training.steps
    extends = begun and recording.resume and _STEPS in task.chosen and wanted > begun.env_steps
    if begun and extends:  # it must be the same run in everything else
        task = task.with_settings("training", steps=begun.task.training.steps)
    game = playable_game(task)
    learner, rules = task.draft_learner(algorithm, game), rules.using(_hooks_used(task, game))
    steps, growth = (begun.env_steps, begun.batch_growth) if begun else (learner.budget.steps, 1)
    plan = RunPlan(folder, task, algorithm, (*seeds,), game, game.env.version, steps, growth, rules)
    if begun:
        history = {name: getattr(begun, name) for name in ("earlier_steps", "not_carried_over")}
        plan = dataclasses.replace(plan, **history)
    check_folder(plan, recording)
    if not plan.is_trained:
        memory.check_fits(memory.least_bytes(learner, len(seeds)))
    if begun:
        check_folder(plan := _with_parts(plan), recording)
    if begun and plan.shield and plan.checkpoints.steps():
        # A run keeps the shield that it began with, even if a later release would find another.
        Run(begun).check_rules()
        plan = dataclasses.replace(plan, game=begun.game)
    return _with_parts(extended(plan, wanted)) if extends else plan


def with_sources(task: Task, algorithm: str, out: str | os.PathLike[str] | None = None) -> Task:
    """The task with any frozen policies, and any run that it starts from, opened."""
    return opened(task, algorithm, out) if task.seats or task.training.init_from else task


def settled_task(task: Task, algorithm: str, game: Game) -> Task:
    settled = task.settled(algorithm, game)
    return (
        settled_for_source(task, settled, algorithm, game) if task.training.init_from else settled
    )


def settle(plan: RunPlan, *, fit_device: bool = True) -> RunPlan:
    """The plan of a draft. A run that has begun has settled everything already.

    With `fit_device`, a new run's batch grows to suit an accelerator. The default folder does
    not depend on that, so the same command resumes the run on any device.
    """
    if not (plan.path / folders.MANIFEST).exists():
        task = settled_task(plan.task, plan.algorithm, plan.game)
        plan = _with_parts(dataclasses.replace(plan, task=task))
        if fit_device:
            task, growth, steps = fitted_to_device(task, plan.algorithm, plan.game, len(plan.seeds))
        else:
            growth, steps = 1, task.make_learner(plan.algorithm, plan.game).budget.steps
        plan = dataclasses.replace(plan, task=task, env_steps=steps, batch_growth=growth)
    if plan.task.training.init_from and not (plan.steps_saved or plan.is_finished):
        start = WarmStart.of(plan.task, plan.learner).announced()
        notes = tuple(start.transfer.notes)
        plan = dataclasses.replace(plan, warm_start=start.of_seeds, not_carried_over=notes)
    platforms.check_same(
        [plan.identity, plan.steps_saved],
        "The processes differ in their settings or in the checkpoints that they see. Give each "
        "the same command, and a folder on a shared file system.",
    )
    plan.task.warn_if_ignored_by(plan.algorithm)
    if plan.game.shield and not plan.is_trained:
        warn_of_lost_objectives(plan.game)
    return plan


def complete_runs(group: Sequence[RunPlan], recording: Recording, observer: Observer) -> list[Run]:
    """Do whichever of training and evaluation the folders still lack.

    The runs must differ in traced numbers alone. Those that have come equally far train together.
    """
    with contextlib.ExitStack() as held:
        for plan in group:
            held.enter_context(platforms.held_by_leader(storage.sole_writer(plan.path)))
            check_folder(plan, recording)  # another process may have claimed it since the plan
            platforms.by_leader(_store_raised_bound, plan)
            if plan.earlier_steps:
                platforms.by_leader(record_extension, plan)
        runs = {plan.path: Run(plan) for plan in group}
        untrained = [plan for plan in group if not (plan.is_finished or plan.is_trained)]
        reached = [plan.steps_saved for plan in untrained]
        for steps in sorted(set(reached)):
            alike = [plan for plan, own in zip(untrained, reached, strict=True) if own == steps]
            runs |= {plan.path: Run(plan) for plan in train_runs(alike, recording, observer)}

        for run in [run for run in runs.values() if not run.plan.is_finished]:
            observer.stage("Evaluating")
            start = time.perf_counter()
            evaluation = run.measure(run.task.evaluation)  # as saved, not as in memory
            evaluation = dataclasses.replace(evaluation, advice=advice(run, evaluation))
            platforms.by_leader(write_evaluation, run, evaluation, time.perf_counter() - start)
    return list(runs.values())


def find_folder(
    task: Task, algorithm: str, seeds: Sequence[int], out: str | os.PathLike[str] | None
) -> tuple[Path, RunPlan | None]:
    """Where a run goes, and the plan of the run that is there already, if one is."""
    path = folders.default_folder(task, algorithm, seeds) if out is None else Path(out).expanduser()
    return path, read_plan(path) if (path / folders.MANIFEST).exists() else None


def continuing(task: Task, algorithm: str, begun: RunPlan | None) -> Task:
    """The task with the settings that a stored run keeps. Earlier formats do not record which
    settings the user chose, so the user is told which ones stay."""
    if begun is None or begun.algorithm != algorithm:
        return task
    kept = begun.continued_by(task)
    if 0 < _loop_bound(task) < _loop_bound(begun.task):
        kept = kept.with_settings("parameters", **{LOOP_BOUND: _loop_bound(begun.task)})
    asked, found = (folders.identity(x, algorithm, (), 0) for x in (task, kept))
    if begun.format < folders.FORMAT and (changes := _differences(found, asked)):
        _log.warning("The run in %s keeps its own settings: %s.", begun.path, "; ".join(changes))
    return kept


def _loop_bound(task: Task) -> int:
    return getattr(task.parameters, LOOP_BOUND, None) or 0


def _store_raised_bound(plan: RunPlan) -> None:
    """Whatever resumes or evaluates the run later needs the bound that it has needed now."""
    if (bound := _loop_bound(plan.task)) and (path := plan.path / folders.MANIFEST).exists():
        manifest = storage.read_json(path)
        if bound > _loop_bound(read_plan(plan.path).task):
            manifest["task"]["parameters"][LOOP_BOUND] = bound
            storage.write_json(path, manifest)


def playable_game(task: Task) -> Game:
    """The task's game, if a run can store and evaluate it."""
    game = task.make_game()
    shield = game.shield
    if shield and not (
        isinstance(shield, Shield | BackupShield) and {*shield.safety} == {*game.safety}
    ):
        raise UserError(
            "A run keeps a shield that was solved for its own safety formula. Make the game with "
            "jl.make(..., shield=KIND), or train this one with jl.make_learner and a loop of your "
            "own."
        )
    check_playable(game)
    return game


def _with_parts(plan: RunPlan) -> RunPlan:
    parts = folders.parts_fingerprint(plan.task, plan.algorithm, plan.game)
    return dataclasses.replace(plan, parts=parts)


def _hooks_used(task: Task, game: Game) -> list[str]:
    options = game.options
    used = {
        reward_hook(options.handcrafted): options.reward_mode == "handcrafted",
        PLACES: options.vocabulary and options.locate_atoms,
        EXPLORING_RESET: task.training.exploring_starts,
    }
    return [name for name, is_used in used.items() if is_used]


def chosen_seeds(seeds: int | Sequence[int], first: int) -> tuple[int, ...]:
    if isinstance(seeds, str) or not isinstance(seeds, Sequence):
        count = convert("seeds", seeds, Annotated[int, Between(1, 10_000)])
        first = convert("seed", first, Seed)
        seeds = range(first, first + count)
    chosen = convert("seeds", list(seeds), tuple[Seed, ...])
    if not chosen or len(set(chosen)) < len(chosen):
        raise UserError(f"'seeds' must be a count or a list of distinct seeds, not {seeds}.")
    return chosen


def check_folder(plan: RunPlan, recording: Recording) -> None:
    """Refuse a folder that holds anything but this very run."""
    if (plan.path / folders.MANIFEST).exists():
        there = read_plan(plan.path)
        if plan.earlier_steps[-1:] == (there.env_steps,):  # it is about to get more steps
            there = dataclasses.replace(extended(there, plan.task.training.steps), parts=None)
        changed = _differences(there.identity, plan.identity)
        if there.identity | {_STEPS: 0} == plan.identity | {_STEPS: 0} and (
            plan.identity.get(_STEPS, 0) > max(there.env_steps, there.task.training.steps)
        ):
            raise UserError(
                f"{plan.path} holds this run with {there.env_steps:,} steps. To give it more, set "
                "'steps' and pass --resume, or in Python resume=True."
            )
        if not changed and plan.rules and not plan.rules.matches(there.rules):
            changed = [f"the rules of {plan.task.env_name} have changed since"]
        if not changed and plan.parts and not plan.parts.matches(there.parts):
            changed = ["the code of its network, learner, optimizer or shaping has changed since"]
        if changed:
            raise UserError(
                f"{plan.path} holds another run ({'; '.join(changed[:3])}), and runs are never "
                "overwritten. Choose another folder."
            )
        if (saved := plan.checkpoints.steps()) and not plan.is_trained:
            plan.checkpoints.check_format(saved[-1])
            if not recording.resume:
                raise UserError(
                    f"{plan.path} holds this run, trained for {saved[-1]:,} of {plan.env_steps:,} "
                    "steps. To go on with it, pass --resume, or in Python resume=True."
                )
    elif plan.path.is_dir():
        names, first_files = set(os.listdir(plan.path)), {folders.MODEL, folders.SHIELD}  # noqa: PTH208
        first_files |= {folders.FROZEN}
        ours = {name for name in names if name.startswith(storage.LOCK)}
        ours |= first_files if ours else set()  # of a start that was cut short
        if names - ours - {name + storage.PARTIAL for name in (folders.MANIFEST, *first_files)}:
            raise UserError(f"{plan.path} is not empty and holds no run. Choose another folder.")


def _differences(stored: Mapping[str, object], wanted: Mapping[str, object]) -> list[str]:
    there, here = ({**folders.ADDED_SETTINGS, **own} for own in (stored, wanted))
    return [
        f"{key} is {there.get(key)} there and {here.get(key)} here"
        for key in {**stored, **wanted}
        if there.get(key) != here.get(key)
    ]
