"""Leading a learner along the ways that a search has found.

Guidance has two parts, which fade one after the other. At first each step pays its change in the
search's values, under a short discount. Those values can mislead where no pattern describes the
game well, so they fade early. Payment for the monitor's progress, and episodes that begin in the
search's states, last longer. The end of training is the game's own.

Where the search has no values to trust, the environment's own reward is paid as a hint beside
progress, if the two go together.
"""

import dataclasses
import functools
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.executables import FOR_ONE_USE, Executable
from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl._core.random import indexed_keys, uniforms
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.games.rollout import Collected, Episodes, Figures, StoredStarts, Window
from jaxmarl_ltl.games.timestep import GameState, Playable
from jaxmarl_ltl.learners.experience import StepBudget
from jaxmarl_ltl.learners.guidance.cells import Cells
from jaxmarl_ltl.learners.guidance.search import Findings, Search
from jaxmarl_ltl.learners.guidance.values import Moves

FURTHEST = "furthest_progress"  # in the curves of a guided run, the most that any step has had

# The shares of training between which each part fades, what it pays, and what it discounts by.
_VALUES_FADE, _VALUES_PAY, _VALUES_DISCOUNT = (0.2, 0.35), 7.0, 0.15
_PROGRESS_FADE, _PROGRESS_PAY, _PROGRESS_DISCOUNT = (0.5, 0.85), 3.0, 0.02
_RESTARTS = 0.25  # of the environments
_DOOMED = 0.1  # a value this far below the monitor's progress means that a loss is coming
_LOSS = 0.003  # its cost is slight, lest agents learn to stand still
_WIN = 0.1  # paid while a verdict is the wanted one, and taken back by a loss

# Random play decides whether guidance is needed.
PROBE_EPISODES = 128
ENOUGH_WINS = 7  # for each agent, which is about one episode in twenty
_LONGEST = 2000  # steps. An episode that goes on is judged as it stands.

_Probe = tuple[GameState, Bool[Array, "episodes"], Bool[Array, "episodes agents"], Array]


@dataclass(frozen=True)
class Guide:
    """The aid that searches for ways to satisfy the formulas, and leads the learner along them.

    With `guidance="auto"` it is on if some agent wins under about one episode in twenty by chance.
    It also chooses where some episodes begin, unless `restarts` does or a shield forbids it.
    """

    game: Playable
    _: KW_ONLY
    guidance: Literal["auto", "on", "off"] = "auto"
    """Whether to search for ways to satisfy the formula, and then lead the learner along them. With
    `auto`, guidance is used if some agent succeeds in fewer than 7 of 128 episodes of random play,
    unless the task pays a handcrafted reward or has a reward machine."""
    restarts: float

    adds_reward: ClassVar[bool] = True

    @property
    def is_on(self) -> bool:
        return self.guidance == "on"

    def settled(self) -> Literal["on", "off"]:
        """What `guidance` means in this game. A game of some seats is judged by its `whole`."""
        game = self.game
        if self.is_on:
            game.objectives.require("Guidance")
        if self.guidance != "auto":
            return self.guidance
        pays_formulas = game.options.reward_mode != "handcrafted"
        whole: Any = getattr(game, "whole", game)
        return "on" if pays_formulas and _wins_are_rare(whole) else "off"

    def equip(self, episodes: Episodes, key: PRNGKeyArray, budget: StepBudget) -> Episodes:
        """Fresh episodes, with the findings of a search that takes its part of the budget."""
        search_key, draw_key = jax.random.split(key)
        episodes = episodes.keeping(guide=self._search.run(search_key, budget.search_steps))
        if self._chooses_starts:
            episodes = dataclasses.replace(episodes, stored=StoredStarts.of(episodes, _RESTARTS))
        return self._redrawn(episodes, draw_key, jnp.float32(1))

    def apply(self, collected: Collected, spent: Float[Array, ""], key: PRNGKeyArray) -> Collected:
        """Learn from the window, and add to its rewards."""
        episodes, window, totals = collected
        early, late = _left(_VALUES_FADE, spent), _left(_PROGRESS_FADE, spent)
        found, moves = self._search.absorb(episodes.aids["guide"], window)
        is_valued = found.values.trusted.any(axis=1)
        early *= is_valued.any()
        gain = self._gain(found, window, moves, early * is_valued)
        scale = ~is_valued * found.agreement.scale
        hint = jnp.where(scale > 0, scale * window.result.native_rewards, 0)
        paid = (_VALUES_PAY * early + _PROGRESS_PAY * late) * (gain + hint)
        discount = (1 - _VALUES_DISCOUNT * early) * (1 - _PROGRESS_DISCOUNT * late)
        result = dataclasses.replace(
            window.result,
            rewards=window.result.rewards + paid,
            discount=window.result.discount * discount,
        )
        totals = totals.plus(found.incidents)  # those of the search count once
        found = dataclasses.replace(found, incidents=jax.tree.map(jnp.zeros_like, found.incidents))
        episodes = self._redrawn(episodes.keeping(guide=found), key, late)
        return Collected(
            episodes, dataclasses.replace(window, result=result, guidance=paid), totals
        )

    def figures(self, episodes: Episodes) -> Figures:
        return {FURTHEST: episodes.aids["guide"].furthest}

    def _gain(self, found: Findings, window: Window, moves: Moves, trust: Array) -> Array:
        """Each step's change in potential, which is progress, moved towards the value by `trust`.

        Nothing is taken back when an episode runs out of time.
        """
        objectives = self.game.objectives

        def judged(state: GameState, cells: Array) -> tuple[Array, Array, Bool[Array, "players"]]:
            progress = objectives.progress(state.monitors)
            ahead = found.values.of(self._search.cells, cells) - progress
            ahead *= trust * ~objectives.settled(state.monitors)
            bonus = _WIN * objectives.winning(state.monitors)
            return bonus, progress + ahead + bonus, (progress == 0) | (ahead < -_DOOMED)

        bonus, old, was_lost = jax.vmap(jax.vmap(judged))(window.state, moves.before)
        _, new, is_lost = jax.vmap(jax.vmap(judged))(window.final, moves.after)
        return ~was_lost * jnp.where(is_lost, -_LOSS - bonus, new - old)

    def _redrawn(self, episodes: Episodes, key: PRNGKeyArray, chance: Array) -> Episodes:
        """Each environment that restarts takes a new state of the archive, with that chance."""
        if not (self._chooses_starts and episodes.stored):
            return episodes
        (draw_key, pause_key), archive = jax.random.split(key), episodes.aids["guide"].archive
        envs = len(episodes.length)
        stored = dataclasses.replace(
            episodes.stored,
            state=take(archive.states, archive.draw(draw_key, envs)),
            paused=(uniforms(pause_key, (envs,)) >= chance) | archive.is_empty,
        )
        return dataclasses.replace(episodes, stored=stored)

    @property
    def _chooses_starts(self) -> bool:
        return not (self.restarts or (self.game.shield and self.game.shield.risk))

    @cached_property
    def _search(self) -> Search:
        return Search(self.game, Cells(self.game), getattr(self.game, "moving", True))


def _left(fade: tuple[float, float], spent: Array) -> Float[Array, ""]:
    return jnp.float32(jnp.clip((fade[1] - spent) / (fade[1] - fade[0]), 0, 1))


@functools.lru_cache(maxsize=32)
def _wins_are_rare(game: Game) -> bool:
    """Whether random play seldom wins for some agent.

    The episodes are always the same ones, and stop as soon as every agent has enough wins.
    """
    objectives = game.objectives

    def step_one(state: GameState, key: Array) -> tuple[GameState, Array]:
        action_key, step_key = jax.random.split(key)
        actions = game.joint_action_space.sample(action_key, game.action_mask(state))
        state, outcome = game.advance(step_key, state, actions)
        return state, outcome.done

    def step(probe: _Probe) -> _Probe:
        states, over, won, steps = probe
        keys = indexed_keys(jax.random.key(steps + 1), PROBE_EPISODES)
        states, done = jax.vmap(step_one)(states, keys)
        done |= steps + 1 == _LONGEST
        decided = done[:, None] | jax.vmap(objectives.settled)(states.monitors)
        won |= ~over[:, None] & decided & (jax.vmap(objectives.winning)(states.monitors) > 0)
        return states, over | decided.all(axis=1), won, steps + 1

    def too_few(probe: _Probe) -> Array:
        return probe[2].sum(axis=0).min() < ENOUGH_WINS

    def play() -> Array:
        states = jax.vmap(game.start)(indexed_keys(jax.random.key(0), PROBE_EPISODES))
        nobody = jnp.zeros((PROBE_EPISODES, game.num_agents), bool)
        first = states, nobody[:, 0], nobody, jnp.int32(0)
        return too_few(jax.lax.while_loop(lambda x: too_few(x) & ~x[1].all(), step, first))

    with tracing_for(jax.default_backend()), jax.core.eval_context():  # also inside another trace
        return bool(Executable(jax.jit(play).trace(), compiler_options=FOR_ONE_USE)())
