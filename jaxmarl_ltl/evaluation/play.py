"""Playing frozen policies, and recording how each episode went."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import replace_if
from jaxmarl_ltl._core.devices import ENVS, devices, fetch, mesh_for, on_accelerator
from jaxmarl_ltl.envs.protocol import NO_LIMIT
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game, GameState, Policy
from jaxmarl_ltl.games.masks import FAULT
from jaxmarl_ltl.games.match import Match, SeatMemories
from jaxmarl_ltl.games.rollout import NOT_FINITE

_LANES, _ACCELERATOR_LANES = 256, 4096  # episodes in flight on each device
_EPISODES_PER_LANE = 64  # in one call


class Records(NamedTuple):
    """Of some consecutive episodes."""

    verdicts: Any  # [episodes, agents]
    violated: Any  # [episodes]
    returns: Any  # [episodes, agents], in a safety task alone
    length: Any  # [episodes], likewise
    masking: Any  # [episodes, 2], under a shield: how many actions were legal, and how many masked


def check_playable(game: Game) -> None:
    if game.env.horizon == NO_LIMIT:
        raise UserError(
            f"Evaluation plays episodes to their end, so '{game.env.horizon_parameter}' must "
            "set a step limit."
        )
    if game.shield:
        game.shield.verify()


def play(
    game: Game, profile: Sequence[Policy], key: PRNGKeyArray, episodes: int
) -> Iterator[Records]:
    """Exactly that many episodes from the true start, in parts of bounded size.

    Keys derive from (key, episode, step, agent), so all profiles meet the same starts and the
    same chance.
    """
    check_playable(game)
    # Once every verdict is settled, the rest of an episode matters only to a safety formula.
    game = dataclasses.replace(game, ends_when_settled=not game.safety, exploring_starts=0.0)
    match = Match.of(game, profile)
    _check_parameters(match)
    mesh = mesh_for(seeds=1, envs=len(devices()))
    if mesh:  # parameters may be tied to one device
        match = jax.device_get(match)
    match = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, match)
    per_call = len(devices()) * _lanes() * _EPISODES_PER_LANE
    program = functools.partial(_play_on, mesh) if mesh else _play
    for first in range(0, episodes, per_call):
        count = min(per_call, episodes - first)
        records, wrong = fetch(program(match, key, first, count))
        if wrong[:-1].any():
            raise UserError(
                f"The policy of {game.agents[wrong.argmax()]} chose an action outside 0 to "
                f"{game.num_actions - 1}."
            )
        if wrong[-1]:
            raise UserError(FAULT)
        records = Records(*(None if column is None else column[:count] for column in records))
        if records.returns is not None and not np.isfinite(records.returns).all():
            raise UserError(NOT_FINITE)
        yield records


def _check_parameters(match: Match) -> None:
    for agent, policy in zip(match.game.agents, match.profile, strict=True):
        leaves = (x for x in jax.tree.leaves(policy.params) if np.ndim(x) or isinstance(x, float))
        if any(
            jnp.issubdtype(jnp.result_type(x), jnp.floating) and np.isnan(x).any() for x in leaves
        ):
            raise UserError(f"The policy of {agent} has parameters that are NaN.")


def _lanes() -> int:
    return _ACCELERATOR_LANES if on_accelerator() else _LANES


@functools.partial(jax.jit, static_argnums=0)
def _play_on(
    mesh: Mesh, match: Match, key: PRNGKeyArray, first: Array, count: Array
) -> tuple[Records, Array]:
    """`_play`, with each device taking a stretch of the episodes at its own pace."""
    share, rows = -(-count // mesh.size), _lanes() * _EPISODES_PER_LANE

    def own(match: Match, key: PRNGKeyArray, first: Array, count: Array, share: Array) -> Any:
        skipped = jax.lax.axis_index(ENVS) * share
        result = _play(match, key, first + skipped, jnp.minimum(share, count - skipped))
        return jax.lax.all_gather(result, ENVS)

    whole = PartitionSpec()
    each = jax.shard_map(own, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    records, wrong = each(match, key, first, count, share)
    device, row = jnp.divmod(jnp.arange(mesh.size * rows), share)
    return jax.tree.map(lambda x: x[device, row], records), wrong.any(axis=0)


class _Lane(NamedTuple):
    episode: Int[Array, ""]
    key: PRNGKeyArray
    state: GameState
    memories: SeatMemories
    returns: Array
    masking: Array


@jax.jit
def _play(match: Match, key: PRNGKeyArray, first: Array, count: Array) -> tuple[Records, Array]:
    """Episodes `first` to `first + count`, padded, and what went wrong: for each agent whether it
    chose an unknown action, and then whether the shield faulted.

    Each lane plays its own fixed share of the episodes to their end, one after another. Taking
    whichever episodes finish first would favour short ones.
    """
    game, agents, width = match.game, match.game.num_agents, _lanes()
    size = width * _EPISODES_PER_LANE

    def start(episode: Array, key: PRNGKeyArray, first: Array, match: Match) -> _Lane:
        reset_key, play_key = jax.random.split(jax.random.fold_in(key, first + episode))
        return _Lane(episode, play_key, *match.start(reset_key), jnp.zeros(agents), jnp.zeros(2))

    fresh = key, first, match.without_parameters()

    def record(lane: _Lane) -> Records:
        returns, length = (None, None) if game.specs else (lane.returns, lane.state.step)
        masking = lane.masking if game.shield else None
        return Records(
            game.verdicts(lane.state),
            game.safety_monitor.violated(lane.state.safety),
            returns,
            length,
            masking,
        )

    def step(lane: _Lane) -> tuple[_Lane, Array, Records, Array]:
        keys = jax.random.split(jax.random.fold_in(lane.key, lane.state.step), agents + 1)
        actions, memories = match.act(lane.state, lane.memories, keys[1:])
        state, memories, outcome = match.advance(keys[0], lane.state, memories, actions)
        row = jnp.where(outcome.done, lane.episode, size)  # dropped unless it ended
        masking, fault = lane.masking, jnp.bool_(False)
        if lane.state.shield and state.shield:
            masking += lane.state.shield.counts(game.env.action_mask(lane.state.env))
            fault = state.shield.fault
        played = _Lane(
            lane.episode, lane.key, state, memories, lane.returns + outcome.rewards, masking
        )
        lane = replace_if(outcome.done, played, start, lane.episode + width, *fresh)
        return (
            lane,
            row,
            record(played),
            jnp.append((actions < 0) | (actions >= game.num_actions), fault),
        )

    def step_all(carry: tuple[_Lane, Records, Array]) -> tuple[_Lane, Records, Array]:
        lanes, rows, new, wrong = jax.vmap(step)(carry[0])
        records = jax.tree.map(lambda old, x: old.at[rows].set(x, mode="drop"), carry[1], new)
        return lanes, records, carry[2] | wrong.any(axis=0)

    def unfinished(carry: tuple[_Lane, Records, Array]) -> Array:
        return (carry[0].episode < count).any()

    lanes = jax.vmap(lambda episode: start(episode, *fresh))(jnp.arange(width))
    blank = jax.tree.map(
        lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), jax.vmap(record)(lanes)
    )
    return jax.lax.while_loop(unfinished, step_all, (lanes, blank, jnp.zeros(agents + 1, bool)))[1:]
