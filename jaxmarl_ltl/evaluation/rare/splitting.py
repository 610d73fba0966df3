"""One run of multilevel splitting: many episodes in step, of which the promising ones are copied.

Each episode has a weight, and the weights begin as equal parts of 1. Before every step, a score
says what share of the next step each episode deserves. An episode is then copied or dropped at
random, and its weight is divided by the number of copies that it could expect. So whatever the
score is, the weights of the episodes that show an event sum to an unbiased estimate of its chance.
Without a score nothing is copied, which is plain sampling.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import lookup, take, with_dtype_of
from jaxmarl_ltl._core.executables import inlined
from jaxmarl_ltl._core.platforms import bounded_while, tracing_on
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.evaluation.episodes import take_step
from jaxmarl_ltl.evaluation.events import Event
from jaxmarl_ltl.evaluation.play import BLOCK, check_mistakes, mistakes
from jaxmarl_ltl.evaluation.rare.scores import Examples, Score, Situation
from jaxmarl_ltl.games.policy import Match
from jaxmarl_ltl.games.specs import longest_trace

MOST_EPISODES = 2**16  # side by side, so that an episode's number fits in half a word

_LONGEST = 50_000  # steps of an episode
_TICKS = 2**30  # into which the shares are rounded, so that copying is exact in whole numbers
_EXAMPLE_EVERY = 8  # episodes
_POOLING = 0.3  # how much of an example's chance comes from cells coarser than its own state


class _Lessons(NamedTuple):
    """What a score said before a step. `inputs` are those of some of the copies."""

    log_chances: Float[Array, "episodes"]
    cells: Int[Array, "episodes partitions"]
    inputs: Float[Array, "examples inputs"]


class _Step(NamedTuple):
    """What each of the episodes that took a step was a copy of, and what became of it."""

    parents: Int[Array, "episodes"]
    weights: Float[Array, "episodes"]
    shows: Bool[Array, "episodes"]  # the event, which this step decided
    lessons: _Lessons | None


@dataclass(frozen=True)
class Repetition:
    """The steps of one run, as host arrays."""

    key: PRNGKeyArray
    steps: list[_Step]
    hits: int
    """How many episodes showed the event."""
    estimate: float

    @property
    def cost(self) -> int:
        """In steps of the game."""
        return len(self.steps) * len(self.steps[0].weights)

    def endings(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each length at which some episodes showed the event, with their numbers."""
        each = (np.flatnonzero(step.shows) for step in self.steps)
        return ((length, numbers) for length, numbers in enumerate(each, 1) if len(numbers))

    def keys_of(self, length: int, number: int) -> tuple[PRNGKeyArray, Iterator[PRNGKeyArray]]:
        """The keys of the start and of the steps of such an episode, by way of its ancestors."""
        line = [number]
        for step in reversed(self.steps[:length]):
            line.append(int(step.parents[line[-1]]))
        keys = (_key_of(self.key, *place) for place in enumerate(reversed(line)))
        return next(keys), keys

    def examples(self) -> Examples:
        """Some of the situations that were met, each with an estimate of its chance of the event.

        This is backward induction over the run's own steps. A situation is worth the mean of what
        its copies led to. Most have few copies or none, so the score's own guess is the starting
        point, and it is rescaled in each cell, from coarse to fine, to agree with that mean.
        """
        parts, later = [], np.zeros(len(self.steps[0].weights))
        for parents, weights, shows, lessons in reversed(self.steps):
            assert lessons is not None
            reached = weights * np.where(shows, 1, later)
            guess = np.exp(np.clip(lessons.log_chances, -80, 80, dtype=float))
            for own in lessons.cells.T:
                found = np.bincount(own[parents], reached, size := own.max() + 1)[own]
                expected = np.bincount(own[parents], weights * guess[parents], size)[own]
                coarser = guess
                guess = guess * np.divide(found, expected, np.ones(len(own)), where=expected > 0)
            later = np.minimum(guess + _POOLING * (coarser - guess), 1) * (own > 0)
            kept = weights[::_EXAMPLE_EVERY] > 0
            inputs, chances = np.asarray(lessons.inputs), later[parents[::_EXAMPLE_EVERY]]
            parts.append(Examples(inputs[kept], chances[kept]))
        return Examples.joined(parts)


class _Block(NamedTuple):
    """Some consecutive steps, and the episodes as they stand after them."""

    situations: Situation
    weights: Float[Array, "episodes"]
    steps: _Step  # stacked, of which the first `taken` are real
    taken: Int[Array, ""]
    wrong: Bool[Array, "kinds"]  # any `mistakes`


def split(
    match: Match, event: Event, score: Score | None, key: PRNGKeyArray, episodes: int
) -> Repetition:
    """Play that many episodes side by side, until all of them are decided."""
    steps, hits, estimate = list[_Step](), 0, 0.0
    with tracing_on(None):
        situations = start(match, event, key, episodes)
        weights = np.full(episodes, 1 / episodes, np.float32)
        while weights.any():
            situations, *rest = _play(match, event, score, key, situations, weights, len(steps))
            weights, block, taken, wrong = jax.device_get(rest)
            check_mistakes(match.game.unwrapped, wrong)
            steps += [take(block, row) for row in range(taken)]
            if len(steps) > _LONGEST:
                raise UserError(
                    f"An episode was still undecided after {_LONGEST:,} steps, which is the limit "
                    "of a search. Give the game a shorter horizon."
                )
            shown = block.weights[block.shows]
            hits, estimate = hits + len(shown), estimate + float(shown.sum(dtype=float))
    return Repetition(key, steps, hits, estimate)


@jax.jit
def _key_of(key: PRNGKeyArray, time: ArrayLike, number: ArrayLike) -> PRNGKeyArray:
    """The key of one episode's start, at time 0, or of one of its steps."""
    return jax.random.fold_in(jax.random.fold_in(key, time), number)


def _keys_at(key: PRNGKeyArray, time: ArrayLike, count: int) -> PRNGKeyArray:
    return jax.vmap(_key_of, (None, None, 0))(key, time, jnp.arange(count))


@partial(jax.jit, static_argnums=(1, 3))
def start(match: Match, event: Event, key: PRNGKeyArray, episodes: int) -> Situation:
    def one(key: PRNGKeyArray) -> Situation:
        state, memories = match.start(key)
        labels = event.start_labels(state)
        return Situation(state, memories, event.start(labels), labels)

    situations = jax.vmap(one)(_keys_at(key, 0, episodes))
    return jax.tree.map(lambda x: with_dtype_of(x, x), situations)  # no longer weakly typed


@partial(jax.jit, static_argnums=1)
def _play(
    match: Match,
    event: Event,
    score: Score | None,
    key: PRNGKeyArray,
    situations: Situation,
    weights: Float[Array, "episodes"],
    first: ArrayLike,
) -> _Block:
    """A block of steps, after the `first` that have been taken."""
    game, count = match.game.unwrapped, len(weights)

    def step_one(before: Situation, key: PRNGKeyArray) -> tuple[Situation, Array, Array, Array]:
        (_, actions, state, outcome), memories = take_step(match, *before[:2], key)
        monitors = event.monitors.step(before.monitors, outcome.labels)
        is_over = outcome.done | event.is_decided(monitors)
        shows = is_over & event.occurs(monitors)
        # A shield that fails to prevent a violation faults, and that episode is the one to show.
        fault = state.shield.fault & ~shows if state.shield else False
        wrong = mistakes(game, jnp.asarray(actions), fault, outcome)
        return Situation(state, memories, monitors, outcome.labels), is_over, shows, wrong

    @inlined
    def step(situations: Situation, weights: Array, time: Array) -> _Block:
        parents, lessons = jnp.arange(count), None
        if score is not None:
            shares, inputs, log_chances, cells = score.allocate(situations, weights)
            cells = (cells + 1) * (weights > 0)[:, None]  # cell 0 holds those that are over
            parents, weights = _resample(_key_of(key, time, count), shares, weights)
            situations = take(situations, parents)
            lessons = _Lessons(log_chances, cells, inputs[parents[::_EXAMPLE_EVERY]])
        after, is_over, shows, wrong = jax.vmap(step_one)(situations, _keys_at(key, time, count))
        record = _Step(parents, weights, shows & (weights > 0), lessons)
        wrong = (wrong & (weights > 0)[:, None]).any(axis=0)
        return _Block(after, weights * ~is_over, record, jnp.int32(1), wrong)

    def extended(block: _Block) -> _Block:
        one = step(block.situations, block.weights, first + block.taken + 1)
        steps = jax.tree.map(lambda rows, x: rows.at[block.taken].set(x), block.steps, one.steps)
        return one._replace(steps=steps, taken=block.taken + 1, wrong=block.wrong | one.wrong)

    size = min(BLOCK, longest_trace(game.env))
    like = jax.eval_shape(step, situations, weights, jnp.int32(0))
    blank = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), like.steps)
    empty = _Block(situations, weights, blank, jnp.int32(0), jnp.zeros(like.wrong.shape, bool))
    return bounded_while(lambda block: block.weights.any(), extended, empty, size)


def _resample(
    key: PRNGKeyArray, shares: Float[Array, "episodes"], weights: Float[Array, "episodes"]
) -> tuple[Int[Array, "episodes"], Float[Array, "episodes"]]:
    """Systematic resampling: the episode that each new one copies, and the new weights.

    The episodes lie in a row, each as long as its share, and copies are taken at even intervals.
    They are ordered by their new weights, so that one which is dropped is made up for by a similar
    one. Every episode that has any weight has some chance.
    """
    count, numbers = len(weights), jnp.arange(len(weights))
    shares = jnp.nan_to_num(shares / shares.sum())
    ticks = jnp.maximum((shares * _TICKS).astype(jnp.int32), 1) * (weights > 0)
    stride = jnp.maximum(-(-ticks.sum() // count), 1)
    copied = weights * (stride / jnp.maximum(ticks, 1))
    ranks = jax.lax.bitcast_convert_type(copied, jnp.int32) & -MOST_EPISODES
    order = jax.lax.sort(ranks | numbers, is_stable=False) & (MOST_EPISODES - 1)
    ends = jnp.cumsum(lookup(ticks, order)) - jax.random.randint(key, (), 0, stride)
    places = jnp.cumsum(jnp.zeros(count, jnp.int32).at[-(-ends // stride)].add(1, mode="drop"))
    parents = lookup(order, places)
    return parents, lookup(copied, parents) * (places < count)
