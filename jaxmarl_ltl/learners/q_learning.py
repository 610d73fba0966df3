"""Deep Q-learning from replay, with PR2's head and counterfactual replay as options."""

import dataclasses
import functools
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._random import indexed_keys
from jaxmarl_ltl.games import Game, GameState, Observation, Policy
from jaxmarl_ltl.games.rollout import Episodes, Totals, collect
from jaxmarl_ltl.learners import q_targets
from jaxmarl_ltl.learners.counterfactual import check_relabelling, draw_starts, relabel
from jaxmarl_ltl.learners.descent import Descent
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.heads import Head, pr2_head
from jaxmarl_ltl.learners.learner import Figures, Learner, Metrics, TrainingState, as_key_data
from jaxmarl_ltl.learners.networks import Memory, Team
from jaxmarl_ltl.learners.policies import own_network
from jaxmarl_ltl.learners.replay import Replay, Stored
from jaxmarl_ltl.learners.settings import QSettings


@struct.dataclass
class QState(TrainingState):
    optimiser: Any
    target_params: Any
    replay: Stored

    env_axes: ClassVar[dict[str, int]] = {"episodes": 0, "replay": 1}


@dataclass(frozen=True)
class IQL(Learner):
    """Each agent runs double Q-learning on its own observation and reward."""

    game: Game
    settings: QSettings = dataclasses.field(default_factory=QSettings)
    steps: int = 1_000_000
    _: KW_ONLY
    pr2: bool = False
    counterfactual: bool = False

    def __post_init__(self) -> None:
        self._check_encoder()
        if self.counterfactual:
            check_relabelling(self.game)
        _ = self._head  # refuses too many joint actions now

    def with_networks(self, state: QState, networks: Any) -> QState:
        return dataclasses.replace(state, params=networks, target_params=networks)

    def _init(self, key: PRNGKeyArray) -> QState:
        network_key, reset_key, training_key = jax.random.split(key, 3)
        memory = self._networks.blank_memory(self.budget.num_envs)
        episodes = self._start_episodes(reset_key, memory)
        obs = self._inputs(self._first_observation(episodes))
        params = self._networks.init(self._agent_keys(network_key), obs)
        key_data, chances = as_key_data(training_key), jnp.ones(self.game.num_agents)
        _, example, _, _ = jax.eval_shape(self._play, params, episodes, chances, key_data)
        return QState(
            params,
            episodes,
            key_data,
            jnp.int32(0),
            self._descent.init(params),
            jax.tree.map(jnp.copy, params),
            self._replay.empty(example),
        )

    def _update(self, state: QState, learns: Bool[Array, "agents"]) -> tuple[QState, Metrics]:
        rollout_key, learning_key = state.update_keys(2)
        epsilon = learns * q_targets.epsilon(self.settings, self.budget, state.updates)
        episodes, new, totals, logged = self._play(
            state.params, state.episodes, epsilon, rollout_key
        )
        state, losses = self._learn(state, new, totals, learning_key, learns)
        state = dataclasses.replace(state, episodes=episodes, updates=state.updates + 1)
        return state, Metrics(totals, losses | logged | {"epsilon": epsilon})

    def _learn(
        self,
        state: QState,
        new: Experience,
        totals: Totals,
        key: PRNGKeyArray,
        learns: Bool[Array, "agents"],
    ) -> tuple[QState, Figures]:
        """Take in a new window. The state's `episodes` and `updates` are from before it."""
        settings, updates, targets = self.settings, state.updates + 1, state.target_params
        replay = self._replay.add(state.replay, new, state.updates)
        warm_up = min(-(-settings.learning_starts // self.budget.steps_per_update), 2**31 - 1)
        learns &= self._replay.ready(updates) & (updates >= warm_up)

        def loss(params: Any, key: PRNGKeyArray) -> tuple[Array, Figures]:
            return self._loss(params, targets, *self._draw(replay, updates, key))

        keys, rate = indexed_keys(key, settings.gradient_steps), self.learning_rate(state.updates)
        state, losses = self._descent.run(state, loss, keys, rate, learns)
        follow = settings.target_rate * (updates % settings.target_period == 0)
        followed = optax.incremental_update(state.params, targets, follow)
        return dataclasses.replace(state, target_params=followed, replay=replay), losses

    def _policy(self, params: Any, agent: int) -> Policy:
        """Greedy among the allowed actions."""
        return own_network(self._networks, params, agent, self._head)

    def _play(
        self, params: Any, episodes: Episodes, epsilon: Float[Array, "agents"], key: PRNGKeyArray
    ) -> tuple[Episodes, Experience, Totals, dict[str, Array]]:
        def act(memory: Memory, state: GameState, key: PRNGKeyArray) -> tuple[Array, Memory, Any]:
            obs, mask = self._inputs(self.game.observe(state)), self.game.action_mask(state)
            outputs, memory = self._networks.apply(params, memory, obs)
            strategies, logged = self._head.choose(outputs, mask)
            return q_targets.explore(key, strategies, mask, epsilon), memory, logged

        episodes, window, totals = collect(self.game, act, episodes, key, self.budget.rollout_steps)
        logged = jax.tree.map(lambda x: x.mean(axis=(0, 1)), window.recorded)
        return (
            episodes,
            Experience.of(self.game, window, self.settings.reward_scale),
            totals,
            logged,
        )

    def _draw(
        self, replay: Stored, updates: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Experience, Bool[Array, "windows"]]:
        """A batch, burn-in included, and which of its windows are counterfactual."""
        sample_key, share_key, start_key = jax.random.split(key, 3)
        count = self.settings.batch_windows
        batch = self._replay.sample(replay, updates, sample_key, count)
        if not self.counterfactual:
            return batch, jnp.zeros(count, bool)
        chosen = jax.random.bernoulli(share_key, self.settings.counterfactual_share, (count,))
        [drawn], _ = draw_starts(self.game, start_key, 1, count)
        first = jnp.where(chosen[:, None], drawn, batch.monitors[0])
        relabelled = relabel(self.game, batch, first, self.settings.reward_scale)
        return relabelled, (first != batch.monitors[0]).any(axis=1)

    def _loss(
        self, params: Any, target_params: Any, batch: Experience, relabelled: Array
    ) -> tuple[Array, Figures]:
        """The sum of the agents' losses, which share no parameter, and each one's parts."""
        head, burn_in = self._head, self._burn_in
        batch = dataclasses.replace(
            batch, obs=self._inputs(batch.obs), final_obs=self._inputs(batch.final_obs)
        )
        before, batch = batch.split(burn_in)
        read = functools.partial(self._read, before, batch)
        outputs, online_next = read(params)
        _, target_next = read(target_params)
        chooser = jax.lax.stop_gradient(online_next) if head.double else target_next
        strategies = head.strategies(chooser, batch.next_mask)
        figures = self._errors(batch, outputs, strategies, target_next, relabelled)
        return figures["loss"].sum(), figures

    def _errors(
        self,
        batch: Experience,
        outputs: Array,
        next_strategies: Array,
        next_outputs: Array,
        relabelled: Array,
    ) -> Figures:
        targets = self._targets(batch, next_strategies, next_outputs, relabelled)
        return self._regression(outputs, batch.actions, targets)

    def _regression(self, outputs: Array, actions: Array, targets: Array) -> Figures:
        q = self._head.taken(outputs, actions)
        loss = ((q - targets) ** 2 + self._head.model_loss(outputs, actions)).mean(axis=(0, 1))
        return {"loss": loss, "q": q.mean(axis=(0, 1))}

    def _read(self, before: Experience, batch: Experience, params: Any) -> tuple[Array, Array]:
        memory = self._networks.blank_memory(batch.done.shape[1])
        if self._burn_in:
            fixed = jax.lax.stop_gradient(params)
            _, memories = self._networks.apply(fixed, memory, before.obs, before.starts)
            memory = jax.tree.map(lambda x: x[-1], memories)
        return batch.read(self._networks, params, memory)[:2]

    def _targets(
        self,
        batch: Experience,
        next_strategies: Array,
        next_outputs: Array,
        relabelled: Array,
        return_range: tuple[float, float] | None = None,
    ) -> Float[Array, "steps windows agents"]:
        """`return_range` is that of the batch's rewards, if they are not each agent's own."""
        settings = self.settings
        limits = q_targets.limits(settings, return_range or self._return_range)
        next_values = self._head.values(next_outputs, next_strategies).clip(*limits)
        # Relabelled steps were chosen for another monitor state, so their traces are always cut.
        # The last step's trace is never used, so it does not matter that the roll wraps around.
        on_policy = self._head.follows(next_strategies, jnp.roll(batch.actions, -1, axis=0))
        cut = batch.done[..., None] | (~on_policy & (settings.cut_traces | relabelled[:, None]))
        discounts = settings.gamma * batch.discount[..., None]
        traces = jnp.where(cut, 0, settings.q_lambda)
        return q_targets.lambda_returns(batch.rewards, next_values, discounts, traces).clip(*limits)

    def _inputs(self, obs: Observation) -> Observation:
        """What the networks read of the agents' observations."""
        return obs

    @cached_property
    def _head(self) -> Head:
        if self.pr2:
            return pr2_head(self.game, self.settings)
        return Head(self.game.num_agents, self.game.num_actions)

    @property
    def _networks(self) -> Team:
        return self._team(self._head.size, self._output_gain)

    @property
    def _output_gain(self) -> float:
        return 1.0 if self.settings.recurrent else 0.01

    @property
    def _burn_in(self) -> int:
        return self.settings.burn_in * self.settings.recurrent

    @property
    def _replay(self) -> Replay:
        span = self._burn_in + self.settings.window_steps
        return Replay(self.game, self.budget, self.settings.replay_steps, span, self.counterfactual)

    @property
    def _descent(self) -> Descent:
        return Descent(self.settings, epsilon=1e-8)
