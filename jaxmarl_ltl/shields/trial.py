"""Trying a shield out, where it rests on what a user's environment says of itself."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxmarl_ltl._core.random import categorical
from jaxmarl_ltl.envs.fingerprints import is_users
from jaxmarl_ltl.errors import ConformanceError
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.games.rollout import collect, start_episodes
from jaxmarl_ltl.games.state import GameState
from jaxmarl_ltl.shields.shield import Shield
from jaxmarl_ltl.shields.views import offering

HOOKS = ("abstractions", "local_model", "stand_in")
_EPISODES, _STEPS = 512, 256


def try_out(shield: Shield) -> None:
    """Raise if random play under any profile meets a fault or a violation."""
    authors = {hook: offering(shield.env, hook) for hook in HOOKS}
    if not (hooks := [k for k, kind in authors.items() if kind and is_users(kind.__module__)]):
        return
    game = Game(shield.env, safety=shield.safety, shield=shield)

    def act(memory: None, state: GameState, key: PRNGKeyArray) -> tuple[Array, None, None]:
        return categorical(key, jnp.log(1.0 * game.action_mask(state))), None, None

    @jax.jit
    def failures(start_key: PRNGKeyArray, key: PRNGKeyArray) -> Array:
        profiles = jnp.arange(_EPISODES) % shield.num_profiles
        episodes = start_episodes(game, start_key, _EPISODES, None, profiles)
        result = collect(game, act, episodes, key, _STEPS)[1].result
        return (result.fault | result.violation).any()

    if failures(*jax.random.split(jax.random.key(0))):
        raise ConformanceError.of(
            f"its `{hooks[0]}` does not cover its rules. Under the shield that was built on it, "
            "random play met a fault or a violation"
        )
