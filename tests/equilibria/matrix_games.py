"""A one-shot game as an environment, written as a user would write it."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import jaxmarl_ltl as jl

FIRST, SECOND, THIRD = np.indices([2, 2, 2])
CHANCES = {
    "chicken": np.array([[[6, 2], [7, 0]], [[6, 7], [2, 0]]]) / 8,
    "battle": np.array([[[3, 0], [0, 2]], [[2, 0], [0, 3]]]) / 4,
    "pennies": np.array([FIRST == SECOND, SECOND == THIRD, THIRD != FIRST]) / 2 + 0.25,
}


@dataclass(frozen=True)
class OneShot(jl.Environment):
    """A cell of the table has each player's chance to win."""

    table: str = "chicken"

    version = 1
    num_actions = 2
    observation_space = jl.Box((1,), jnp.float32)
    horizon = 1

    @property
    def agents(self):
        return ("a", "b", "c")[: len(CHANCES[self.table])]

    @property
    def atoms(self):
        return tuple(f"{agent}_wins" for agent in self.agents)

    def reset(self, key):
        return jnp.int32(0)

    def noise_distribution(self, state):
        return jl.Categorical([1 / 8] * 8)

    def transition(self, state, actions, draw):
        wins = draw < 8 * jnp.asarray(CHANCES[self.table], jnp.float32)[:, *actions]
        return state, jl.Outcome(jnp.zeros(len(wins)), wins, jnp.bool_(True), jnp.bool_(False))

    def observe(self, state):
        return jnp.zeros((len(self.agents), 1))

    def frame(self, state):
        return jnp.zeros((8, 8, 3), jnp.uint8)
