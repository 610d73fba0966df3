"""A game as the centre sees it: the global state, and one choice among all joint actions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl.games.game import Game, GameState
from jaxmarl_ltl.games.timestep import Observation


def global_views(game: Game, state: GameState, seats: int) -> Observation:
    """The global state as the observation of each of that many seats."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (seats, *x.shape)), game.global_state(state))


@dataclass(frozen=True)
class Centre:
    """Joint actions are numbered with agent 0 as the highest digit, as in `Game.joint_mask`."""

    game: Game

    @property
    def num_actions(self) -> int:
        return self.game.num_actions**self.game.num_agents

    def __call__(self, state: GameState) -> tuple[Observation, Bool[Array, "joint_actions"]]:
        """What the centre sees, and what it may choose."""
        game = self.game
        # A deviator is a team of one, and a joint shield's mask would still cover everyone.
        mask = game.joint_mask(state) if game.num_agents > 1 else game.action_mask(state)[0]
        return game.global_state(state), mask

    def number(self, actions: Int[Array, "*batch agents"]) -> Int[Array, "*batch"]:
        return (actions * self.places).sum(axis=-1)

    def actions(self, number: Int[Array, ""]) -> Int[Array, "agents"]:
        return number // self.places % self.game.num_actions

    @property
    def places(self) -> Int[np.ndarray, "agents"]:
        """What one of each agent's action adds to the number."""
        return self.game.num_actions ** np.arange(self.game.num_agents, dtype=np.int32)[::-1]
