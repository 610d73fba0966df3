"""Frozen policies in, numbers with stated confidence out."""

from jaxmarl_ltl.evaluation.batch import Failure, evaluate_policies
from jaxmarl_ltl.evaluation.performance import Performance
from jaxmarl_ltl.evaluation.satisfaction import Certificate, Satisfaction

__all__ = ["Certificate", "Failure", "Performance", "Satisfaction", "evaluate_policies"]
