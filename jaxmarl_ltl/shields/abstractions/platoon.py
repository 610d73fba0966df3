"""Car Platoon's models. Gaps are unbounded, so both stop where one leaves its limits."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32

from jaxmarl_ltl.envs.car_platoon import CarPlatoon
from jaxmarl_ltl.envs.car_platoon.state import CarPlatoonState
from jaxmarl_ltl.shields.abstractions.base import Abstraction, Exact
from jaxmarl_ltl.shields.arena import Arena


def whole_platoon(env: CarPlatoon, max_states: int) -> Exact:
    edge = tuple(f"{agent}_{atom}" for agent in env.agents for atom in ("crashed", "too_far"))
    return Exact(env, max_states, edge)


@dataclass(frozen=True)
class Pairwise(Abstraction):
    """One follower and the car ahead, which may do anything: that is a platoon of two.

    A crash further along would stop one of the two, so this holds only while every follower is
    shielded.
    """

    name: ClassVar[str] = "pairwise"

    follower: int

    @property
    def seats(self) -> tuple[int, ...]:
        return (self.follower,)

    def arena(self) -> Arena:
        arena, agent = self._pair.arena(), self.env.agents[self.follower]
        labels = {
            agent + atom.removeprefix("agent_0"): column
            for atom, column in arena.labels.items()
            if not atom.endswith("smooth_lead_ok")  # it depends on the gap behind
        }
        return dataclasses.replace(arena, labels=labels, stakes=None)

    def key(
        self, state: CarPlatoonState, labels: Bool[Array, "atoms"], terminated: Bool[Array, ""]
    ) -> UInt32[Array, "words"]:
        cars, gap = (slice(self.follower, self.follower + count) for count in (2, 1))
        pair = CarPlatoonState(
            velocities=state.velocities[cars],
            gaps=state.gaps[gap],
            damaged=state.damaged[cars],
            follow_breach=state.follow_breach[gap],
            lead_breach=jnp.zeros(1, bool),
            step=state.step,
        )
        return self._pair.key(pair, self._pair.env.initial_labels(pair), terminated)

    @cached_property
    def _pair(self) -> Exact:
        return whole_platoon(dataclasses.replace(self.env, n_cars=2), self.max_states)
