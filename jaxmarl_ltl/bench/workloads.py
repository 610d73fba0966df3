"""What a benchmark steps: an environment, a game, or the yardstick."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxmarl_ltl._core.batching import lookup, replace_if
from jaxmarl_ltl._core.optional import import_jaxmarl
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.games import Game


@dataclass(frozen=True)
class Workload:
    """One auto-resetting episode. `reset(key)` returns the state, and `step(key, state, actions)`
    the state and whatever a learner would read."""

    reset: Callable[..., Any]
    step: Callable[..., tuple[Any, Any]]
    num_agents: int
    num_actions: int


def env_workload(env: Environment) -> Workload:
    """Dynamics, rewards, auto-reset and observations. Nothing reads the labels."""

    def restart(key: PRNGKeyArray) -> Any:
        return env.reset(jax.random.fold_in(key, 0))

    def step(key: PRNGKeyArray, state: Any, actions: Array) -> tuple[Any, Any]:
        state, outcome = env.step(key, state, actions)
        state = replace_if(outcome.done, state, restart, key)
        return state, (env.observe(state), outcome.rewards, outcome.done)

    return Workload(env.reset, step, env.num_agents, env.num_actions)


def game_workload(game: Game) -> Workload:
    """All that, with labels, monitors and any shield. A masked action becomes the first allowed."""

    def step(key: PRNGKeyArray, state: Any, actions: Array) -> tuple[Any, Any]:
        if game.shield:
            mask = game.action_mask(state)
            actions = jnp.where(jax.vmap(lookup)(mask, actions), actions, mask.argmax(axis=1))
        state, timestep = game.step(key, state, actions)
        verdicts = timestep.satisfied, timestep.violation if game.safety else None
        return state, (timestep.obs, timestep.rewards, timestep.done, verdicts)

    return Workload(lambda key: game.reset(key)[0], step, game.num_agents, game.num_actions)


def yardstick_workload() -> Workload | None:
    """JaxMARL's 3×3 coin game, or None if JaxMARL is not installed."""
    if (jaxmarl := import_jaxmarl()) is None:
        return None
    env = jaxmarl.make("coin_game")

    def step(key: PRNGKeyArray, state: Any, actions: Array) -> tuple[Any, Any]:
        by_agent = dict(zip(env.agents, actions, strict=True))
        obs, state, rewards, done, _ = env.step(key, state, by_agent)
        return state, (obs, rewards, done["__all__"])

    actions = env.action_space(env.agents[0]).n
    return Workload(lambda key: env.reset(key)[1], step, env.num_agents, actions)
