"""Frozen policies in, numbers with stated confidence out."""

from jaxmarl_ltl.evaluation.play import evaluate_policies
from jaxmarl_ltl.evaluation.satisfaction import Certificate, Satisfaction

__all__ = ["Certificate", "Satisfaction", "evaluate_policies"]
