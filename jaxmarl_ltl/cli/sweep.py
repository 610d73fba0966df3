"""`jaxmarl-ltl sweep`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np
import tyro

from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import parse_value
from jaxmarl_ltl.cli.progress import ProgressBar
from jaxmarl_ltl.cli.run import Train
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.runs.sweeps import Trial, run_sweep
from jaxmarl_ltl.tasks.parts import algorithm_name


@dataclass(frozen=True)
class Sweep(Train):
    """Make a run for each combination of some settings' values.

    Combinations that differ only in numbers, such as rates and weights, train side by side in one
    compiled program. With --out, each gets a folder inside it.
    """

    _: KW_ONLY

    vary: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="KEY=A,B,...")
    ] = ()
    """A setting and its values, as in learning_rate=1e-3,3e-3 or hidden=[64],[64,64]."""

    def __call__(self) -> None:
        vary, bar = dict(map(_values, self.vary)), ProgressBar()
        if not vary or len(vary) < len(self.vary):
            raise UserError("Give --vary once for each setting, as in --vary gamma=0.9,0.99.")
        if both := vary.keys() & self.overrides(steps=self.steps, episodes=self.episodes):
            raise UserError(f"'{min(both)}' is both set and varied.")
        how = (
            algorithm_name(self.algorithm),
            vary,
            self.seeds,
            self.seed,
            self.out,
            self.recording(),
        )
        with bar.progress:
            trials = run_sweep(self.resolved, *how, bar)

        if self.json:
            display.print_json({"trials": list(map(_json, trials))})
        else:
            names = (trial.run.evaluation.random_play.score_name for trial in trials if trial.run)
            score = next(names, "satisfaction")
            rows = ([*trial.settings.values(), *_outcome(trial)] for trial in trials)
            display.print_table([*vary, f"mean {score}", "range over seeds", "run folder"], rows)


def _values(assignment: str) -> tuple[str, list[Any]]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (equals and text):
        raise UserError(f"--vary takes KEY=A,B,..., not '{assignment}'.")
    if not isinstance(values := parse_value(f"[{text}]"), list):  # words without quotes
        values = [parse_value(word.strip()) for word in text.split(",")]
    return key, values


def _json(trial: Trial) -> dict[str, Any]:
    result = trial.run.facts() | trial.run.evaluation.to_json() if trial.run else {}
    return {"settings": trial.settings, "error": trial.error, **result}


def _outcome(trial: Trial) -> list[Any]:
    if trial.run is None:
        return ["-", "-", trial.error]
    scores = [result.score for result in trial.run.evaluation.seeds.values()]
    return [f"{np.mean(scores):.4f}", f"{min(scores):.4f} to {max(scores):.4f}", trial.run.path]
