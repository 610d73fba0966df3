"""Many episodes side by side, carried on from one window of steps to the next."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._core.platforms import scan
from jaxmarl_ltl._core.random import indexed_keys
from jaxmarl_ltl._core.slices import vmap_in_slices
from jaxmarl_ltl.games.playable import Playable, to_act_on
from jaxmarl_ltl.games.state import GameState
from jaxmarl_ltl.games.timestep import Observation, TimeStep

Act = Callable[[Any, GameState, PRNGKeyArray], tuple[Array, Any, Any]]
"""Maps one episode's memory, state and key to the joint action, the memory and any record."""

NOT_FINITE = "A reward is NaN or infinite, or a sum of them is. Check the rules and any shaping."


@struct.dataclass
class StoredStarts:
    """Where the environments that are `used` begin their episodes, in place of the game's start."""

    state: GameState
    used: Bool[Array, "envs"]
    weight: Float[Array, "envs"]  # of all the states that it was drawn from


@struct.dataclass
class Episodes:
    """Episodes in progress, stacked."""

    state: GameState
    returns: Float[Array, "envs agents"]  # so far
    length: Int[Array, "envs"]  # so far, which after an exploring start is less than the clock
    memory: Any  # of recurrent agents; zero when an episode starts
    visits: Any = None  # counts of what episodes have shown; `collect` passes them on untouched
    stored: StoredStarts | None = None

    def adopting(self, profiles: Int[Array, "envs"]) -> "Episodes":
        """Each environment takes up that profile of its shield at its next reset."""
        assert self.state.shield is not None
        shield = dataclasses.replace(self.state.shield, next_profile=profiles)
        return dataclasses.replace(self, state=dataclasses.replace(self.state, shield=shield))


@struct.dataclass
class Window:
    """What happened, with leading axes [steps, envs]. Under jit, unread fields are not stored."""

    state: GameState  # before the step
    final: GameState  # after it, before any reset
    starts: Bool[Array, "steps envs"]  # the step is its episode's first
    obs: Observation
    mask: Bool[Array, "steps envs agents actions"]
    actions: Int[Array, "steps envs agents"]
    recorded: Any
    result: TimeStep


@struct.dataclass
class ShieldTotals:
    faults: Float[Array, ""]  # steps
    legal: Float[Array, ""]  # actions, over all agents and steps
    masked: Float[Array, ""]  # of those
    episodes: Float[Array, "profiles"]  # that ended, by the profile they ran under
    team_returns: Float[Array, "profiles"]


@struct.dataclass
class Totals:
    """Sums over the episodes that ended, except those from stored starts, which would flatter.

    They are floats so that adding many cannot overflow.
    """

    episodes: Float[Array, ""]
    length: Float[Array, ""]
    returns: Float[Array, "agents"]
    satisfied: Float[Array, "agents"]
    stuck: Float[Array, ""]  # steps, in any episode, on which an agent had no allowed action
    violations: Float[Array, ""] | None  # in any episode; None without a safety formula
    unsafe: Float[Array, ""] | None  # episodes that ended with one behind them
    shield: ShieldTotals | None
    overflows: Float[Array, ""]  # steps


def start_episodes(
    game: Playable,
    key: PRNGKeyArray,
    count: int,
    memory: Any = None,
    profiles: Int[Array, "envs"] | None = None,
) -> Episodes:
    state = jax.vmap(game.start)(indexed_keys(key, count), profiles)
    returns = jnp.zeros((count, game.num_agents), jnp.float32)
    return Episodes(state, returns, jnp.zeros(count, jnp.int32), memory)


def collect(
    game: Playable, act: Act, episodes: Episodes, key: PRNGKeyArray, steps: int
) -> tuple[Episodes, Window, Totals]:
    """Play `steps` steps in every environment. No environment's keys depend on the others."""

    def step_one(episode: Episodes, keys: PRNGKeyArray) -> tuple[Episodes, tuple[Window, Totals]]:
        act_key, step_key = keys
        obs, mask = game.observe(episode.state), game.action_mask(episode.state)
        actions, memory, recorded = act(episode.memory, episode.state, act_key)
        state, final, result = game.step_with_final(step_key, episode.state, actions)
        counted = result.done
        if stored := episode.stored:
            counted &= ~stored.used
            state = jax.tree.map(partial(jnp.where, result.done & stored.used), stored.state, state)
            result = dataclasses.replace(result, **to_act_on(game, state))

        returns, ended = episode.returns + result.rewards, counted.astype(jnp.float32)
        length = episode.length + 1
        totals = Totals(
            episodes=ended,
            length=ended * length,
            returns=ended * returns,
            satisfied=ended * result.satisfied,
            stuck=1.0 - mask.any(axis=-1).all(),
            violations=1.0 * result.violation if final.safety else None,
            unsafe=ended * game.safety_monitor.violated(final.safety) if final.safety else None,
            shield=_shield_totals(game, episode.state, result.fault, ended, returns),
            overflows=1.0 * result.overflow,
        )
        window = Window(episode.state, final, length == 1, obs, mask, actions, recorded, result)
        carried = returns, length, memory
        returns, length, memory = jax.tree.map(lambda x: jnp.where(result.done, 0, x), carried)
        return Episodes(state, returns, length, memory, stored=stored), (window, totals)

    @jax.jit  # so that it is traced once
    def step_all(episodes: Episodes, keys: PRNGKeyArray) -> Any:
        return vmap_in_slices(step_one, episodes, keys)

    def step(carry: tuple[Episodes, Totals], keys: PRNGKeyArray) -> tuple[Any, Window]:
        episodes, (window, totals) = step_all(carry[0], keys)
        return (episodes, jax.tree.map(jnp.add, carry[1], totals)), window

    visits, episodes = episodes.visits, dataclasses.replace(episodes, visits=None)
    # One large draw costs far less than two small ones in every step.
    keys = jax.random.split(key, (len(episodes.returns), steps, 2))
    keys = jax.random.clone(keys.swapaxes(0, 1))  # JAX's reuse checker takes the swap for a use
    first = jax.eval_shape(lambda keys: keys[0], keys)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(step_all, episodes, first)[1][1])
    with jax.named_scope("rollout"):
        (episodes, totals), window = scan(step, (episodes, nothing), keys)
    episodes = dataclasses.replace(episodes, visits=visits)
    return episodes, window, jax.tree.map(lambda x: x.sum(axis=0), totals)


def _shield_totals(
    game: Playable, before: GameState, fault: Array, ended: Array, returns: Float[Array, "agents"]
) -> ShieldTotals | None:
    if game.shield is None or before.shield is None:
        return None
    profile = jax.nn.one_hot(before.shield.profile, game.shield.num_profiles, dtype=jnp.float32)
    ended = ended * profile
    legal, masked = before.shield.counts(game.env.action_mask(before.env))
    return ShieldTotals(1.0 * fault, legal, masked, ended, ended * returns.sum())
