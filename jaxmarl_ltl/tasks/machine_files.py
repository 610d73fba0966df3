"""Reward machines in files of their own."""

import os
from pathlib import Path
from typing import Any

from jaxmarl_ltl.errors import located
from jaxmarl_ltl.logic import RewardMachine
from jaxmarl_ltl.tasks.toml_files import read_toml


def load_reward_machine(path: str | os.PathLike[str]) -> RewardMachine:
    """Of a TOML file that has `edges`, and perhaps `start`."""
    with located(path):
        return RewardMachine.from_mapping(read_toml(Path(path).expanduser()))


def read_machines(given: Any, folder: Path) -> tuple[Any, ...]:
    """With its machine in place of each path."""
    return tuple(
        load_reward_machine(folder / Path(x).expanduser())
        if x and isinstance(x, str | os.PathLike)
        else x
        for x in given
    )
