"""Independent PPO, with PR2's critic and counterfactual replay as options."""

import dataclasses
import functools
import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._random import indexed_keys
from jaxmarl_ltl.games import Game, GameState, Observation, Policy
from jaxmarl_ltl.games.rollout import Window, collect
from jaxmarl_ltl.learners import ppo_losses
from jaxmarl_ltl.learners.counterfactual import check_relabelling, with_variants
from jaxmarl_ltl.learners.critics import Estimates, JointCritic, StateCritic
from jaxmarl_ltl.learners.descent import Descent
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.heads import pr2_head
from jaxmarl_ltl.learners.learner import Learner, Metrics, TrainingState, as_key_data
from jaxmarl_ltl.learners.networks import Memory, Team, masked_log_softmax, of_action
from jaxmarl_ltl.learners.policies import own_network
from jaxmarl_ltl.learners.settings import PPOSettings


@struct.dataclass
class PPOState(TrainingState):
    """`params` has an "actor" and a "critic". The actor's memory is in `episodes`."""

    optimiser: Any
    critic_memory: Memory


@struct.dataclass
class _Samples:
    """What the losses read, with leading axes [steps, streams].

    For feed-forward networks each step is a stream of its own, so that all can be shuffled.
    """

    obs: Observation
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
    """Each agent runs PPO on its own observation and reward, for `steps` joint steps."""

    game: Game
    settings: PPOSettings = dataclasses.field(default_factory=PPOSettings)
    steps: int = 1_000_000
    _: KW_ONLY
    pr2: bool = False
    counterfactual: bool = False

    def __post_init__(self) -> None:
        self._check_encoder()
        if self.counterfactual:
            check_relabelling(self.game)
        _ = self._judge  # refuses too many joint actions now

    def _init(self, key: PRNGKeyArray) -> PPOState:
        network_key, reset_key, training_key = jax.random.split(key, 3)
        memory = functools.partial(self._actor.blank_memory, self.budget.num_envs)
        episodes = self._start_episodes(reset_key, memory())
        obs = self._first_observation(episodes)
        halve = jax.vmap(lambda key: tuple(jax.random.split(key)))
        actor_keys, critic_keys = halve(self._agent_keys(network_key))
        params = {
            "actor": self._actor.init(actor_keys, obs),
            "critic": self._critic.init(critic_keys, obs),
        }
        optimiser = self._descent.init(params)
        return PPOState(
            params, episodes, as_key_data(training_key), jnp.int32(0), optimiser, memory()
        )

    def _update(self, state: PPOState, learns: Bool[Array, "agents"]) -> tuple[PPOState, Metrics]:
        rollout_key, shuffle_key, relabel_key = state.update_keys(3)
        act = functools.partial(self._act, state.params)
        episodes, window, totals = collect(
            self.game, act, state.episodes, rollout_key, self.budget.rollout_steps
        )
        samples, critic_memory = self._samples(state, window, relabel_key)
        rate, bonus = self.learning_rate(state.updates), self.entropy_weight(state.updates)

        def descend(carry: tuple[Any, Any], streams: Array) -> tuple[Any, dict[str, Array]]:
            minibatch = jax.tree.map(lambda x: x[:, streams], samples)
            grads, losses = jax.grad(self._loss, has_aux=True)(carry[0], minibatch, bonus)
            return self._descent.step(*carry, grads, rate, learns), losses

        minibatches = self._minibatches(shuffle_key, samples.starts.shape[1])
        (params, optimiser), losses = jax.lax.scan(
            descend, (state.params, state.optimiser), minibatches
        )
        state = PPOState(
            params, episodes, state.key_data, state.updates + 1, optimiser, critic_memory
        )
        return state, Metrics(totals, jax.tree.map(lambda x: x.mean(axis=0), losses))

    def _policy(self, params: Any, agent: int) -> Policy:
        """Samples from its softmax."""
        return own_network(self._actor, params["actor"], agent)

    def with_networks(self, state: PPOState, networks: Any) -> PPOState:
        return dataclasses.replace(state, params=state.params | {"actor": networks})

    def entropy_weight(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        """The weight after that many updates."""
        first, last = self.settings.entropy_weight, self.settings.final_entropy_weight
        if last is None:
            return jnp.float32(first)
        return first * (last / first) ** self._spent(updates)

    def _act(
        self, params: Any, memory: Memory, state: GameState, key: PRNGKeyArray
    ) -> tuple[Array, Memory, Array]:
        logits, memory = self._actor.apply(params["actor"], memory, self.game.observe(state))
        log_probabilities = masked_log_softmax(logits, self.game.action_mask(state))
        actions = jax.random.categorical(key, log_probabilities)
        return actions, memory, of_action(log_probabilities, actions)

    def _samples(
        self, state: PPOState, window: Window, key: PRNGKeyArray
    ) -> tuple[_Samples, Memory]:
        """The batch, and the critic's memory after it."""
        seen = Experience.of(self.game, window, self.settings.reward_scale)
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

        outputs, next_outputs, memory = seen.read(self._critic, state.params["critic"], memories[1])
        estimates = self._judge.estimate(seen, (outputs, next_outputs), policies, importance)
        actor_weights = useful * importance
        if self.counterfactual:
            settled = jax.vmap(jax.vmap(self.game.monitors.settled))(seen.monitors)
            actor_weights *= ~self.game.seated(settled)
        samples = _Samples(
            seen.obs,
            seen.mask,
            seen.actions,
            seen.starts,
            jax.tree.map(lambda x: x[None], memories),
            log_probabilities,
            estimates,
            actor_weights,
            useful,
        )
        if not self.settings.recurrent:
            samples = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[None], samples)
        return samples, jax.tree.map(lambda x: x[:envs], memory)

    def _loss(self, params: Any, samples: _Samples, bonus: Array) -> tuple[Array, dict[str, Array]]:
        """The sum of the agents' losses, which share no parameter, and each one's parts."""
        settings, judge, known = self.settings, self._judge, samples.estimates
        actor_memory, critic_memory = jax.tree.map(lambda x: x[0], samples.memories)
        logits, _ = self._actor.apply(params["actor"], actor_memory, samples.obs, samples.starts)
        outputs, _ = self._critic.apply(
            params["critic"], critic_memory, samples.obs, samples.starts
        )
        log_probabilities = masked_log_softmax(logits, samples.mask)
        ratios = jnp.exp(of_action(log_probabilities, samples.actions) - samples.log_probabilities)

        def per_agent(loss: Any, *arguments: Any) -> Float[Array, "agents"]:
            axes = [None if isinstance(argument, float) else -1 for argument in arguments]
            return jax.vmap(loss, in_axes=axes)(*arguments)

        mean, acting = functools.partial(per_agent, ppo_losses.weighted_mean), samples.actor_weights
        actor = per_agent(ppo_losses.policy_loss, ratios, known.advantages, settings.clip, acting)
        critic = per_agent(
            ppo_losses.value_loss,
            judge.predict(outputs, samples.actions),
            known.predictions,
            known.targets,
            judge.clip,
            samples.critic_weights,
        )
        critic += mean(judge.model_loss(outputs, samples.actions), samples.critic_weights)
        entropy = mean(ppo_losses.entropy(log_probabilities), acting)
        loss = actor + settings.value_weight * critic - bonus * entropy
        parts = {"actor_loss": actor, "critic_loss": critic, "entropy": entropy}
        return loss.sum(), {"loss": loss, "ratio": ratios.mean(axis=(0, 1)), **parts}

    def _minibatches(self, key: PRNGKeyArray, size: int) -> Int[Array, "gradient_steps streams"]:
        """The streams of every minibatch of every epoch."""
        count = next(n for n in range(min(self.settings.minibatches, size), 0, -1) if size % n == 0)
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, size))
        return shuffle(indexed_keys(key, self.settings.epochs)).reshape(-1, size // count)

    @cached_property
    def _judge(self) -> StateCritic:
        if self.pr2:
            return JointCritic(self.settings, None, pr2_head(self.game, self.settings))
        bounded = self.settings.bounded_value and math.isfinite(self.game.return_range[1])
        return StateCritic(self.settings, self._return_range if bounded else None)

    @property
    def _actor(self) -> Team:
        return self._team(self.game.num_actions, output_gain=0.01)

    @property
    def _critic(self) -> Team:
        return self._team(self._judge.size, self._judge.output_gain)

    @property
    def _descent(self) -> Descent:
        return Descent(self.settings, epsilon=1e-5)
