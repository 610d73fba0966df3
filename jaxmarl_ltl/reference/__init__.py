"""Plain-Python games and wrappers, for comparison only."""

from jaxmarl_ltl.reference.comparison import Comparison, compare, make_reference
from jaxmarl_ltl.reference.differences import Difference
from jaxmarl_ltl.reference.wrapper import TemporalWrapper, Transition

__all__ = ["Comparison", "Difference", "TemporalWrapper", "Transition", "compare", "make_reference"]
