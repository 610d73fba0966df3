"""Choosing a batch for an accelerator, which a task's own batch would leave idle.

The budget stays the task's, so that results compare across devices.
"""

from typing import NamedTuple

from jaxmarl_ltl._core import platforms
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.tasks.task import BATCH_SIZES, Task
from jaxmarl_ltl.training import memory

_ACCELERATOR_ENVS = 2048
_LEAST_UPDATES = 1000  # that a batch which grows must leave


class Fitted(NamedTuple):
    task: Task
    growth: int  # the factor by which its batch is the larger
    steps: int  # its budget, in whole updates


def fitted_to_device(task: Task, algorithm: str, game: Game, seeds: int) -> Fitted:
    """On an accelerator a task takes any large batch that is known to suit it, and a long run's
    batch grows further."""
    if platforms.on_accelerator():
        task = task.with_values(task.large_batch)
    growth, steps = growth_for_device(task, task.make_learner(algorithm, game), seeds)
    return Fitted(task.with_batch_times(growth, algorithm), growth, steps)


def growth_for_device(task: Task, learner: Learner, seeds: int) -> tuple[int, int]:
    """The factor by which the batch grows, a power of two, and the budget in whole updates.

    The factor is 1 on a CPU, under a preset, and if the user has chosen the batch.
    """
    budget, chosen = learner.budget, {key.partition(".")[2] for key in task.chosen}
    if not platforms.on_accelerator() or task.preset or chosen & {*BATCH_SIZES}:
        return 1, budget.steps
    most = min(_ACCELERATOR_ENVS // budget.num_envs, budget.updates // _LEAST_UPDATES)
    most = _power_of_two(most)
    # Whole updates of the largest batch are whole updates of any that memory may force.
    largest = most * budget.steps_per_update
    steps = -(-budget.steps // largest) * largest
    return _power_of_two(min(most, memory.room_for(learner, seeds) or most)), steps


def _power_of_two(most: int) -> int:
    return 2 ** (max(most, 1).bit_length() - 1)
