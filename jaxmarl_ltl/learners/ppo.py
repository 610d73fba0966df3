"""Independent PPO."""

import dataclasses
import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmarl_ltl._batching import replace_if, take
from jaxmarl_ltl._random import indexed_keys
from jaxmarl_ltl._settings import Between, Count, NonNegative, Probability, Settings
from jaxmarl_ltl.games import Game, Observation, Policy
from jaxmarl_ltl.games.rollout import Episodes, Window, collect, start_episodes
from jaxmarl_ltl.learners import ppo_losses
from jaxmarl_ltl.learners.learner import Budget, Metrics
from jaxmarl_ltl.learners.networks import MLP, Activation, masked_log_softmax


@dataclass(frozen=True)
class PPOSettings(Settings):
    """If `minibatches` does not divide the batch, the nearest smaller divisor is used. `anneal`
    lowers the rate linearly, to reach zero at the end of the budget."""

    num_envs: Count = 128
    rollout_steps: Count = 32
    epochs: Count = 2
    minibatches: Count = 4
    learning_rate: NonNegative = 2e-3
    anneal: bool = True
    gamma: Probability = 1.0
    gae_lambda: Probability = 0.9
    clip: NonNegative = 0.2
    value_weight: NonNegative = 0.5
    entropy_weight: NonNegative = 0.01
    max_grad_norm: Annotated[float, Between(1e-12)] = 0.5
    hidden: tuple[Count, ...] = (64, 64)
    activation: Activation = "tanh"
    share_parameters: bool = False


@struct.dataclass
class PPOState:
    params: Any  # of "actor" and "critic", with a leading agent axis
    optimiser: Any
    episodes: Episodes
    key_data: UInt32[Array, "2"]  # fixed; each update folds its number in
    updates: Int[Array, ""]


@struct.dataclass
class _Samples:
    """Transitions as each agent learns from them, with leading axes [agents, samples]."""

    obs: Observation
    mask: Array
    actions: Array
    log_probabilities: Array
    values: Array
    advantages: Array


@dataclass(frozen=True)
class IPPO:
    """Each agent runs PPO on its own observation and reward, for `steps` joint steps.

    `init` and `update` are pure: jit them, scan over updates and vmap over seeds. Agents always
    hold their own copy of the networks. With `share_parameters` the copies start equal and get
    the same gradient, so one agent can still be frozen while others learn.
    """

    game: Game
    settings: PPOSettings = dataclasses.field(default_factory=PPOSettings)
    steps: int = 1_000_000

    @cached_property
    def budget(self) -> Budget:
        return Budget.fit(self.steps, self.settings.num_envs, self.settings.rollout_steps)

    def init(self, key: PRNGKeyArray) -> PPOState:
        network_key, reset_key, training_key = jax.random.split(key, 3)
        episodes = start_episodes(self.game, reset_key, self.budget.num_envs)
        obs = take(self.game.observe(take(episodes.state, 0)), 0)

        def init_agent(agent: Array) -> Any:
            own_key = jax.random.fold_in(
                network_key, 0 if self.settings.share_parameters else agent
            )
            actor_key, critic_key = jax.random.split(own_key)
            return {
                "actor": self._actor.init(actor_key, obs, agent),
                "critic": self._critic.init(critic_key, obs, agent),
            }

        params = jax.vmap(init_agent)(self._agents)
        key_data = jax.random.bits(training_key, (2,), jnp.uint32)
        return PPOState(
            params, jax.vmap(self._optimiser.init)(params), episodes, key_data, jnp.int32(0)
        )

    def act(
        self, params: Any, obs: Observation, mask: Bool[Array, "agents actions"], key: PRNGKeyArray
    ) -> Int[Array, "agents"]:
        """Sample the joint action in one episode."""
        return self._act(params, obs, mask, key)[0]

    def update(
        self, state: PPOState, trainable: Bool[Array, "agents"] | None = None
    ) -> tuple[PPOState, Metrics]:
        """Collect one window and learn from it. Agents outside `trainable` only play."""
        root = jax.random.wrap_key_data(state.key_data, impl="threefry2x32")
        rollout_key, shuffle_key = jax.random.split(jax.random.fold_in(root, state.updates))
        act = functools.partial(self._act, state.params)
        episodes, window, totals = collect(
            self.game, act, state.episodes, rollout_key, self.budget.rollout_steps
        )
        samples = self._samples(state.params, window)
        learns = jnp.asarray([True] * self.game.num_agents if trainable is None else trainable)

        def descend(state: PPOState, rows: Array) -> tuple[PPOState, dict[str, Array]]:
            return self._descend(state, jax.tree.map(lambda x: x[:, rows], samples), learns)

        state, losses = jax.lax.scan(descend, state, self._minibatches(shuffle_key))
        state = dataclasses.replace(state, episodes=episodes, updates=state.updates + 1)
        return state, Metrics(totals, jax.tree.map(lambda x: x.mean(axis=0), losses))

    def policy(self, params: Any, agent: int) -> Policy:
        """One agent's frozen policy, which samples from its softmax."""
        own = {"network": take(params["actor"], agent), "agent": jnp.int32(agent)}
        return Policy(_SampleAction(self._actor), own, distribution=_ActionOdds(self._actor))

    def learning_rate(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        """The rate after that many updates."""
        spent = jnp.minimum(updates / self.budget.updates, 1) if self.settings.anneal else 0
        return jnp.float32(self.settings.learning_rate * (1 - spent))

    def _act(
        self, params: Any, obs: Observation, mask: Array, key: PRNGKeyArray
    ) -> tuple[Array, Array]:
        logits = jax.vmap(self._actor.apply)(params["actor"], obs, self._agents)
        log_probabilities = masked_log_softmax(jnp.asarray(logits), mask)
        actions = jax.random.categorical(key, log_probabilities)
        return actions, _of_action(log_probabilities, actions)

    def _samples(self, params: Any, window: Window) -> _Samples:
        result = window.result

        def values_of(critic: Any, obs: Observation) -> Float[Array, "steps envs agents"]:
            return jax.vmap(self._value, in_axes=(0, 2, 0), out_axes=2)(critic, obs, self._agents)

        # A step leads to the next step's start, unless the episode ended. The critic reads final
        # observations only if some ending is an interruption, whose discount is not zero.
        values = values_of(params["critic"], window.obs)
        last = values_of(params["critic"], jax.tree.map(lambda x: x[-1:], result.final_obs))
        next_values = replace_if(
            (result.done & (result.discount > 0)).any(),
            jnp.concatenate([values[1:], last]),
            values_of,
            params["critic"],
            result.final_obs,
        )
        advantages = ppo_losses.generalised_advantages(
            result.rewards,
            values,
            next_values,
            self.settings.gamma * result.discount[..., None],
            result.done[..., None],
            self.settings.gae_lambda,
        )
        steps = _Samples(
            window.obs, window.mask, window.actions, window.recorded, values, advantages
        )
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2).swapaxes(0, 1), steps)

    def _descend(
        self, state: PPOState, samples: _Samples, learns: Bool[Array, "agents"]
    ) -> tuple[PPOState, dict[str, Array]]:
        """One gradient step for every agent."""
        gradient = jax.vmap(jax.grad(self._loss, has_aux=True))
        grads, losses = gradient(state.params, samples, self._agents)
        if self.settings.share_parameters:
            weights = learns / jnp.maximum(learns.sum(), 1)
            grads = jax.tree.map(
                lambda g: jnp.broadcast_to(jnp.tensordot(weights, g, axes=1), g.shape), grads
            )
        rate = self.learning_rate(state.updates)

        def apply(params: Any, optimiser: Any, grads: Any, learns: Array) -> Any:
            directions, new_optimiser = self._optimiser.update(grads, optimiser)
            moved = jax.tree.map(lambda p, d: p - rate * d, params, directions), new_optimiser
            return jax.tree.map(lambda a, b: jnp.where(learns, a, b), moved, (params, optimiser))

        params, optimiser = jax.vmap(apply)(state.params, state.optimiser, grads, learns)
        return dataclasses.replace(state, params=params, optimiser=optimiser), losses

    def _loss(self, params: Any, samples: _Samples, agent: Array) -> tuple[Array, dict[str, Array]]:
        settings = self.settings
        logits = jnp.asarray(self._actor.apply(params["actor"], samples.obs, agent))
        log_probabilities = masked_log_softmax(logits, samples.mask)
        ratios = jnp.exp(_of_action(log_probabilities, samples.actions) - samples.log_probabilities)
        values = self._value(params["critic"], samples.obs, agent)
        targets = samples.values + samples.advantages

        actor = ppo_losses.policy_loss(ratios, samples.advantages, settings.clip)
        critic = ppo_losses.value_loss(values, samples.values, targets, settings.clip)
        entropy = ppo_losses.entropy(log_probabilities).mean()
        loss = actor + settings.value_weight * critic - settings.entropy_weight * entropy
        parts = {"actor_loss": actor, "critic_loss": critic, "entropy": entropy}
        return loss, {"loss": loss, "ratio": ratios.mean(), **parts}

    def _value(self, critic: Any, obs: Observation, agent: Array) -> Array:
        return jnp.asarray(self._critic.apply(critic, obs, agent))[..., 0]

    def _minibatches(self, key: PRNGKeyArray) -> Int[Array, "gradient_steps samples"]:
        """The rows of every minibatch of every epoch."""
        size = self.budget.steps_per_update
        count = next(n for n in range(min(self.settings.minibatches, size), 0, -1) if size % n == 0)
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, size))
        return shuffle(indexed_keys(key, self.settings.epochs)).reshape(-1, size // count)

    @property
    def _agents(self) -> Int[Array, "agents"]:
        return jnp.arange(self.game.num_agents)

    @property
    def _actor(self) -> MLP:
        return self._network(self.game.num_actions, output_gain=0.01)

    @property
    def _critic(self) -> MLP:
        return self._network(1, output_gain=1.0)

    def _network(self, outputs: int, output_gain: float) -> MLP:
        identities = self.game.num_agents if self.settings.share_parameters else 0
        return MLP(self.settings.hidden, self.settings.activation, outputs, output_gain, identities)

    @property
    def _optimiser(self) -> Any:
        clip = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return optax.chain(clip, optax.scale_by_adam(eps=1e-5))


@dataclass(frozen=True)
class _SampleAction:
    """A policy's `apply`. As a value and not a closure, it lets equal networks share code."""

    actor: MLP

    def __call__(
        self, params: Any, carry: None, obs: Observation, mask: Array, key: PRNGKeyArray
    ) -> tuple[Array, None]:
        return jax.random.categorical(key, _log_odds(self.actor, params, obs, mask)), carry


@dataclass(frozen=True)
class _ActionOdds:
    """Its `distribution`."""

    actor: MLP

    def __call__(self, params: Any, obs: Observation, mask: Array) -> Array:
        return jnp.exp(_log_odds(self.actor, params, obs, mask))


def _log_odds(actor: MLP, params: Any, obs: Observation, mask: Array) -> Array:
    logits = jnp.asarray(actor.apply(params["network"], obs, params["agent"]))
    return masked_log_softmax(logits, mask)


def _of_action(per_action: Float[Array, "*batch actions"], actions: Array) -> Array:
    chosen = actions[..., None] == jnp.arange(per_action.shape[-1])
    return jnp.where(chosen, per_action, 0).sum(axis=-1)
