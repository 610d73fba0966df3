"""What a shield knows of an environment."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool, UInt32

from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.models import ModelEnv
from jaxmarl_ltl.models.enumeration import GameModel, enumerate_env, identify
from jaxmarl_ltl.shields.arena import Arena


@dataclass(frozen=True)
class Abstraction(ABC):
    """Every real step must be a step of the arena between the keys of its two states.

    The arena has only those atoms that it labels as the environment does.
    """

    name: ClassVar[str]

    env: Any
    max_states: int

    @property
    def seats(self) -> tuple[int, ...]:
        """The agents that play in the arena."""
        return tuple(range(self.env.num_agents))

    @abstractmethod
    def arena(self) -> Arena: ...

    @abstractmethod
    def key(
        self, state: Any, labels: Bool[Array, "atoms"], terminated: Bool[Array, ""]
    ) -> UInt32[Array, "words"]: ...


@dataclass(frozen=True)
class Exact(Abstraction):
    """The environment's own model, which stops where an atom of `edge` holds."""

    name: ClassVar[str] = "exact"

    edge: tuple[str, ...] = ()

    def model(self) -> GameModel:
        return _enumerated(self)[0]

    def arena(self) -> Arena:
        return _enumerated(self)[1]

    def key(
        self, state: Any, labels: Bool[Array, "atoms"], terminated: Bool[Array, ""]
    ) -> UInt32[Array, "words"]:
        if isinstance(self.env, ModelEnv):
            return state.index[None].astype(np.uint32)
        return identify(self.env, state, labels, terminated)


@functools.lru_cache(maxsize=8)
def _enumerated(view: Exact) -> tuple[GameModel, Arena]:
    env: Environment = view.env
    if not (isinstance(env, ModelEnv) or env.provides("reset_support")):
        raise UserError(
            f"A shield needs a model, and this {type(env).__name__} cannot be enumerated. To learn "
            "safety without a guarantee, use lagrangian_ippo, lagrangian_iql or icpo."
        )
    model = enumerate_env(env, stop_at=view.edge, max_states=view.max_states)
    keys = model.env_states.index[:, None] if isinstance(env, ModelEnv) else model.keys
    return model, Arena.of_model(model, np.asarray(keys, np.uint32))
