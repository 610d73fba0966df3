"""Hand-built gridworld situations, stepped one move at a time."""

import dataclasses
import functools

import jax
import numpy as np

import jaxmarl_ltl as jl
from tests.helpers import true_atoms

NORTH, EAST, SOUTH, WEST = range(4)
NOOP, FORWARD, BACKWARD, STEP_LEFT, STEP_RIGHT, TURN_LEFT, TURN_RIGHT = range(7)


@functools.cache
def _compiled(env):
    def start(key):
        state = env.reset(key)
        return state, env.sample_noise(key, state)

    return jax.jit(start)(jax.random.key(0)), jax.jit(env.transition), jax.jit(env.observe)


class Table:
    """Players are (x, y, facing). Every draw is 0.999 until a test changes `noise`, so only
    certain events happen. The state is made of NumPy arrays, which a test may write to."""

    def __init__(self, name, *players, **parameters):
        defaults = {"num_agents": len(players), "observation": "structured"}
        self.env = jl.make_env(name, **defaults | parameters)
        (state, noise), self._transition, self._observe = _compiled(self.env)
        x, y, facings = np.array(players, np.int32).T
        state = dataclasses.replace(state, cells=self.env.grid.cell(x, y), facings=facings)
        self.state = jax.tree.map(np.array, state)
        self.noise = jax.tree.map(lambda x: np.full_like(x, 0.999), noise)
        self.trace = []

    def step(self, *actions, times=1):
        """Players with no action do nothing. Gives the last step's true atoms."""
        joint = np.pad(np.int32(actions), (0, self.env.num_agents - len(actions)))
        for _ in range(times):
            state, self.outcome = self._transition(self.state, joint, self.noise)
            self.state = jax.tree.map(np.array, state)
            self.trace.append(true_atoms(self.env, self.outcome.labels))
        return self.trace[-1]

    def cell(self, x, y):
        return self.env.grid.cell(x, y)

    @property
    def rewards(self):
        return self.outcome.rewards.tolist()

    @property
    def places(self):
        return [divmod(cell, self.env.grid.columns)[::-1] for cell in self.state.cells.tolist()]

    def seen(self, field, player=0):
        return np.asarray(self._observe(self.state)[field][player])

    def at(self, field, x, y):
        """One cell of a plane of the global view."""
        return int(self.seen(field)[y, x])

    def where(self, field, code=1):
        return {(x, y) for y, x in np.argwhere(self.seen(field) == code).tolist()}
