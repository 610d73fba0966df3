"""Task files, run folders and the drivers that join them."""

from jaxmarl_ltl.experiments.api import evaluate, make, make_learner, sweep, train
from jaxmarl_ltl.experiments.equilibria import NashReport, nash_conv
from jaxmarl_ltl.experiments.report import Evaluation
from jaxmarl_ltl.experiments.runs import Run, load_run
from jaxmarl_ltl.experiments.shield_files import load_shield
from jaxmarl_ltl.experiments.sweeps import Trial
from jaxmarl_ltl.experiments.tables import Row, cross_play_runs, evaluate_runs

__all__ = [
    "Evaluation",
    "NashReport",
    "Row",
    "Run",
    "Trial",
    "cross_play_runs",
    "evaluate",
    "evaluate_runs",
    "load_run",
    "load_shield",
    "make",
    "make_learner",
    "nash_conv",
    "sweep",
    "train",
]
