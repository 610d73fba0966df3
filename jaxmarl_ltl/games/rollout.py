"""Many episodes side by side, carried on from one window of steps to the next."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._random import indexed_keys
from jaxmarl_ltl.games.game import Game, GameState
from jaxmarl_ltl.games.timestep import Observation, TimeStep

Act = Callable[[Observation, Array, PRNGKeyArray], tuple[Array, Any]]
"""Maps one episode's observations, masks and a key to the joint action and anything to record."""


@struct.dataclass
class Episodes:
    """Episodes in progress, stacked."""

    state: GameState
    returns: Float[Array, "envs agents"]  # so far


@struct.dataclass
class Window:
    """What happened, with leading axes [steps, envs]. Under jit, unread fields are not stored."""

    obs: Observation
    mask: Bool[Array, "steps envs agents actions"]
    actions: Int[Array, "steps envs agents"]
    recorded: Any
    result: TimeStep


@struct.dataclass
class Totals:
    """Sums over the episodes that ended. They are floats so that adding many cannot overflow."""

    episodes: Float[Array, ""]
    length: Float[Array, ""]
    returns: Float[Array, "agents"]
    satisfied: Float[Array, "agents"]


def start_episodes(game: Game, key: PRNGKeyArray, count: int) -> Episodes:
    state, _ = jax.vmap(game.reset)(indexed_keys(key, count))
    return Episodes(state, jnp.zeros((count, game.num_agents), jnp.float32))


def collect(
    game: Game, act: Act, episodes: Episodes, key: PRNGKeyArray, steps: int
) -> tuple[Episodes, Window, Totals]:
    """Play `steps` steps in every environment. Keys depend on step and environment index alone."""

    def step_one(episode: Episodes, key: PRNGKeyArray) -> tuple[Episodes, tuple[Window, Totals]]:
        act_key, step_key = jax.random.split(key)
        obs, mask = game.observe(episode.state), game.action_mask(episode.state)
        actions, recorded = act(obs, mask, act_key)
        state, result = game.step(step_key, episode.state, actions)

        returns, ended = episode.returns + result.rewards, result.done.astype(jnp.float32)
        length = episode.state.step + 1
        totals = Totals(ended, ended * length, ended * returns, ended * result.satisfied)
        window = Window(obs, mask, actions, recorded, result)
        return Episodes(state, (1 - ended) * returns), (window, totals)

    def step_all(episodes: Episodes, key: PRNGKeyArray) -> tuple[Episodes, Any]:
        return jax.vmap(step_one)(episodes, indexed_keys(key, len(episodes.returns)))

    episodes, (window, totals) = jax.lax.scan(step_all, episodes, indexed_keys(key, steps))
    return episodes, window, jax.tree.map(lambda x: x.sum(axis=(0, 1)), totals)
