"""Many runs as one experiment: planning and running them, and gathering their results."""

from jaxmarl_ltl.studies.cells import Cell
from jaxmarl_ltl.studies.coins import CoinsExperimentSpec, run_coins_experiments
from jaxmarl_ltl.studies.rankings import Ranking
from jaxmarl_ltl.studies.runner import StudyResult, run_study

__all__ = [
    "Cell",
    "CoinsExperimentSpec",
    "Ranking",
    "StudyResult",
    "run_coins_experiments",
    "run_study",
]
