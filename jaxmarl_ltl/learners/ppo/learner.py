"""PPO. Its parts say who chooses, what the critic reads and estimates, and any constraint."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, PyTree

from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.settings import Count
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.policy import Policy
from jaxmarl_ltl.games.rollout import Act, Figures, Window
from jaxmarl_ltl.games.timestep import GameState, Observation, Playable
from jaxmarl_ltl.learners.counterfactual import RelabelledCopies
from jaxmarl_ltl.learners.experience import Experience, Rollout, minibatches, select
from jaxmarl_ltl.learners.learner import NetworkLearner, TrainingState, as_key_data
from jaxmarl_ltl.learners.ppo.centre import Centre
from jaxmarl_ltl.learners.ppo.constraints import Lagrangian, RiskModel, TailAverage, TrustRegion
from jaxmarl_ltl.learners.ppo.losses import (
    ClippedObjective,
    CostCritic,
    Critic,
    JointCritic,
    Samples,
    StateCritic,
    Unconstrained,
    normalised,
)
from jaxmarl_ltl.learners.settings import NetworkSettings, flat
from jaxmarl_ltl.networks.factored import FactoredHead
from jaxmarl_ltl.networks.network import Pair, SeparateTorsos, SharedTorso, Team
from jaxmarl_ltl.networks.numbering import Numbering
from jaxmarl_ltl.networks.policies import ActorHead, Learning, Softmax, own_network
from jaxmarl_ltl.networks.torsos import Dense, Memory


@dataclass(frozen=True, kw_only=True)
class Epochs:
    """How often PPO passes over each batch, and in how many parts."""

    epochs: Count = 1
    """How many times PPO passes over each batch."""
    minibatches: Count = 8
    """The number of parts into which a batch is split. If it does not divide the batch, the nearest
    smaller divisor is used. A recurrent network gets whole rollouts."""

    def order(
        self, key: PRNGKeyArray, samples: Samples, recurrent: bool
    ) -> Int[Array, "gradient_steps groups"]:
        return minibatches(key, samples.starts, self.epochs, self.minibatches, recurrent)


@dataclass(frozen=True, kw_only=True)
class TorsoSharing:
    """Whether the actor and the critic share their hidden layers."""

    share_torso: bool = False
    """The critic is a last layer on the actor's network, which halves the work. Verdict rewards
    then need a `value_weight` of about 3. A central or constrained critic always has a network of
    its own."""

    def networks(self, actors: Team, critics: Team) -> SeparateTorsos | SharedTorso:
        if not self.share_torso:
            return SeparateTorsos(actors, critics)
        return SharedTorso(actors, Dense(critics.network.outputs, critics.network.output_gain))


@flat(
    *(Softmax, Epochs, ClippedObjective, TorsoSharing, RelabelledCopies),
    *(StateCritic, CostCritic, JointCritic, TrustRegion, RiskModel, TailAverage),
)
class PPOSettings(NetworkSettings):
    """The settings of the PPO learners, which a task file has in its `[ppo]` section.

    Give them as keywords. The reference page on settings describes each one. This class has no
    discount and does not scale its inputs, whereas a task with a formula does both by default.
    """

    learning_rate = 3e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.final_entropy_weight and not self.entropy_weight:
            raise UserError(
                "'final_entropy_weight' needs an 'entropy_weight' above 0 to move from."
            )
        if self.final_gae_lambda is not None and 1 in (self.gae_lambda, self.final_gae_lambda):
            raise UserError("With a 'final_gae_lambda', both it and 'gae_lambda' must be below 1.")


@struct.dataclass
class PPOState(TrainingState):
    """`params` has an "actor" and a "critic". The actor's memory is in `episodes`."""

    critic_memory: Memory = None
    constraint: Any = None
    mean_actors: PyTree = None  # of a `TailAverage`

    env_axes: ClassVar[dict[str, int]] = {"episodes": 0, "critic_memory": 0}


class Independent:
    """The chooser with which each agent has an actor of its own."""

    def __init__(self, game: Playable) -> None:
        self.game, self.size = game, game.num_agents

    def head(self, softmax: Callable[[int], Softmax]) -> ActorHead:
        """What the actors' outputs mean, given how to make a softmax over so many options."""
        space = self.game.joint_action_space
        choices = softmax(space.options)
        return choices if space.is_discrete else FactoredHead(space, choices)

    def see(self, state: GameState) -> tuple[Observation, Array]:
        """What the actors read, and what they may choose."""
        return self.game.observe(state), self.game.action_mask(state)

    def actions(self, choices: Array) -> Array:
        return choices

    def experience(self, seen: Experience, window: Window) -> Experience:
        return seen

    def policy(self, actors: Team, params: PyTree, agent: int, head: ActorHead) -> Policy:
        return own_network(actors, params, agent, head.of(agent))


@dataclass(frozen=True)
class IPPO(NetworkLearner):
    """Independent PPO: each agent learns from its own observation and reward.

    It trains for `steps` joint steps. With `pr2`, the critic has a value for each joint action.
    With `counterfactual`, relabelled copies join each batch. With `central_critic`, it is MAPPO.
    """

    settings: PPOSettings = dataclasses.field(default_factory=PPOSettings)
    _: KW_ONLY
    central_critic: bool = False
    chooser: type[Independent | Centre] = Independent
    constraint: type[Unconstrained] = Unconstrained

    adam_epsilon = 1e-5

    def __post_init__(self) -> None:
        if self.counterfactual and self.central_critic:
            raise UserError("Counterfactual replay cannot relabel what a central critic reads.")
        if self.pr2 and self.constraint is not Unconstrained:
            raise UserError("A constraint needs a critic of costs, which PR2's is not.")
        if self.pr2:
            self._numbering.check("PR2's critic")
        super().__post_init__()
        _ = self._copies, self._constraint

    @classmethod
    def parts(cls, **options: Any) -> list[Callable[..., object]]:
        constraint = options.get("constraint", Unconstrained)
        critic = JointCritic if options.get("pr2") else constraint.critic
        optional = {
            ClippedObjective: not constraint.moves_actors,
            TorsoSharing: critic.fits_one_torso and not options.get("central_critic"),
            TailAverage: constraint is Lagrangian,
            RelabelledCopies: options.get("counterfactual"),
        }
        chosen = (part for part, is_used in optional.items() if is_used)
        return [*super().parts(**options), Softmax, Epochs, critic, constraint, *chosen]

    def initialise(self, key: PRNGKeyArray) -> PPOState:
        network_key, reset_key, training_key, constraint_key = jax.random.split(key, 4)
        envs = self.budget.num_envs
        episodes = self.start_episodes(reset_key, self.actors.blank_memory(envs))
        halve = jax.vmap(lambda key: tuple(jax.random.split(key)))
        keys = Pair(*halve(self.architecture.keys(network_key)))
        obs = self._inputs(take(episodes.state, 0))
        params = self.networks.init(keys, obs)
        return PPOState(
            *(params, episodes, as_key_data(training_key), jnp.int32(0)),
            optimiser=self._optimiser.init(params),
            critic_memory=self.networks.critic_memory(envs),
            constraint=self._constraint.init(constraint_key, obs.actor),
            mean_actors=self._average and self._average.init(params["actor"]),
        )

    def behaviour(self, state: PPOState, trainable: Bool[Array, "agents"]) -> Act:
        learns, noise = self._learning(trainable), self._noise(self.budget.spent(state.updates))
        return partial(self.explore, state.params, learns=learns, noise=noise)

    def improve(
        self, state: PPOState, rollout: Rollout, keys: PRNGKeyArray, trainable: Array
    ) -> tuple[PPOState, Figures]:
        shuffle_key, relabel_key = keys
        learns, spent = self._learning(trainable), self.budget.spent(state.updates)
        constraint, figures = self._constraint.review(state.constraint, rollout, spent, learns)
        state = dataclasses.replace(state, constraint=constraint)
        samples, critic_memory = self.samples(state, rollout, relabel_key)
        order = self.settings.part(Epochs).order(shuffle_key, samples, self.architecture.recurrent)
        draw = partial(self._minibatch, samples)
        loss = partial(self._loss, spent)
        after, losses = self._optimiser.run(state, loss, draw, order, spent, learns)
        actors = self.actors, self.head, state.params["actor"]
        if own := self._constraint.step(constraint, *actors, samples, learns):
            after, losses = self.with_networks(after, own[0]), losses | own[1]
        if self._average and state.mean_actors is not None:
            mean, last = self._average.after(
                state.mean_actors, after.params["actor"], state.updates + 1
            )
            after = dataclasses.replace(self.with_networks(after, last), mean_actors=mean)
        return dataclasses.replace(after, critic_memory=critic_memory), losses | figures

    def make_policy(self, params: PyTree, agent: int) -> Policy:
        """Samples from its distribution, less what `purify` drops."""
        return self._chooser.policy(self.actors, params["actor"], agent, self.head)

    def with_networks(self, state: PPOState, networks: PyTree) -> PPOState:
        return dataclasses.replace(state, params=state.params | {"actor": networks})

    def explore(
        self,
        params: PyTree,
        memory: Memory,
        state: GameState,
        key: PRNGKeyArray,
        learns: Learning = True,
        noise: ArrayLike = 0.0,
    ) -> tuple[Array, Memory, Pair]:
        """One step of its behaviour: the joint action, the memory, and a record.

        The record has each choice's log-probability, and the critics' outputs if they come free.
        """
        obs, mask = self._chooser.see(state)
        if self._records_values:
            (logits, outputs), _ = self.networks.apply(params, Pair(None, None), Pair(obs, obs))
        else:
            (logits, memory), outputs = self.actors.apply(params["actor"], memory, obs), None
        policy = self.head.distribution(logits, mask, learns, noise)
        choices = policy.sample_batch(key)
        recorded = Pair(policy.log_probability(choices), outputs)
        return self._chooser.actions(choices), memory, recorded

    def see_all(self, state: GameState) -> tuple[Observation, Array]:
        """What central critics read."""
        size, whole = self._chooser.size, self.game.global_state(state)
        views = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), whole)
        return views, self._chooser.see(state)[1]

    def samples(
        self, state: PPOState, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Samples, Memory]:
        """The batch, and the critic's memory after it."""
        window, envs = rollout.window, self.budget.num_envs
        spent = self.budget.spent(state.updates)
        seen = rollout.experience.scaled(self.settings.reward_scale)
        seen = self._chooser.experience(seen, window)
        seen = self._constraint.experience(state.constraint, seen, window)
        useful = jnp.ones(seen.rewards.shape, bool)
        if self._copies:
            seen, useful = self._copies.added_to(seen, key)
        copies = seen.done.shape[1] // envs
        if (own := window.in_control) is not None:  # what an earlier checkpoint did is not its own
            useful &= jnp.tile(
                own.reshape(*own.shape[:2], self._team_size, -1).all(-1), (1, copies, 1)
            )
        # Relabelled streams borrow the factual memory, which is all there is.
        memories = jax.tree.map(
            lambda x: jnp.tile(x, (copies, 1, 1)), Pair(rollout.memory, state.critic_memory)
        )

        valued = seen.through(self.see_all, window) if self.central_critic else seen
        pairs: dict[str, Any] = {
            "obs": Pair(seen.obs, valued.obs),
            "final_obs": Pair(seen.final_obs, valued.final_obs),
        }
        both = dataclasses.replace(seen, **pairs)
        known = Pair(None, window.recorded.critic) if self._records_values else None
        now, then, memory = both.read(partial(self._read, state.params), memories, known)

        log_probabilities = behaviour = jnp.tile(window.recorded.actor, (1, copies, 1))
        policies: Any = None
        importance = jnp.ones_like(behaviour)
        if self._rereads_policy:
            noise = self._noise(spent)
            policy = self.head.distribution(now.actor, seen.mask, learning=True, noise=noise)
            log_probabilities = policy.log_probability(seen.actions)
            importance = jnp.exp(jnp.minimum(log_probabilities - behaviour, 0))
        if self.critic.needs_policy:
            later = self.head.distribution(then.actor, seen.next_mask, learning=True)
            policies = tuple(map(self._numbering.probabilities, (policy, later)))

        critic = self.critic.at(spent)
        estimates = critic.estimate(seen, (now.critic, then.critic), policies, importance)
        actor_weights = useful * importance
        if self.counterfactual:
            actor_weights *= ~jax.vmap(jax.vmap(self.game.objectives.settled))(seen.monitors)
        samples = Samples(
            Pair(seen.obs, valued.obs if self.central_critic else None),
            seen.mask,
            seen.actions,
            seen.starts,
            jax.tree.map(lambda x: x[None], memories),
            log_probabilities,
            self._constraint.estimates(state.constraint, estimates),
            actor_weights,
            useful.astype(jnp.float32),
        )
        memory = jax.tree.map(lambda x: x[:envs], memory.critic)
        return samples, memory

    @cached_property
    def head(self) -> ActorHead:
        """What the actors' outputs mean."""
        return self._chooser.head(partial(self.settings.part, Softmax))

    @cached_property
    def critic(self) -> Critic:
        """What the critics' outputs mean, and how they learn."""
        limits = bool(self.game.safety_monitor) + len(self.game.constraints)
        return self._part(Critic, self._numbering, self._scaled_range, limits)

    @cached_property
    def actors(self) -> Team:
        return self.architecture.team(self.architecture.network(self.head.size, 0.01))

    @cached_property
    def networks(self) -> SeparateTorsos | SharedTorso:
        teams = self.actors, self.architecture.team(self.critic.network(self.architecture))
        sharing = self._part(TorsoSharing)
        return sharing.networks(*teams) if sharing else SeparateTorsos(*teams)

    def _inputs(self, state: GameState) -> Pair:
        obs, _ = self._chooser.see(state)
        return Pair(obs, self.see_all(state)[0] if self.central_critic else obs)

    def _read(self, params: PyTree, memory: Pair, obs: Pair, starts: Any) -> tuple[Pair, Pair]:
        outputs, memory = self.networks.apply(params, memory, obs, starts)
        return Pair(outputs.actor if self._rereads_policy else None, outputs.critic), memory

    def _minibatch(self, samples: Samples, choice: Array) -> Samples:
        """Work out what depends on a whole minibatch, so that its loss is a mean over slices."""
        own = select(samples, choice, self.architecture.recurrent)
        actor, critic = map(normalised, (own.actor_weights, own.critic_weights))
        advantages = self._constraint.advantages(own.estimates.advantages, actor)
        estimates = dataclasses.replace(own.estimates, advantages=advantages)
        return dataclasses.replace(
            own, estimates=estimates, actor_weights=actor, critic_weights=critic
        )

    def _loss(self, spent: Array, params: PyTree, samples: Samples) -> tuple[Array, Figures]:
        obs = Pair(samples.obs.actor, samples.obs.critic or samples.obs.actor)
        outputs, _ = self.networks.apply(params, take(samples.memories, 0), obs, samples.starts)
        critic = self.critic.loss(outputs.critic, samples.actions, samples.estimates)
        critic = samples.critic_weights * critic
        if self._objective is None:
            return critic, {"loss": critic}
        noise = self._noise(spent)
        policy = self.head.distribution(outputs.actor, samples.mask, learning=True, noise=noise)
        return self._objective.loss(spent, policy, critic, samples)

    def _noise(self, spent: Array) -> ArrayLike:
        return self._objective.noise(spent) if self._objective else 0.0

    @property
    def _numbering(self) -> Numbering:
        return Numbering(self.game.joint_action_space)

    @property
    def _team_size(self) -> int:
        return self._chooser.size

    @property
    def _rereads_policy(self) -> bool:
        return self.counterfactual or self.critic.needs_policy

    @property
    def _records_values(self) -> bool:
        is_plain = not (self.architecture.recurrent or self._rereads_policy)
        return is_plain and self.networks.values_come_free

    @cached_property
    def _chooser(self) -> Independent | Centre:
        return self.chooser(self.game)

    @cached_property
    def _constraint(self) -> Unconstrained:
        return self.settings.part(self.constraint, self.game, self.budget)

    @cached_property
    def _average(self) -> TailAverage | None:
        return self._part(TailAverage, self.budget)

    @cached_property
    def _objective(self) -> ClippedObjective | None:
        return self._part(ClippedObjective)

    @cached_property
    def _copies(self) -> RelabelledCopies | None:
        return self._part(RelabelledCopies, self.game)
