"""Learners, as pure `init`, `act` and `update` functions, and the loop that drives them."""

from jaxmarl_ltl.learners.ppo.learner import IPPO
from jaxmarl_ltl.learners.q.learner import IQL
from jaxmarl_ltl.learners.settings import NashSettings, PPOSettings, QSettings

__all__ = ["IPPO", "IQL", "NashSettings", "PPOSettings", "QSettings"]
