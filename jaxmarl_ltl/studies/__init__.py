"""Many runs as one experiment: planning and running them, and gathering their results."""

from jaxmarl_ltl.studies.cells import Cell
from jaxmarl_ltl.studies.rankings import Ranking
from jaxmarl_ltl.studies.runner import StudyResult, run_study

__all__ = [
    "Cell",
    "Ranking",
    "StudyResult",
    "run_study",
]
