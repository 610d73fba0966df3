"""Task files, run folders and the drivers that join them."""

from jaxmarl_ltl.experiments.api import evaluate, make, make_learner, train
from jaxmarl_ltl.experiments.report import Evaluation
from jaxmarl_ltl.experiments.runs import Run, load_run

__all__ = ["Evaluation", "Run", "evaluate", "load_run", "make", "make_learner", "train"]
