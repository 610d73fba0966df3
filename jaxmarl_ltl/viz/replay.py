"""Playing one episode, and keeping what a picture of each step needs."""

import functools
import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxmarl_ltl._random import Stream, stream_key
from jaxmarl_ltl.envs.registry import name_of
from jaxmarl_ltl.games import Game, GameState, Policy
from jaxmarl_ltl.games.policy import act_together, fresh_carries
from jaxmarl_ltl.reference import make_reference
from jaxmarl_ltl.reference.players import scripted_actions
from jaxmarl_ltl.reference.worlds import read_world

Players = Callable[[GameState, PRNGKeyArray], Any]
"""Gives the joint action. It runs on the host, so it may keep memory of its own."""


@dataclass(frozen=True)
class Moment:
    frame: np.ndarray
    atoms: tuple[str, ...]  # true on the step that led here
    monitors: tuple[int, ...]


@dataclass(frozen=True)
class Replay:
    game: Game
    legend: dict[str, np.ndarray]
    moments: list[Moment]  # the first is the start
    finished: bool


def record(game: Game, players: Players, seed: int, steps: int) -> Replay:
    """One episode, cut short after `steps` steps."""
    reset_key, key = jax.random.split(stream_key(seed, Stream.REPLAY))
    state, frame = jax.jit(lambda key: game.reset(key)[0])(reset_key), jax.jit(game.env.frame)
    advance = jax.jit(game.advance)

    def moment(atoms: Sequence[str]) -> Moment:
        return Moment(np.asarray(frame(state.env)), tuple(atoms), tuple(state.monitors.tolist()))

    # JAX sorts a plain dictionary, and the legend has an order of its own.
    legend = jax.device_get(jax.jit(lambda state: OrderedDict(game.env.legend(state)))(state.env))
    moments, finished = [moment(())], False
    while not finished and len(moments) <= steps:
        key, act_key, step_key = jax.random.split(key, 3)
        state, outcome = advance(step_key, state, np.asarray(players(state, act_key), np.int32))
        moments.append(moment(list(itertools.compress(game.env.atoms, outcome.labels.tolist()))))
        finished = bool(outcome.done)
    return Replay(game, legend, moments, finished)


def policy_players(game: Game, profile: Sequence[Policy]) -> Players:
    act, carries = jax.jit(functools.partial(act_together, game)), fresh_carries(profile)

    def players(state: GameState, key: PRNGKeyArray) -> Array:
        nonlocal carries
        actions, carries = act(profile, carries, state, jax.random.split(key, len(profile)))
        return actions

    return players


def scripted_players(game: Game, seed: int) -> Players:
    """The goal-directed players of the reference games."""
    name, rng = name_of(game.env), random.Random(seed)
    scalar = make_reference(game.env)

    def players(state: GameState, key: PRNGKeyArray) -> list[int]:
        scalar.world = read_world(name, game.env, jax.device_get(state.env))
        return scripted_actions(name, scalar, rng)

    return players
