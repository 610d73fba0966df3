"""Batches that suit the device: the tasks' own are for a CPU, and an accelerator's are larger."""

import dataclasses
from typing import Any

from jaxmarl_ltl import _devices
from jaxmarl_ltl.experiments.task import Task
from jaxmarl_ltl.games import Game
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.algorithms import ALGORITHMS

_ACCELERATOR_ENVS = 2048
_LEAST_UPDATES = 1000  # that growth must leave of a budget which the user has set
_GROWING = ("num_envs", "batch_windows", "replay_steps", "learning_starts")


def growth_for_device(task: Task, algorithm: str, game: Game, seeds: int) -> int:
    """A power of two. It is 1 on a CPU, under a preset, and if the user has chosen the batch."""
    if not _devices.on_accelerator() or task.preset or task.chosen & set(_GROWING):
        return 1
    learner = task.make_learner(algorithm, game)
    most = _ACCELERATOR_ENVS // learner.budget.num_envs
    if "steps" in task.chosen:
        most = min(most, learner.budget.updates // _LEAST_UPDATES)
    most = min(most, memory.room_for(learner, seeds) or most)
    return 2 ** (max(most, 1).bit_length() - 1)


def grown(task: Task, algorithm: str, growth: int) -> Task:
    """The budget grows too, so that there are as many updates, unless the user has set it."""
    section = ALGORITHMS[algorithm].sections[0]
    settings = getattr(task, section)
    sizes = {name: growth * getattr(settings, name) for name in _GROWING if hasattr(settings, name)}
    changes: dict[str, Any] = {section: dataclasses.replace(settings, **sizes)}
    if "steps" not in task.chosen:
        changes["training"] = dataclasses.replace(task.training, steps=growth * task.training.steps)
    return dataclasses.replace(task, **changes)
