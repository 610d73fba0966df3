"""The Coins suite under its published names."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmarl_ltl.studies.runner import StudyResult, run_study


@dataclass(frozen=True, kw_only=True)
class CoinsExperimentSpec:
    """Changes to the shipped study `coins`, which has all 15 algorithms on five seeds.

    What is None stays as it is there. `settings` override the task's, as for `train`.
    """

    algorithms: Sequence[str] | None = None
    seeds: int | Sequence[int] | None = None
    steps: int | None = None
    episodes: int | None = None
    preset: str | None = None
    analyses: Sequence[str] | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def run_coins_experiments(
    spec: CoinsExperimentSpec | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    shard: str | None = None,
    dry_run: bool = False,
) -> StudyResult:
    """As `run_study`."""
    fields = vars(spec or CoinsExperimentSpec())
    changes = {name: value for name, value in fields.items() if value is not None}
    settings = changes.pop("settings")
    return run_study("coins", out=out, shard=shard, dry_run=dry_run, **(changes | dict(settings)))
