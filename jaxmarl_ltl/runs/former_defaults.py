"""A run of format 1 goes on with the defaults that it began with, though they have changed."""

from jaxmarl_ltl.tasks.task import Task

_FORMER = {
    "ppo": {
        "epochs": 2,
        "minibatches": 4,
        "learning_rate": 2e-3,
        "share_torso": False,
        "value_weight": 0.5,
    },
    "q": {"gradient_steps": 4, "batch_windows": 64},
}


def with_former_defaults(task: Task, begun: Task) -> Task:
    """With those that `begun` has, unless the user now asks for something else."""
    for section, former in _FORMER.items():
        then = vars(begun.learning[section])
        kept = {k: x for k, x in former.items() if k not in task.chosen and then[k] == x}
        task = task.with_settings(section, **kept)
    return task
