"""Solving a task into a run folder."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxmarl_ltl._core import storage
from jaxmarl_ltl.envs.fingerprints import Fingerprint
from jaxmarl_ltl.equilibria.induction import (
    SOLVERS,
    Equilibrium,
    Situations,
    Solver,
    best_team,
    subgame_perfect,
)
from jaxmarl_ltl.errors import ConformanceError, UserError
from jaxmarl_ltl.games import Game, SpecPair
from jaxmarl_ltl.runs import folders, nashconv
from jaxmarl_ltl.runs.driver import (
    check_folder,
    complete_runs,
    continuing,
    find_folder,
    playable_game,
)
from jaxmarl_ltl.runs.folders import RunPlan, write_plan
from jaxmarl_ltl.runs.run import Run
from jaxmarl_ltl.runs.saving import Observer, Recording
from jaxmarl_ltl.runs.strategy_files import write_strategy
from jaxmarl_ltl.tasks.defaults import in_section
from jaxmarl_ltl.tasks.files import TaskLike, load_task
from jaxmarl_ltl.tasks.layers import LABELLER, checked_overrides
from jaxmarl_ltl.tasks.parts import Parts
from jaxmarl_ltl.tasks.task import section_types

_SEEDS = (0,)


def plan_solving(
    source: TaskLike | Game,
    preset: str | None,
    specs: Sequence[SpecPair] | None,
    settings: Mapping[str, Any],
    solver: Solver,
    out: str | os.PathLike[str] | None,
) -> RunPlan:
    """Check everything that can be checked without enumerating or writing."""
    task = load_task(source, preset, settings, specs=specs)
    given = checked_overrides(settings, section_types(type(task.parameters), None), None)
    for section in ("parts", *folders.sections_of_training()):
        if idle := in_section(section, {k: x for k, x in given.items() if k != LABELLER}):
            raise UserError(f"'{min(idle)}' is a setting of training, and `solve` trains nothing.")
    task = task.with_settings("training", exploring_starts=0.0)
    task = task.with_settings("parts", **vars(Parts(labeller=task.parts.labeller)))

    rules = Fingerprint.of(task.parameters)
    folder, begun = find_folder(task, solver.name, _SEEDS, out)
    game = playable_game(task := continuing(task, solver.name, begun))
    game.objectives.require("An equilibrium")
    plan = RunPlan(folder, task, solver.name, _SEEDS, game, game.env.version, 0, 1, rules)
    check_folder(plan, Recording())
    task.warn_if_ignored_by(solver.name)
    return plan


def complete_solving(plan: RunPlan, observer: Observer) -> None:
    """Do whichever of solving and evaluation the folder still lacks."""
    if not plan.is_trained:
        _solve(plan, observer)
    if not plan.is_finished:
        complete_runs([plan], Recording(), observer)


def _solve(plan: RunPlan, observer: Observer) -> None:
    """Nothing is written until all is known, so a refusal leaves no folder."""
    game, solver, start = plan.game, SOLVERS[plan.algorithm], time.perf_counter()
    with _pointing_to_learning():
        observer.stage("Enumerating")
        situations = Situations(game)
        observer.stage("Solving")
        strategy, team = subgame_perfect(situations, solver).strategy, best_team(situations)
        solved = time.perf_counter()
        observer.stage("Finding best responses")
        profile = [strategy.policy(game, agent) for agent in range(game.num_agents)]
        report = nashconv.exact_report(
            game, {_SEEDS[0]: profile}, Observer(), model=situations.model
        )
    equilibrium = Equilibrium.of(solver, report.seeds[_SEEDS[0]], team)
    seconds = {"solve": solved - start, "check": time.perf_counter() - solved}

    with storage.sole_writer(plan.path):
        check_folder(plan, Recording())  # another process may have claimed it since the plan
        write_plan(plan)
        storage.write_json(plan.path / folders.TIMINGS, seconds)
        storage.write_json(plan.path / folders.EQUILIBRIUM, equilibrium.to_json())
        nashconv.save(Run(plan), report, nashconv.file_name(nashconv.SearchSettings(), {}))
        write_strategy(plan.path / folders.STRATEGY, strategy)  # last, as it marks the run solved


@contextlib.contextmanager
def _pointing_to_learning() -> Iterator[None]:
    try:
        yield
    except ConformanceError:
        raise
    except UserError as obstacle:
        raise UserError(
            f"This game cannot be solved. {nashconv.cause_of(obstacle)} Learn a profile instead "
            "with the command `run`, and measure it with `nashconv`. In a competitive game, use "
            "--algorithm ippo_reg."
        ) from None
