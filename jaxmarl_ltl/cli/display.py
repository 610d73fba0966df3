"""Results for people on standard output, and progress on standard error."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from jaxmarl_ltl.evaluation import Satisfaction
from jaxmarl_ltl.experiments import Evaluation, Run
from jaxmarl_ltl.experiments.training import Observer
from jaxmarl_ltl.learners.loop import CurvePoint

_BOUNDS = {"clopper_pearson": "Clopper-Pearson", "hoeffding": "Hoeffding"}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns that are never wrapped or cut, so that they survive a pipe or a log."""
    cells = [[str(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def run_json(run: Run, evaluation: Evaluation) -> dict[str, Any]:
    return {
        "task": run.task.name,
        "preset": run.task.preset,
        "observation": run.task.observation,
        "reward_mode": run.task.game.reward_mode,
        "algorithm": run.algorithm,
        "path": str(run.path),
        "env_steps": run.env_steps,
        **evaluation.to_json(),
    }


def describe_run(run: Run) -> str:
    task, options = run.task, run.task.game
    preset = f" ({task.preset} preset)" if task.preset else ""
    shaping = f" ({options.handcrafted})" if options.reward_mode == "handcrafted" else ""
    observation = f", {task.observation} observation" if task.observation else ""
    return (
        f"{task.name}{preset}: {run.algorithm}, {run.env_steps:,} steps per seed, "
        f"{options.reward_mode} reward{shaping}{observation}"
    )


def print_evaluation(evaluation: Evaluation) -> None:
    baseline, seeds = evaluation.random_play, evaluation.seeds
    print_objectives(baseline)
    print_table(
        ["seed", "agent", "satisfaction", "interval", "random play", "threshold", "certified"],
        [
            [seed, *row[:3], f"{random:.4f}", *row[3:]]
            for seed, result in seeds.items()
            for row, random in zip(agent_rows(result), baseline.satisfaction, strict=True)
        ],
    )
    summary = evaluation.summary()
    print(f"\nJointly certified: {summary['certified']} of {len(seeds)} seeds", end="")
    if len(seeds) > 1:
        print(f" ({summary['certified_together']} with the error level shared among seeds)", end="")
        print(f".\nMean over seeds: {', '.join(f'{mean:.4f}' for mean in summary['mean'])}", end="")
    print(".")
    if baseline.certificate().certified:
        print("Random play is certified too, so these thresholds say little about learning.")


def print_objectives(result: Satisfaction) -> None:
    for spec in result.specs:
        print(f"  {spec.agent_id}: {spec.formula}")
    settings = result.settings
    confidence = f"{100 * (1 - settings.error_level):g}% {_BOUNDS[settings.bound]}"
    print(f"\n{result.episodes:,} fresh episodes, {confidence} intervals")


def agent_rows(result: Satisfaction) -> list[list[Any]]:
    """Agent, satisfaction, interval, threshold, certified. Intervals are rounded outwards."""
    columns = result.specs, result.satisfaction, result.intervals, result.certificate().passed
    return [
        [
            spec.agent_id,
            f"{estimate:.4f}",
            f"[{math.floor(lower * 1e4) / 1e4:.4f}, {math.ceil(upper * 1e4) / 1e4:.4f}]",
            f"{spec.comparator} {spec.threshold:g}",
            "yes" if passed else "no",
        ]
        for spec, estimate, (lower, upper), passed in zip(*columns, strict=True)
    ]


class ProgressBar(Observer):
    """A live bar in a terminal, and a line for each tenth of the budget in a log."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self.progress = Progress(
            TimeElapsedColumn(),
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
        self.bar = self.progress.add_task("", total=total_steps)
        self.tenths_logged = 0
        self.latest = ""

    def stage(self, name: str) -> None:
        self._show(name, log=True)

    def trained(self, point: CurvePoint) -> None:
        satisfaction = point.values["satisfaction"]
        if not np.isnan(satisfaction).all():  # long episodes do not end in every chunk
            self.latest = f", satisfaction {np.nanmean(satisfaction):.3f}"
        text = f"Training: {point.env_steps:,} steps{self.latest}"
        tenths = 10 * point.env_steps // self.total_steps
        self.progress.update(self.bar, completed=point.env_steps)
        self._show(text, log=tenths > self.tenths_logged)
        self.tenths_logged = tenths

    def _show(self, text: str, *, log: bool) -> None:
        self.progress.update(self.bar, description=text)
        if log and self.progress.disable:
            self.console.print(text)
