"""Independent PPO, with PR2's critic, a central critic and counterfactual replay as options."""

import dataclasses
import functools
import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._batching import take
from jaxmarl_ltl._random import categorical
from jaxmarl_ltl.games import Game, GameState, Observation, Policy
from jaxmarl_ltl.games.central import global_views
from jaxmarl_ltl.games.rollout import Totals, Window, collect
from jaxmarl_ltl.learners import ppo_losses
from jaxmarl_ltl.learners.counterfactual import check_relabelling, with_variants
from jaxmarl_ltl.learners.critics import Estimates, JointCritic, StateCritic
from jaxmarl_ltl.learners.descent import Descent, as_streams, minibatches, select
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.heads import pr2_head
from jaxmarl_ltl.learners.learner import Figures, Learner, Metrics, TrainingState, as_key_data
from jaxmarl_ltl.learners.networks import Memory, Team, masked_log_softmax, of_action
from jaxmarl_ltl.learners.policies import own_network
from jaxmarl_ltl.learners.settings import PPOSettings


@struct.dataclass
class PPOState(TrainingState):
    """`params` has an "actor" and a "critic". The actor's memory is in `episodes`."""

    optimiser: Any
    critic_memory: Memory
    constraint: Any = None  # a constrained learner's

    env_axes: ClassVar[dict[str, int]] = {"episodes": 0, "critic_memory": 0}


@struct.dataclass
class Samples:
    """What the losses read, with leading axes [steps, streams]."""

    obs: Observation
    global_obs: Observation | None  # for a central critic
    mask: Array
    actions: Array
    starts: Array
    memories: tuple[Memory, Memory]  # the actor's and the critic's, at the first step alone
    log_probabilities: Array
    estimates: Estimates
    actor_weights: Array
    critic_weights: Array


@dataclass(frozen=True)
class IPPO(Learner):
    """Each agent runs PPO on its own observation and reward, for `steps` joint steps.

    With `central_critic` this is MAPPO: each agent's own critic reads the global state.
    """

    game: Game
    settings: PPOSettings = dataclasses.field(default_factory=PPOSettings)
    steps: int = 1_000_000
    _: KW_ONLY
    pr2: bool = False
    counterfactual: bool = False
    central_critic: bool = False

    def __post_init__(self) -> None:
        self._check_encoder()
        if self.central_critic:
            self._check_plain("A central critic", "counterfactual")
        if self.counterfactual:
            check_relabelling(self.game)
        _ = self._judge  # refuses too many joint actions now

    def with_networks(self, state: PPOState, networks: Any) -> PPOState:
        return dataclasses.replace(state, params=state.params | {"actor": networks})

    def entropy_weight(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        """The weight after that many updates."""
        first, last = self.settings.entropy_weight, self.settings.final_entropy_weight
        if last is None:
            return jnp.float32(first)
        return first * (last / first) ** self._spent(updates)

    def _init(self, key: PRNGKeyArray) -> PPOState:
        network_key, reset_key, training_key = jax.random.split(key, 3)
        envs = self.budget.num_envs
        episodes = self._start_episodes(reset_key, self._actor.blank_memory(envs))
        first = take(episodes.state, 0)
        critic_sees = self._see_all if self.central_critic else self._see
        halve = jax.vmap(lambda key: tuple(jax.random.split(key)))
        actor_keys, critic_keys = halve(self._agent_keys(network_key))
        params = {
            "actor": self._actor.init(actor_keys, self._see(first)[0]),
            "critic": self._critic.init(critic_keys, critic_sees(first)[0]),
        }
        optimiser, memory = self._descent.init(params), self._critic.blank_memory(envs)
        return PPOState(
            params, episodes, as_key_data(training_key), jnp.int32(0), optimiser, memory
        )

    def _update(self, state: PPOState, learns: Bool[Array, "agents"]) -> tuple[PPOState, Metrics]:
        rollout_key, shuffle_key, relabel_key = state.update_keys(3)
        act = functools.partial(self._act, state.params)
        episodes, window, totals = collect(
            self.game, act, state.episodes, rollout_key, self.budget.rollout_steps
        )
        state, figures = self._review(state, window, totals, learns)
        samples, critic_memory = self._samples(state, window, relabel_key)
        state, losses = self._improve(state, samples, shuffle_key, learns)
        state = dataclasses.replace(
            state, episodes=episodes, updates=state.updates + 1, critic_memory=critic_memory
        )
        return state, Metrics(totals, losses | figures)

    def _policy(self, params: Any, agent: int) -> Policy:
        """Samples from its softmax."""
        return own_network(self._actor, params["actor"], agent)

    def _see(self, state: GameState) -> tuple[Observation, Array]:
        """What the actors read, and what they may choose."""
        return self.game.observe(state), self.game.action_mask(state)

    def _see_all(self, state: GameState) -> tuple[Observation, Array]:
        return global_views(self.game, state, self._team_size), self.game.action_mask(state)

    def _act(
        self, params: Any, memory: Memory, state: GameState, key: PRNGKeyArray
    ) -> tuple[Array, Memory, Array]:
        obs, mask = self._see(state)
        logits, memory = self._actor.apply(params["actor"], memory, obs)
        log_probabilities = masked_log_softmax(logits, mask)
        actions = categorical(key, log_probabilities)
        return actions, memory, of_action(log_probabilities, actions)

    def _review(
        self, state: PPOState, window: Window, totals: Totals, learns: Bool[Array, "agents"]
    ) -> tuple[PPOState, Figures]:
        """Where a constrained learner takes stock, before anything is estimated."""
        return state, {}

    def _experience(self, state: PPOState, window: Window) -> Experience:
        return Experience.of(self.game, window, self.settings.reward_scale)

    def _samples(
        self, state: PPOState, window: Window, key: PRNGKeyArray
    ) -> tuple[Samples, Memory]:
        """The batch, and the critic's memory after it."""
        seen = self._experience(state, window)
        useful = jnp.ones(seen.actions.shape, bool)
        if self.counterfactual:
            most, scale = self.settings.counterfactuals, self.settings.reward_scale
            seen, useful = with_variants(self.game, seen, most, key, scale)
        envs = self.budget.num_envs
        copies = seen.done.shape[1] // envs
        # Relabelled streams borrow the factual memory, which is all there is.
        memories = jax.tree.map(
            lambda x: jnp.tile(x, (copies, 1, 1)), (state.episodes.memory, state.critic_memory)
        )

        log_probabilities = behaviour = jnp.tile(window.recorded, (1, copies, 1))
        policies: Any = None
        if self.counterfactual or self._judge.needs_policy:
            logits = seen.read(self._actor, state.params["actor"], memories[0])[:2]
            now, then = map(masked_log_softmax, logits, (seen.mask, seen.next_mask))
            log_probabilities, policies = (
                of_action(now, seen.actions),
                (jnp.exp(now), jnp.exp(then)),
            )
        importance = jnp.exp(jnp.minimum(log_probabilities - behaviour, 0))

        judged = seen.through(self._see_all, window) if self.central_critic else seen
        now, then, memory = judged.read(self._critic, state.params["critic"], memories[1])
        estimates = self._judge.estimate(seen, (now, then), policies, importance)
        actor_weights = useful * importance
        if self.counterfactual:
            settled = jax.vmap(jax.vmap(self.game.monitors.settled))(seen.monitors)
            actor_weights *= ~self.game.seated(settled)
        samples = Samples(
            seen.obs,
            judged.obs if self.central_critic else None,
            seen.mask,
            seen.actions,
            seen.starts,
            jax.tree.map(lambda x: x[None], memories),
            log_probabilities,
            estimates,
            actor_weights,
            useful,
        )
        return as_streams(self.settings, samples), jax.tree.map(lambda x: x[:envs], memory)

    def _improve(
        self, state: PPOState, samples: Samples, key: PRNGKeyArray, learns: Bool[Array, "agents"]
    ) -> tuple[PPOState, Figures]:
        rate, bonus = self.learning_rate(state.updates), self.entropy_weight(state.updates)

        def loss(params: Any, minibatch: Array) -> tuple[Array, Figures]:
            return self._loss(params, select(samples, minibatch), bonus)

        order = minibatches(key, samples, self.settings.epochs, self.settings.minibatches)
        return self._descent.run(state, loss, order, rate, learns)

    def _loss(self, params: Any, samples: Samples, bonus: Array) -> tuple[Array, Figures]:
        """The sum of the agents' losses, which share no parameter, and each one's parts."""
        memory, weights = take(samples.memories[0], 0), samples.actor_weights
        logits, _ = self._actor.apply(params["actor"], memory, samples.obs, samples.starts)
        log_probabilities = masked_log_softmax(logits, samples.mask)
        ratios = jnp.exp(of_action(log_probabilities, samples.actions) - samples.log_probabilities)

        actor = jax.vmap(self._surrogate, -1)(ratios, samples.estimates.advantages, weights)
        critic = self._critic_loss(params["critic"], samples)
        entropy = ppo_losses.agent_means(ppo_losses.entropy(log_probabilities), weights)
        mixing = entropy
        if self.settings.regulariser == "log_barrier":
            barrier = ppo_losses.log_barrier(log_probabilities, samples.mask)
            mixing = ppo_losses.agent_means(barrier, weights)
        loss = actor + self.settings.value_weight * critic - bonus * mixing
        parts = {"actor_loss": actor, "critic_loss": critic, "entropy": entropy}
        return loss.sum(), {"loss": loss, "ratio": ratios.mean(axis=(0, 1)), **parts}

    def _surrogate(self, ratios: Array, advantages: Array, weights: Array) -> Array:
        """One agent's."""
        return ppo_losses.policy_loss(ratios, advantages, self.settings.clip, weights)

    def _critic_loss(self, params: Any, samples: Samples) -> Float[Array, "agents"]:
        obs, memory = samples.global_obs or samples.obs, take(samples.memories[1], 0)
        outputs, _ = self._critic.apply(params, memory, obs, samples.starts)
        return self._judge.loss(outputs, samples.actions, samples.estimates, samples.critic_weights)

    @cached_property
    def _judge(self) -> StateCritic:
        if self.pr2:
            return JointCritic(self.settings, None, pr2_head(self.game, self.settings))
        return StateCritic(self.settings, self._value_bounds)

    @property
    def _value_bounds(self) -> tuple[float, float] | None:
        bounded = self.settings.bounded_value and math.isfinite(self._return_range[1])
        return self._return_range if bounded else None

    @property
    def _actor(self) -> Team:
        return self._team(self.game.num_actions, output_gain=0.01)

    @property
    def _critic(self) -> Team:
        return self._team(self._judge.size, self._judge.output_gain)

    @property
    def _descent(self) -> Descent:
        return Descent(self.settings, epsilon=1e-5)
