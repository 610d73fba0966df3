"""Batches that suit the device: the tasks' own are for a CPU, and an accelerator's are larger.

The budget stays the task's, so that results compare across devices, algorithms and settings.
"""

import dataclasses
from typing import Any

from jaxmarl_ltl import _devices
from jaxmarl_ltl.experiments.runs import Run
from jaxmarl_ltl.experiments.task import Task
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.learner import Learner

_ACCELERATOR_ENVS = 2048
_LEAST_UPDATES = 1000  # that growth must leave
_GROWING = ("num_envs", "batch_windows", "replay_steps", "learning_starts")


def growth_for_device(task: Task, learner: Learner, seeds: int) -> tuple[int, int]:
    """The factor for the batch, a power of two, and the budget in whole updates.

    The factor is 1 on a CPU, under a preset, and if the user has chosen the batch.
    """
    budget = learner.budget
    if not _devices.on_accelerator() or task.preset or task.chosen & set(_GROWING):
        return 1, budget.steps
    most = min(_ACCELERATOR_ENVS // budget.num_envs, budget.updates // _LEAST_UPDATES)
    most = _power_of_two(most)
    # Whole updates of the largest batch are whole updates of any that memory may force.
    steps = -(-budget.updates // most) * most * budget.steps_per_update
    return _power_of_two(min(most, memory.room_for(learner, seeds) or most)), steps


def grown(task: Task, algorithm: str, factor: float) -> Task:
    section = ALGORITHMS[algorithm].sections[0]
    settings = getattr(task, section)
    sizes = {name: factor * getattr(settings, name) for name in _GROWING if hasattr(settings, name)}
    changes: dict[str, Any] = {section: dataclasses.replace(settings, **sizes)}
    return dataclasses.replace(task, **changes)


def for_device(run: Run) -> Run:
    growth, steps = growth_for_device(run.task, run.learner, len(run.seeds))
    return with_growth(dataclasses.replace(run, env_steps=steps), growth)


def with_growth(run: Run, growth: int) -> Run:
    task = grown(run.task, run.algorithm, growth / run.batch_growth)
    return dataclasses.replace(run, task=task, batch_growth=growth)


def as_begun(run: Run, begun: Run) -> Run:
    """With the batch and the rounding of the budget that its folder has."""
    run, asked = with_growth(run, begun.batch_growth), run.task.training
    # Format 1 grew a default budget too.
    if begun.rules is None and "steps" not in run.task.chosen:
        asked = dataclasses.replace(asked, steps=asked.steps * begun.batch_growth)
    task = dataclasses.replace(run.task, training=asked)
    return dataclasses.replace(run, task=task, env_steps=begun.env_steps)


def _power_of_two(most: int) -> int:
    return 2 ** (max(most, 1).bit_length() - 1)
