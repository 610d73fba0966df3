"""What the constrained learners share. An episode costs the team 1 if it is unsafe, else 0."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game, Observation
from jaxmarl_ltl.games.rollout import Totals
from jaxmarl_ltl.learners.networks import Memory, Network
from jaxmarl_ltl.learners.settings import LearnerSettings

_LARGEST_MULTIPLIER = 1e6


def require_safety(game: Game, family: str) -> None:
    if not game.safety:
        raise UserError(
            f"{family} learns to avoid violations of a safety formula, and this task has none. "
            "Give it one as 'safety', or use ippo or iql."
        )


def excess_cost(settings: LearnerSettings, totals: Totals) -> Float[Array, ""]:
    """How far the episodes that ended exceed the limit, all together."""
    assert totals.unsafe is not None
    return totals.unsafe - settings.cost_limit * totals.episodes


def next_multiplier(
    settings: LearnerSettings,
    multiplier: Float[Array, "agents"],
    totals: Totals,
    learns: Bool[Array, "agents"],
) -> Float[Array, "agents"]:
    """One step of dual ascent on the mean cost of the episodes that ended, if any did."""
    excess = excess_cost(settings, totals) / jnp.maximum(totals.episodes, 1)
    return jnp.clip(multiplier + learns * settings.multiplier_rate * excess, 0, _LARGEST_MULTIPLIER)


class Twin(Network):
    """Two separate networks of one shape. Outputs and memory are the reward's, then the cost's."""

    @nn.compact
    def __call__(
        self, memory: Memory, obs: Observation, agent: Int[Array, ""], starts: Array | None = None
    ) -> tuple[Array, Memory]:
        names = {field.name for field in dataclasses.fields(Network)} - {"name", "parent"}
        shape = {name: getattr(self, name) for name in names}
        first, second = (None, None) if memory is None else jnp.split(memory, 2, axis=-1)
        return jax.tree.map(
            lambda *halves: jnp.concatenate(halves, axis=-1),
            Network(**shape, name="reward")(first, obs, agent, starts),
            Network(**shape, name="cost")(second, obs, agent, starts),
        )

    def blank_memory(self, *batch: int) -> Memory:
        return jax.tree.map(lambda x: jnp.tile(x, 2), super().blank_memory(*batch))
