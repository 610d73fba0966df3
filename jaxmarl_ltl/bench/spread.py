"""IPPO on JaxMARL's MPE Simple Spread, with the networks and settings of its own baseline."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Array

from jaxmarl_ltl._core.optional import import_jaxmarl
from jaxmarl_ltl.adapters.from_jaxmarl import FromJaxMARL
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game
from jaxmarl_ltl.learners import IPPO, PPOSettings

NAME, AGENTS = "MPE_simple_spread_v3", 3
BASELINE = {
    "share_parameters": True,
    "share_torso": False,
    "hidden": (64, 64),
    "activation": "tanh",
    "rollout_steps": 128,
    "epochs": 4,
    "minibatches": 4,
    "learning_rate": 2.5e-4,
    "gamma": 0.99,
    "gae_lambda": 0.95,
}


@dataclass(frozen=True)
class Spread(FromJaxMARL):
    def make(self) -> Any:
        if (jaxmarl := import_jaxmarl()) is None:
            raise UserError("It needs JaxMARL: `pip install jaxmarl==0.2.0`.")
        return jaxmarl.make(NAME)

    def label(self, before: Any, actions: dict[str, Array], after: Any) -> dict[str, Array]:
        return {"in_view": (abs(after.p_pos) < 100).all()}


def spread_learner(envs: int) -> IPPO:
    """It earns the environment's own reward, as a safety task does."""
    settings = PPOSettings.from_mapping(BASELINE | {"num_envs": envs})
    return IPPO(Game(Spread(), safety=["G in_view"]), settings, steps=envs * 2**20)
