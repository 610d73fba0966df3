"""Comparing a shield's model with the game's own step, under play that seeks violations.

Many episodes are played at once, within the masks. In each, every agent ranks its actions and takes
the best that is allowed, so it presses against whatever the shield forbids. Some agents draw a new
ranking on every step, and some hardly ever. After each step, a few of the most ordinary episodes
give way to copies of those with the rarest atoms, monitor states and masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxmarl_ltl._core.batching import distinct_rows, for_each, take
from jaxmarl_ltl._core.executables import compiled_for_one_use
from jaxmarl_ltl._core.joint_actions import joint_actions, places
from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.envs.supports import leeway
from jaxmarl_ltl.errors import ConformanceError
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.models.game_model import start_labels
from jaxmarl_ltl.shields.game_graph import GameGraph
from jaxmarl_ltl.shields.masking import Masking
from jaxmarl_ltl.shields.obligations import monitor
from jaxmarl_ltl.shields.team_models import ExactModel, TeamModel

_COPIED = 16  # one episode in so many is replaced after a step


class Effort(NamedTuple):
    steps: int  # in all, unless the team is large
    places: int  # steps times the places that are masked
    longest: int  # steps in a row


DECLARED, DERIVED = Effort(2**17, 2**21, 1024), Effort(2**14, 2**19, 128)
"""For a declared model the trial is all the evidence, and for a derived one a second opinion."""


class Recorder(Protocol):
    """Follows an episode through a model. Only `misfit` runs on the host."""

    def begin(self, state: Any) -> Any: ...
    def follow(self, carry: Any, actions: Array, state: Any, outcome: Outcome) -> tuple[Any, Any]:
        """What to carry on, and a record of the step."""

    def misfit(self, records: Any) -> str | None:
        """How the stacked records contradict the model, if they do."""


class _Episode(NamedTuple):
    state: Any
    carries: list[Any]  # of the recorders
    over: Bool[Array, ""]  # it has ended, or a budget has paid for its violation


def try_out(
    env: Environment,
    masks: Masking,
    safety: Sequence[str],
    recorders: Sequence[Recorder],
    hook: str | None,
) -> int:
    """Raise if play under any profile meets a fault, or a step that a recorder finds wrong. Gives
    the number of steps that it saw. `hook` is the method that declares the model, if one does."""
    game = Game(env, safety=safety, shield=masks, safety_automata=tuple(map(monitor, safety)))
    effort = DECLARED if hook else DERIVED
    length = int(np.clip(env.horizon, 32, effort.longest))
    count = max(min(effort.steps, effort.places // masks.places) // length, masks.num_profiles, 16)
    counted, faults, records = _play(game, recorders, count, length)

    problems = [own.misfit(take(x, counted)) for own, x in zip(recorders, records, strict=True)]
    problems += ["play met a fault or a violation"] * bool(faults[counted].any())
    for problem in filter(None, problems):
        subject = f"its `{hook}`" if hook else "the model that was derived from it"
        raise ConformanceError.of(
            f"{subject} does not cover its rules. Under a shield built on it, {problem}"
        )
    return int(counted.sum())


def _play(game: Game, recorders: Sequence[Recorder], count: int, length: int) -> Any:
    """For each step of each episode: whether it counts, whether it faulted, and its records."""
    masks, random = game.shield, np.random.default_rng(0)
    assert masks is not None

    def start(key: Array, profile: Array) -> _Episode:
        state: Any = game.start(jax.random.wrap_key_data(key), profile)
        carries = [own.begin(state.env) for own in recorders]
        return _Episode(state, carries, masks.paid(state.shield.memory))

    def step(key: Array, episode: _Episode, actions: Array) -> Any:
        state: Any
        state, outcome = game.advance(jax.random.wrap_key_data(key), episode.state, actions)
        pairs = zip(recorders, episode.carries, strict=True)
        seen = [own.follow(carry, actions, state.env, outcome) for own, carry in pairs]
        over = outcome.done | masks.paid(state.shield.memory)
        return _Episode(state, [x for x, _ in seen], over), outcome.labels, [x for _, x in seen]

    words = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape

    def keys(count: int) -> np.ndarray:
        return random.integers(2**32, size=(count, *words), dtype=np.uint32)

    profiles = np.arange(4 * count, dtype=np.int32) % masks.num_profiles
    starts = for_each(start, keys(4 * count), profiles)
    step_all = compiled_for_one_use(jax.vmap(step))
    episodes, seekers, log = take(starts, slice(count)), _Seekers(game, count, random), []
    for _ in range(length):
        actions = seekers.act(episodes.state.shield)
        after, labels, records = jax.device_get(step_all(keys(count), episodes, actions))
        log.append((~episodes.over, after.state.shield.fault, records))
        sources = seekers.survivors(after.state, labels)
        fresh = count + random.integers(len(profiles), size=count)
        episodes = _among(after, starts, np.where(after.over[sources], fresh, sources))
    return jax.tree.map(lambda *steps: np.stack(steps), *log)


def _among(first: Any, second: Any, rows: np.ndarray) -> Any:
    def pick(*parts: Any) -> Any:  # NumPy cannot hold a state's random keys
        return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)[rows]

    return jax.tree.map(pick, first, second)


class _Seekers:
    """The agents of all the episodes. They are on the host, so only the game is compiled."""

    def __init__(self, game: Game, count: int, random: np.random.Generator) -> None:
        self._random, self._sizes = random, (game.num_agents, game.num_actions)
        self._ranks = random.random((count, *self._sizes), np.float32)
        self._fickleness = 2 ** -random.uniform(0, 8, (count, game.num_agents)).round()
        self._counts: Any = 0.0

    def act(self, shield: Any) -> Int[np.ndarray, "episodes agents"]:
        anew = self._random.random(self._fickleness.shape) < self._fickleness
        self._ranks[anew] = self._random.random((anew.sum(), self._sizes[1]))
        if shield.joint_mask is None:
            return (self._ranks + shield.mask).argmax(axis=2).astype(np.int32)
        parts = joint_actions(*self._sizes)
        ranks = self._ranks[:, np.arange(parts.shape[1]), parts].mean(axis=2)
        return parts[(ranks + shield.joint_mask).argmax(axis=1)].astype(np.int32)

    def survivors(self, state: Any, labels: np.ndarray) -> Int[np.ndarray, "episodes"]:
        """The episode that each one continues. The first half are never replaced."""
        count = len(labels)
        order, sources = self._rarity(state, labels).argsort(), np.arange(count)
        replaced = order[order >= count // 2][: count // _COPIED]
        sources[replaced] = order[-len(replaced) :]
        self._ranks = self._ranks[sources]
        return sources

    def _rarity(self, state: Any, labels: np.ndarray) -> Float[np.ndarray, "episodes"]:
        monitors = np.unpackbits(state.safety.monitors.astype(np.uint8), axis=1)
        facts = np.hstack([labels, monitors, state.shield.mask.reshape(len(labels), -1)])
        facts = facts.astype(np.float32)
        held = facts.sum(axis=0)
        self._counts += np.stack([held, len(facts) - held])
        if_true, if_false = 1 / (1 + self._counts)
        return facts @ (if_true - if_false)


def unlikely_step(
    graph: GameGraph, before: np.ndarray, action: np.ndarray, after: np.ndarray
) -> str | None:
    """A step that was taken more often than the graph allows, if there is one.

    The number `len(graph)` stands for a state of which nothing can be said.
    """
    shape, known = (len(graph), graph.successors.shape[1], len(graph) + 1), before < len(graph)
    codes = np.ravel_multi_index([x[known] for x in (before, action, after)], shape, mode="clip")
    codes, counts = np.unique(codes, return_counts=True)
    before, action, after = np.unravel_index(codes, shape)
    leads = graph.successors[before, action] == after[:, None]
    likely = leads.any(axis=1) * 1.0
    if graph.chances is not None and len(codes):
        chances = (graph.chances[before, action] * leads).reshape(len(codes), graph.replies, -1)
        likely = chances.sum(axis=2).max(axis=1)
    _, choices = np.unique(codes // shape[2], return_inverse=True)
    tries = np.bincount(choices, counts)[choices]
    fits = (counts <= tries * likely + leeway(tries * likely)) & (likely > 0)
    # A place that no mask restrains can take an action that its model does not offer.
    fits |= ~graph.offered[before, action] | (after == len(graph))
    for i in np.flatnonzero(~fits):
        return (
            f"from the model's state {before[i]}, action {action[i]} led to {after[i]} in "
            f"{counts[i]:,} of {tries[i]:,.0f} steps, and the model gives that a chance of at "
            f"most {likely[i]:.3g}"
        )
    return None


class _Step(NamedTuple):
    before: UInt32[Array, "words"]
    actions: Int[Array, "agents"]
    after: UInt32[Array, "words"]
    labels: Bool[Array, "atoms"]
    done: Bool[Array, ""]


@dataclass(frozen=True)
class TeamRecorder:
    """Follows play through a model of the whole team."""

    view: TeamModel

    def begin(self, state: Any) -> Array:
        return self.view.key(state, start_labels(self.view.env, state), jnp.bool_(False))

    def follow(self, key: Array, actions: Array, state: Any, outcome: Outcome) -> tuple[Any, _Step]:
        after = self.view.key(state, outcome.labels, outcome.terminated)
        return after, _Step(key, actions, after, outcome.labels, outcome.done)

    def misfit(self, steps: Any) -> str | None:
        """The last step of an episode is left out, as the step limit can change it in any way."""
        graph, atoms = self.view.graph(), self.view.env.atoms
        before, after = (_states(graph, keys) for keys in (steps.before, steps.after))
        after[steps.done] = len(graph)
        known = after < len(graph)
        for atom in () if isinstance(self.view, ExactModel) else set(atoms) & set(graph.labels):
            if (graph.labels[atom][after[known]] != steps.labels[known, atoms.index(atom)]).any():
                return f"the model is wrong about '{atom}'"
        played = steps.actions @ places(*graph.sizes)
        return unlikely_step(graph, before, played, after)


def _states(graph: GameGraph, keys: np.ndarray) -> np.ndarray:
    """The state that has each key, or `len(graph)` unless there is just one."""
    firsts, groups = distinct_rows(np.concatenate([graph.keys, keys]))
    is_single = np.bincount(groups[: len(graph)], minlength=len(firsts)) == 1
    return np.where(is_single, firsts, len(graph))[groups[len(graph) :]]
