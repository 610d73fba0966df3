"""What the aids to learning change in a window's rewards, and in where episodes begin."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl.games.playable import Playable
from jaxmarl_ltl.games.rollout import Episodes, Window
from jaxmarl_ltl.learners.novelty import bonuses
from jaxmarl_ltl.learners.restarts import first_starts, redrawn
from jaxmarl_ltl.learners.settings import LearnerSettings
from jaxmarl_ltl.learners.visits import no_visits, with_window


@dataclass(frozen=True)
class Aids:
    game: Playable
    settings: LearnerSettings

    def equip(self, episodes: Episodes) -> Episodes:
        """Fresh episodes, with whatever counts and stored starts the aids keep."""
        game, share = self.game, self.settings.restarts
        if not (self.settings.novelty or share):
            return episodes
        visits = no_visits(game, take(episodes.state.env, 0), len(episodes.returns))
        stored = first_starts(game, episodes.state, share) if share else None
        return dataclasses.replace(episodes, visits=visits, stored=stored)

    def apply(
        self, episodes: Episodes, window: Window, spent: Float[Array, ""], key: PRNGKeyArray
    ) -> tuple[Episodes, Window]:
        """To the window that led to `episodes`, with that share of the budget spent."""
        rewards = window.result.rewards
        if self.settings.native_weight:
            rewards += self.settings.native_weight * window.result.native_rewards
        window = _paying(window, self.settings.shared(rewards))
        return (
            self._explore(episodes, window, spent, key) if episodes.visits else (episodes, window)
        )

    def _explore(
        self, episodes: Episodes, window: Window, spent: Array, key: PRNGKeyArray
    ) -> tuple[Episodes, Window]:
        game, settings, stored = self.game, self.settings, episodes.stored
        visits, news = with_window(episodes.visits, game, window)
        if settings.novelty:
            weight = settings.novelty * jnp.maximum(1 - spent / settings.novelty_share, 0)
            earned = game.objectives.own(bonuses(news, game.env.num_agents))
            window = _paying(window, window.result.rewards + weight * earned)
        if stored:
            # The key was the rollout's, but no split of it reaches so high an index.
            key = jax.random.fold_in(jax.random.clone(key), 2**31 - 1)
            stored = redrawn(stored, window, news, game.env.horizon, key)
        return dataclasses.replace(episodes, visits=visits, stored=stored), window


def _paying(window: Window, rewards: Float[Array, "steps envs agents"]) -> Window:
    return dataclasses.replace(window, result=dataclasses.replace(window.result, rewards=rewards))
