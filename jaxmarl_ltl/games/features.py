"""What a game adds to the environment's observations."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmarl_ltl.logic.monitors import Monitors, MonitorState

if TYPE_CHECKING:
    from jaxmarl_ltl.games.game import Game, GameState


def objectives(game: "Game", monitors: MonitorState) -> Float[Array, "agents features"]:
    """For each agent its own monitor, and if asked the others' after it."""
    count, options = game.env.num_agents, game.options
    shown = options.temporally_extended and not game.is_safety_task
    watched = (count if options.all_monitors else 1) * shown
    own_first = (np.arange(count)[:, None] + np.arange(watched)) % count
    return _encoded(game, game.monitors, monitors)[own_first].reshape(count, -1)


def every_objective(game: "Game", monitors: MonitorState) -> Float[Array, "features"]:
    return _encoded(game, game.monitors, monitors)[: len(game.specs)].ravel()


def common(game: "Game", state: "GameState") -> Float[Array, "features"]:
    """What everyone is shown alike: a safety task's monitors, and the shield's context."""
    parts = [jnp.zeros(0, jnp.float32)]
    if game.is_safety_task and game.options.temporally_extended and state.safety:
        parts.append(_encoded(game, game.safety_monitors, state.safety.monitors).ravel())
    if game.options.show_shield and game.shield and state.shield:
        profile = jax.nn.one_hot(state.shield.profile, game.shield.num_profiles)
        parts += [profile, game.shield.features(state.shield.memory)]
    return jnp.concatenate(parts, dtype=jnp.float32)


def clock(game: "Game", state: "GameState") -> Float[Array, "clock_features"]:
    return jnp.array([state.step / game.env.horizon] * game.options.clock, jnp.float32)


def _encoded(game: "Game", monitors: Monitors, state: MonitorState) -> Float[Array, "count width"]:
    if game.options.monitor_encoding == "index":
        return state[:, None].astype(jnp.float32)
    return jax.nn.one_hot(state, monitors.max_states, dtype=jnp.float32)
