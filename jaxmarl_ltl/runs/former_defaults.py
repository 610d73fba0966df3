"""A run of format 1 stays the same run, though settings were added and defaults changed since."""

import functools
from typing import Any

from jaxmarl_ltl._core.data import shipped_folder
from jaxmarl_ltl.games.options import MACHINE
from jaxmarl_ltl.shields import ShieldSettings
from jaxmarl_ltl.tasks.parts import algorithm_named
from jaxmarl_ltl.tasks.task import Task
from jaxmarl_ltl.tasks.toml_files import read_toml

_ADDED = {"share_torso": False, "purify": 0, "update_rule": "adam", "weight_decay": 0}
_ADDED |= {"team_share": 0, "novelty": 0, "novelty_share": 0.8}
_ADDED |= {"native_weight": 0, "restarts": 0, "pr2_advantage": "critic"}
_ADDED |= {"mark_zeros": False, "dynamic_filters": 0}
_UNUSED = {"game.vocabulary": (), "game.locate_atoms": True, "training.curriculum": 0}
_UNUSED |= {"shield.risk": 0, "shield.max_transitions": ShieldSettings.max_transitions}
_FORMER: dict[str, dict[str, Any]] = {
    "ppo": {
        "epochs": 2,
        "minibatches": 4,
        "learning_rate": 2e-3,
        "value_weight": 0.5,
        "share_torso": False,
    },
    "q": {"gradient_steps": 4, "batch_windows": 64},
}


def is_as_in_format_1(key: str, value: Any) -> bool:
    """Whether that setting is new and unused. Stored digests of settings are without those."""
    section, _, name = key.partition(".")
    if section in _FORMER:
        return name in _ADDED and value == _ADDED[name]
    if key in _UNUSED:
        return value == _UNUSED[key]
    return key == f"game.{MACHINE}" and not value


def with_former_defaults(task: Task, algorithm: str, begun: Task) -> Task:
    """With those that `begun` has, unless the user asks for something else."""
    own = algorithm_named(algorithm).defaults  # which a task may have overridden since
    general = {name: _FORMER.get(name, {}) | dict(own.get(name, {})) for name in {*_FORMER, *own}}
    layers = [general, {"ppo": _ADDED}, *_of_shipped_tasks().get(task.env_name, ())]
    for section, former in (pair for layer in layers for pair in layer.items()):
        then = begun.learning.get(section) or getattr(begun, section)
        kept = {k: x for k, x in former.items() if getattr(then, k) == then.check(k, x)}
        task = task.with_settings(section, **{k: kept[k] for k in kept.keys() - task.chosen})
    return task


@functools.cache
def _of_shipped_tasks() -> dict[str, list[dict[str, Any]]]:
    return read_toml(shipped_folder() / "former_defaults.toml")
