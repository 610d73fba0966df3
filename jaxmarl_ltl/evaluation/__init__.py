"""Frozen policies in, numbers with stated confidence out."""

from jaxmarl_ltl.evaluation.alpharank import alpha_rank
from jaxmarl_ltl.evaluation.batch import Failure, evaluate_policies
from jaxmarl_ltl.evaluation.crossplay import CrossPlay, cross_play
from jaxmarl_ltl.evaluation.nashconv import NashConv
from jaxmarl_ltl.evaluation.performance import Performance
from jaxmarl_ltl.evaluation.satisfaction import Certificate, Satisfaction

__all__ = [
    "Certificate",
    "CrossPlay",
    "Failure",
    "NashConv",
    "Performance",
    "Satisfaction",
    "alpha_rank",
    "cross_play",
    "evaluate_policies",
]
