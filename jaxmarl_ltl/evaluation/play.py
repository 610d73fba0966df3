"""Playing frozen policies and reading the monitors' verdicts."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxmarl_ltl._batching import replace_if
from jaxmarl_ltl._random import Stream, stream_key
from jaxmarl_ltl._settings import Seed, convert
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.evaluation.bounds import Bound
from jaxmarl_ltl.evaluation.satisfaction import EvaluationSettings, Satisfaction
from jaxmarl_ltl.games import Game, GameState, Policy
from jaxmarl_ltl.games.policy import act_together, fresh_carries

_LANES = 256  # episodes in flight
_EPISODES_PER_CALL = 64 * _LANES


def evaluate_policies(
    game: Game,
    profiles: Sequence[Sequence[Policy]],
    *,
    episodes: int = EvaluationSettings.episodes,
    seed: int = 0,
    bound: Bound = EvaluationSettings.bound,
    error_level: float = EvaluationSettings.error_level,
) -> list[Satisfaction]:
    """Play exactly `episodes` episodes with each profile, which is one policy per agent.

    Keys derive from (seed, episode, step, agent), in a stream that training never uses, so all
    profiles meet the same starts and the same chance. Rewards play no part.
    """
    settings = EvaluationSettings(episodes, bound, error_level)
    key = stream_key(convert("seed", seed, Seed), Stream.EVALUATION)
    seated = [_seat(profile, game) for profile in profiles]
    game = game.ending_when_settled()
    return [
        Satisfaction(tuple(game.specs), _count(game, profile, key, settings.episodes), settings)
        for profile in seated
    ]


def _seat(profile: Sequence[Policy], game: Game) -> tuple[Policy, ...]:
    is_profile = isinstance(profile, Sequence) and all(isinstance(p, Policy) for p in profile)
    if not is_profile or len(profile) != game.num_agents:
        raise UserError(
            f"Each profile must be a list of {game.num_agents} Policy objects, one per agent, "
            "and `profiles` a list of such lists."
        )
    carries = zip(profile, fresh_carries(profile), strict=True)
    return tuple(dataclasses.replace(policy, init_carry=carry) for policy, carry in carries)


def _count(
    game: Game, profile: tuple[Policy, ...], key: PRNGKeyArray, episodes: int
) -> dict[str, int]:
    patterns: Counter[str] = Counter()
    for first in range(0, episodes, _EPISODES_PER_CALL):
        count = min(_EPISODES_PER_CALL, episodes - first)
        verdicts = np.asarray(_play(game, profile, key, first, count))[:count]
        for row, times in zip(*np.unique(verdicts, axis=0, return_counts=True), strict=True):
            patterns["".join("01"[int(held)] for held in row)] += int(times)
    return dict(sorted(patterns.items()))


class _Lane(NamedTuple):
    episode: Int[Array, ""]
    key: PRNGKeyArray
    state: GameState
    carries: tuple[Any, ...]


@functools.partial(jax.jit, static_argnums=0)
def _play(
    game: Game, profile: tuple[Policy, ...], key: PRNGKeyArray, first: Array, count: Array
) -> Bool[Array, "episodes agents"]:
    """The verdicts of episodes `first` to `first + count`, padded.

    Each lane plays its own fixed share of the episodes to their end, one after another. Taking
    whichever episodes finish first would favour short ones.
    """

    def start(episode: Array, key: PRNGKeyArray, first: Array, carries: Any) -> _Lane:
        reset_key, play_key = jax.random.split(jax.random.fold_in(key, first + episode))
        return _Lane(episode, play_key, game.reset(reset_key)[0], carries)

    fresh = key, first, tuple(policy.init_carry for policy in profile)

    def step(lane: _Lane) -> tuple[_Lane, Array, Array]:
        keys = jax.random.split(jax.random.fold_in(lane.key, lane.state.step), len(profile) + 1)
        actions, carries = act_together(game, profile, lane.carries, lane.state, keys[1:])
        state, outcome = game.advance(keys[0], lane.state, actions)
        row = jnp.where(outcome.done, lane.episode, _EPISODES_PER_CALL)  # dropped unless it ended
        lane = _Lane(lane.episode, lane.key, state, carries)
        lane = replace_if(outcome.done, lane, start, lane.episode + _LANES, *fresh)
        return lane, row, game.monitors.accepting(state.monitors)

    def step_all(carry: tuple[_Lane, Array]) -> tuple[_Lane, Array]:
        lanes, rows, held = jax.vmap(step)(carry[0])
        return lanes, carry[1].at[rows].set(held, mode="drop")

    def unfinished(carry: tuple[_Lane, Array]) -> Array:
        return (carry[0].episode < count).any()

    lanes = jax.vmap(lambda episode: start(episode, *fresh))(jnp.arange(_LANES))
    verdicts = jnp.zeros((_EPISODES_PER_CALL, game.num_agents), bool)
    return jax.lax.while_loop(unfinished, step_all, (lanes, verdicts))[1]
