"""A run for each combination of some settings' values, compiled as few times as can be."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.experiments import runs
from jaxmarl_ltl.experiments.driver import complete_runs, plan_run
from jaxmarl_ltl.experiments.runs import Run
from jaxmarl_ltl.experiments.task import Task
from jaxmarl_ltl.experiments.training import Observer, Recording, RunDiverged
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.settings import NUMBERS

_MOST_COMBINATIONS = 1024


@dataclass(frozen=True)
class Trial:
    """One combination of a sweep. If its training diverged, it has an `error` and no `run`."""

    settings: Mapping[str, Any]
    run: Run | None
    error: str | None = None


def run_sweep(
    task_with: Callable[[dict[str, Any]], Task],
    algorithm: str,
    vary: Mapping[str, Any],
    seeds: int | Sequence[int],
    first_seed: int,
    out: str | os.PathLike[str] | None,
    recording: Recording,
    observer: Observer,
) -> list[Trial]:
    """Every combination is checked before any is trained. The last setting changes fastest."""
    grid = combinations(vary)
    planned = [
        plan_run(task_with(own), algorithm, seeds, first_seed, _folder(out, own), recording)
        for own in grid
    ]
    if len({run.task for run in planned}) < len(planned):
        raise UserError("Two combinations of the sweep are the same. Give each value once.")
    errors: dict[Run, str] = {}
    for group in _groups([run for run in planned if not runs.is_finished(run)]):
        errors |= _complete_the_stable(group, recording, observer)
    return [
        Trial(own, None, errors[run]) if run in errors else Trial(own, runs.load_run(run.path))
        for own, run in zip(grid, planned, strict=True)
    ]


def combinations(vary: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = {k: x.tolist() if hasattr(x, "tolist") else x for k, x in vary.items()}
    for name, values in lists.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise UserError(f"To vary '{name}', give a list of values, not {values!r}.")
    if (count := np.prod([float(len(x)) for x in lists.values()])) > _MOST_COMBINATIONS:
        raise UserError(
            f"The values make {count:,.0f} combinations, and the limit is {_MOST_COMBINATIONS:,}. "
            "Vary fewer settings at once."
        )
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _folder(out: str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> Path | None:
    name = ",".join(f"{key}={value}" for key, value in settings.items())
    return None if out is None else Path(out, re.sub(r"[^\w.,=+-]+", "_", name))


def _groups(planned: Sequence[Run]) -> Iterator[list[Run]]:
    """Runs that can share a program, as many as a device has room for."""
    numbers = {f"{section}.{name}" for section in ("ppo", "q") for name in NUMBERS}
    by_program: dict[str, list[Run]] = {}
    for run in planned:
        settings = runs.identity(run.task, run.algorithm, run.seeds, run.env_version)
        fixed = {k: v is None if k in numbers else v for k, v in settings.items()}
        by_program.setdefault(json.dumps(fixed), []).append(run)
    for alike in by_program.values():
        size = memory.room_for(alike[0].learner, len(alike[0].seeds)) or len(alike)
        yield from (alike[first : first + size] for first in range(0, len(alike), size))


def _complete_the_stable(
    group: Sequence[Run], recording: Recording, observer: Observer
) -> dict[Run, str]:
    """Returns the errors of those that diverge. The others go on from their last checkpoint."""
    errors: dict[Run, str] = {}
    while group:
        try:
            complete_runs(group, recording, observer)
            break
        except RunDiverged as error:
            errors[error.run] = str(error)
            group = [run for run in group if run not in errors]
            recording = dataclasses.replace(recording, resume=True)
    return errors
