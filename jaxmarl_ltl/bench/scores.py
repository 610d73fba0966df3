"""The time to a score: how long training takes until its policies reach a score and keep it.

The score is that of frozen policies on fresh episodes of the game itself. A learning curve would
not do, since it includes exploration, shaping, and episodes that begin or end differently.
"""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxmarl_ltl._core.platforms import fetch
from jaxmarl_ltl.evaluation.play import check_playable, measure
from jaxmarl_ltl.evaluation.result import Result
from jaxmarl_ltl.games import Game
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.runs.batches import fitted_to_device
from jaxmarl_ltl.tasks.task import Task
from jaxmarl_ltl.training import memory
from jaxmarl_ltl.training.loop import Seeds, Trainer, point_steps

METRICS: Mapping[str, Callable[[Result], float]] = {
    "satisfaction": lambda result: statistics.fmean(result.satisfaction),
    "return": lambda result: statistics.fmean(result.returns or ()),
    "team_return": lambda result: sum(result.returns or ()),
}
"""What a score can be. The returns are of the environment's own reward."""

_SNAPSHOTS = 20  # at even spaces, so a time is known to a twentieth of the whole training


class Snapshot(NamedTuple):
    """The parameters at one point of training, and what training had spent by then."""

    params: PyTree
    env_steps: int
    cpu_seconds: float
    seconds: float


@dataclass(frozen=True)
class TimeToScore:
    """One seed's training. The first three figures are None if it did not keep the score."""

    cpu_seconds: float | None
    seconds: float | None
    env_steps: int | None
    final_score: float
    total_cpu_seconds: float
    compile_cpu_seconds: float  # tracing included. It is part of no other figure.


def time_to_score(task: Task, algorithm: str, metric: str, score: float, seed: int) -> TimeToScore:
    """Train one seed as `run` would, for the task's whole budget, but store nothing.

    The score is kept from the first snapshot after which none falls below it. Each snapshot is
    measured on the task's number of evaluation episodes, and that time is not counted.
    """
    check_playable(game := task.make_game())
    start = time.process_time()
    learner = learner_of_run(task, algorithm, game)
    snapshots = snapshots_of(Trainer(Seeds(learner, [seed])))
    total = snapshots[-1].cpu_seconds
    compiling = time.process_time() - start - total

    @functools.cache
    def score_of(number: int) -> float:
        policies = (learner.policy(snapshots[number].params, i) for i in range(game.num_agents))
        profile = [dataclasses.replace(policy, game=game) for policy in policies]
        return METRICS[metric](measure(game, profile, task.evaluation, seed))

    first = first_kept(len(snapshots), lambda number: score_of(number) >= score)
    ending = score_of(len(snapshots) - 1), total, compiling
    if first is None:
        return TimeToScore(None, None, None, *ending)
    kept = snapshots[first]
    return TimeToScore(kept.cpu_seconds, kept.seconds, kept.env_steps, *ending)


def first_kept(count: int, holds: Callable[[int], bool]) -> int | None:
    """The first of that many points from which on something always holds, if there is one."""
    kept = list(itertools.takewhile(holds, reversed(range(count))))
    return kept[-1] if kept else None


def learner_of_run(task: Task, algorithm: str, game: Game) -> Learner:
    """The learner with the guidance and the batch that a run of one seed would have."""
    task, _, steps = fitted_to_device(task.settled(algorithm, game), algorithm, game, seeds=1)
    return task.with_settings("training", steps=steps).make_learner(algorithm, game)


def snapshots_of(trainer: Trainer) -> list[Snapshot]:
    """Train to the end of the budget. The last snapshot is of the end."""
    memory.check_fits(trainer.peak_bytes)
    progress = trainer.start()
    cpu, wall = time.process_time(), time.perf_counter()
    if trainer.budget.search_steps:  # a search for guidance is training, and is now compiled
        progress = trainer.start()

    points = point_steps(trainer.budget)
    due = {points[math.ceil(len(points) * (i + 1) / _SNAPSHOTS) - 1] for i in range(_SNAPSHOTS)}
    snapshots = []
    for now, env_steps, _ in trainer.run(progress):
        if env_steps in due:
            params = jax.tree.map(lambda x: np.array(x[0]), fetch(now.state.params))
            spent = time.process_time() - cpu, time.perf_counter() - wall
            snapshots.append(Snapshot(params, env_steps, *spent))
    return snapshots
