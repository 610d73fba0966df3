"""The short way from a task's name to games, learners and results."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.evaluation.bounds import Bound
from jaxmarl_ltl.experiments import runs
from jaxmarl_ltl.experiments.driver import complete_runs, plan_run
from jaxmarl_ltl.experiments.report import Evaluation
from jaxmarl_ltl.experiments.runs import Run, load_run
from jaxmarl_ltl.experiments.sweeps import Trial, run_sweep
from jaxmarl_ltl.experiments.task import PER_AGENT, Objectives, Task
from jaxmarl_ltl.experiments.task_files import TaskLike, load_task
from jaxmarl_ltl.experiments.training import Observer, Recording
from jaxmarl_ltl.games import Game, SpecPair
from jaxmarl_ltl.games.specs import one_per_agent
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.shields.objectives import warn_of_lost_objectives

PathLike = str | os.PathLike[str]


def make(
    task: TaskLike,
    *,
    preset: str | None = None,
    specs: Sequence[SpecPair] | None = None,
    **settings: Any,
) -> Game:
    """The game of a task id, an environment's default task or a TOML file. With a `formula` or
    `safety`, the task may also be an `Environment`, or its class as `module:Class`.

    `specs` replace the task's objectives. Other keywords override its settings, the
    environment's parameters among them. With `shield="factorised"`, "joint" or "contract", the
    game's masks keep its safety formula.
    """
    return _resolve(task, preset, specs, settings).make_game()


def make_learner(
    task: TaskLike,
    algorithm: str = "ippo",
    *,
    preset: str | None = None,
    specs: Sequence[SpecPair] | None = None,
    **settings: Any,
) -> Learner:
    """The learner that `train` would use on a CPU, for a training loop of your own."""
    resolved = _resolve(task, preset, specs, settings, algorithm)
    warn_of_lost_objectives(game := resolved.make_game())
    return resolved.make_learner(algorithm, game)


def train(
    task: TaskLike,
    algorithm: str = "ippo",
    *,
    seeds: int | Sequence[int] = 1,
    seed: int = 0,
    out: PathLike | None = None,
    resume: bool = False,
    keep: int = Recording.keep,
    checkpoint_seconds: float = Recording.checkpoint_seconds,
    checkpoint_steps: int | None = None,
    tensorboard: bool = False,
    profile: bool = False,
    preset: str | None = None,
    specs: Sequence[SpecPair] | None = None,
    **settings: Any,
) -> Run:
    """Train, evaluate and save a run. If the folder already holds this run, return that.

    `seeds` is a list, or a count that starts at `seed`; they train side by side. A checkpoint
    is written every `checkpoint_seconds`, every `checkpoint_steps` and on Ctrl-C or SIGTERM, and
    the newest `keep` stay. `resume` goes on from the newest. `profile` writes a trace of one
    update into the folder. The rest is as for `make`, so `steps=` sets the budget.
    """
    recording = Recording(resume, keep, checkpoint_seconds, checkpoint_steps, tensorboard, profile)
    resolved = _resolve(task, preset, specs, settings, algorithm)
    run = plan_run(resolved, algorithm, seeds, seed, out, recording)
    if runs.is_finished(run):
        logging.getLogger(__name__).warning("%s already holds this run; using it.", run.path)
    else:
        complete_runs([run], recording, Observer())
    return load_run(run.path)


def sweep(
    task: TaskLike,
    algorithm: str = "ippo",
    *,
    vary: Mapping[str, Sequence[Any]],
    seeds: int | Sequence[int] = 1,
    seed: int = 0,
    out: PathLike | None = None,
    preset: str | None = None,
    specs: Sequence[SpecPair] | None = None,
    **settings: Any,
) -> list[Trial]:
    """`train`, with its keywords, for each combination of the values in `vary`.

    Combinations that differ only in numbers, such as rates and weights, train side by side in one
    compiled program. Each is an ordinary run, in a folder of its own inside `out`.
    """
    recording = Recording(**{k: settings.pop(k) for k in Recording.names() if k in settings})
    if not vary:
        raise UserError("'vary' must name a setting, as in vary={'gamma': [0.9, 0.99]}.")
    if both := vary.keys() & settings.keys():
        raise UserError(f"'{min(both)}' is both set and varied.")

    def task_with(changes: dict[str, Any]) -> Task:
        return _resolve(task, preset, specs, settings | changes, algorithm)

    return run_sweep(task_with, algorithm, vary, seeds, seed, out, recording, Observer())


def evaluate(
    run: Run | PathLike,
    episodes: int | None = None,
    *,
    seed: int = 0,
    bound: Bound | None = None,
    error_level: float | None = None,
) -> Evaluation:
    """Measure every seed of a run, and random play. Defaults are the task's; nothing is written."""
    if not isinstance(run, Run):
        run = load_run(run)
    run.check_rules()
    given: dict[str, Any] = {"episodes": episodes, "bound": bound, "error_level": error_level}
    changes = {name: value for name, value in given.items() if value is not None}
    settings = dataclasses.replace(run.task.evaluation, **changes)
    return run.measure(settings, seed)


def _resolve(
    task: TaskLike,
    preset: str | None,
    specs: Sequence[SpecPair] | None,
    settings: dict[str, Any],
    algorithm: str | None = None,
) -> Task:
    if specs is None:
        return load_task(task, preset, settings, algorithm)
    if clash := sorted(settings.keys() & set(PER_AGENT)):
        raise UserError(f"Give either 'specs' or '{clash[0]}', not both.")
    # The specs replace this formula, so the task's file need not have one.
    resolved = load_task(task, preset, settings | {"formula": "true"}, algorithm)
    ordered = one_per_agent(specs, resolved.parameters.agents)
    objectives: dict[str, Any] = {name: [getattr(s, name) for s in ordered] for name in PER_AGENT}
    objectives["safety"] = list(resolved.objective.safety)
    return dataclasses.replace(resolved, objective=Objectives.from_mapping(objectives))
