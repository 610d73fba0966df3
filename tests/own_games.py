"""Environments that the library does not ship, written as a user would write them."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxmarl_ltl as jl

TOP = 3
_numbers = itertools.count()


class Climbers(NamedTuple):
    heights: jax.Array
    step: jax.Array


@dataclass(frozen=True)
class Ladder(jl.Environment):
    """Two agents wait or climb, and a climb may fail. Both on rung 1 is a clash."""

    fail: float = 0.3
    max_cycles: int = 6

    version = 1
    agents = ("a", "b")
    num_actions = 2
    atoms = ("clash", "a_top", "b_top")
    observation_space = jl.Box((2,), jnp.float32, 0, TOP)

    @property
    def horizon(self):
        return self.max_cycles

    def reset(self, key):
        return Climbers(jnp.zeros(2, jnp.int32), jnp.int32(0))

    def noise_distribution(self, state):
        return jl.Bernoulli(self.fail, (2,))

    def transition(self, state, actions, fails):
        heights = jnp.minimum(state.heights + actions * ~fails, TOP)
        after = state._replace(heights=heights, step=state.step + 1)
        rewards, labels = (heights == TOP).astype(jnp.float32), self.initial_labels(after)
        return after, jl.Outcome(
            rewards, labels, (heights == TOP).all(), after.step >= self.horizon
        )

    def initial_labels(self, state):
        return jnp.append((state.heights == 1).all(), state.heights == TOP)

    def observe(self, state):
        return jnp.stack([state.heights, state.heights[::-1]]).astype(jnp.float32)


@dataclass(frozen=True)
class ListedLadder(Ladder):
    """The same, with its sampler, its supports and a key written out."""

    def sample_noise(self, key, state):
        return jax.random.uniform(key, (2,)) < self.fail

    def noise_support(self, state):
        fails = jnp.array([[False, False], [False, True], [True, False], [True, True]])
        return fails, jnp.where(fails, self.fail, 1 - self.fail).prod(axis=1)

    def reset_support(self):
        return Climbers(jnp.zeros((1, 2), jnp.int32), jnp.zeros(1, jnp.int32)), jnp.ones(1)

    def state_key(self, state):
        return state.heights.astype(jnp.uint32)


class Cups(NamedTuple):
    ball: jax.Array
    hint: jax.Array


@dataclass(frozen=True)
class ShellGame(jl.Environment):
    """One guess at a ball under one of two cups. `a` has a hint, and `b` sees nothing."""

    honesty: float = 0.75

    version = 1
    agents = ("a", "b")
    num_actions = 2
    atoms = ("a_right", "b_right")
    observation_space = jl.Box((1,), jnp.float32)
    horizon = 1

    def reset_distribution(self):
        true, false = self.honesty / 2, (1 - self.honesty) / 2
        cases = Cups(jnp.array([0, 0, 1, 1]), jnp.array([0, 1, 0, 1]))
        return jl.Categorical([true, false, false, true], values=cases)

    def noise_distribution(self, state):
        return None

    def transition(self, state, actions, noise):
        return state, jl.Outcome(
            jnp.zeros(2), actions == state.ball, jnp.bool_(True), jnp.bool_(False)
        )

    def observe(self, state):
        return jnp.array([[state.hint], [0]], jnp.float32)


def variant(kind, **members):
    """A subclass with those members replaced."""
    name = f"{kind.__name__}{next(_numbers)}"
    return globals().setdefault(name, type(name, (kind,), members | {"__module__": __name__}))


def amended(kind, change):
    """A subclass whose outcomes get the fields of `change(before, after, outcome)`."""

    def transition(self, state, actions, noise):
        after, outcome = kind.transition(self, state, actions, noise)
        return after, dataclasses.replace(outcome, **change(state, after, outcome))

    return variant(kind, transition=transition)


def game_of(env, formula, **options):
    return jl.Game(env, [jl.SpecPair(formula, agent_id=agent) for agent in env.agents], **options)
