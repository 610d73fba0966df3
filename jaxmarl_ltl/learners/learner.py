"""What every learner provides, and how a budget of steps becomes updates."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmarl_ltl._settings import Between, convert
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game, GameState, Observation, Policy
from jaxmarl_ltl.games.deviation import Deviation
from jaxmarl_ltl.games.match import Match
from jaxmarl_ltl.games.rollout import Episodes, Totals, start_episodes
from jaxmarl_ltl.learners.bandit import Bandit, BanditState
from jaxmarl_ltl.learners.networks import Network, Team
from jaxmarl_ltl.learners.settings import LearnerSettings

Steps = Annotated[int, Between(1)]
Figures = dict[str, Float[Array, "agents"]]
"""By name, for the curves."""

PROFILE = "shield_profile"  # in `params`, the best so far, if the shield offers a choice


@dataclass(frozen=True)
class Budget:
    """`updates` updates, each of `rollout_steps` steps in each of `num_envs` environments.

    The device counts updates and the host multiplies, so step counts pass 2^31 safely.
    """

    updates: int
    num_envs: int
    rollout_steps: int

    @classmethod
    def fit(cls, steps: int, num_envs: int, rollout_steps: int) -> "Budget":
        """Round `steps` up to whole updates. A budget below one update shrinks the batch."""
        steps = convert("steps", steps, Steps)
        rollout_steps = min(rollout_steps, steps)
        num_envs = min(num_envs, -(-steps // rollout_steps))
        updates = -(-steps // (num_envs * rollout_steps))
        if updates >= 2**31:
            raise UserError(f"{steps:,} steps make over 2^31 updates. Use more environments.")
        return cls(updates, num_envs, rollout_steps)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def steps(self) -> int:
        """Joint environment steps in all."""
        return self.updates * self.steps_per_update


@struct.dataclass
class Metrics:
    """What one update saw."""

    totals: Totals  # over the episodes that ended
    losses: Figures  # means over the gradient steps


@struct.dataclass
class TrainingState:
    """What every learner's state begins with."""

    params: Any  # all that the policies need
    episodes: Episodes
    key_data: UInt32[Array, "2"]  # fixed; each update folds its number in
    updates: Int[Array, ""]
    bandit: BanditState | None = struct.field(default=None, kw_only=True)

    env_axes: ClassVar[dict[str, int]] = {"episodes": 0}
    """The fields that have an axis of environments, and which it is."""

    def update_keys(self, count: int) -> PRNGKeyArray:
        root = jax.random.wrap_key_data(self.key_data, impl="threefry2x32")
        return jax.random.split(jax.random.fold_in(root, self.updates), count)


def as_key_data(key: PRNGKeyArray) -> UInt32[Array, "2"]:
    """Plain integers, which a checkpoint can hold whatever kind of key they came from."""
    return jax.random.bits(key, (2,), jnp.uint32)


class Learner(ABC):
    """Pure functions over a training state: jit them, scan over updates and vmap over seeds.

    A subclass has `_init`, `_update` and `_policy`. The public three add the choice among a
    shield's profiles.
    """

    game: Game
    settings: LearnerSettings
    steps: int

    @cached_property
    def budget(self) -> Budget:
        return Budget.fit(self.steps, self.settings.num_envs, self.settings.rollout_steps)

    def init(self, key: PRNGKeyArray) -> Any:
        """A fresh training state."""
        state = self._init(key)
        return _with_bandit(state, self._bandit, self._bandit.init()) if self._bandit else state

    def update(
        self, state: Any, trainable: Bool[Array, "agents"] | None = None
    ) -> tuple[Any, Metrics]:
        """Collect one window and learn. Agents outside `trainable` play their `policy`."""
        learns = jnp.asarray([True] * self.game.num_agents if trainable is None else trainable)
        if (bandit := self._bandit) is None:
            return self._update(state, learns)

        state = dataclasses.replace(state, params=_without_profile(state.params))
        after, metrics = self._update(state, learns)
        assert metrics.totals.shield is not None
        scores = bandit.credit(state.bandit, metrics.totals.shield)
        profiles = bandit.assign(
            scores,
            on_trial=self._spent(after.updates) < self.settings.profile_trial,
            episodes_each=jnp.maximum(metrics.totals.episodes / self.budget.num_envs, 1),
        )
        after = dataclasses.replace(after, episodes=after.episodes.adopting(profiles))
        return _with_bandit(after, bandit, scores), metrics

    def policy(self, params: Any, agent: int) -> Policy:
        """One agent's frozen policy, which plays under the profile that has paid best."""
        policy = self._policy(_without_profile(params), agent)
        return dataclasses.replace(policy, shield_profile=params.get(PROFILE))

    def act(
        self, params: Any, state: GameState, key: PRNGKeyArray, memory: Any = None
    ) -> tuple[Int[Array, "agents"], Any]:
        """The policies' joint action in one episode, and their memory, which starts as None."""
        profile = [self.policy(params, agent) for agent in range(self.game.num_agents)]
        match = Match.of(self.game, profile)
        memory = match.begin(state) if memory is None else memory
        return match.act(state, memory, jax.random.split(key, len(profile)))

    def with_networks(self, state: Any, networks: Any) -> Any:
        """The state with other parameters in the networks that the policies act by."""
        raise NotImplementedError(f"{type(self).__name__} has no network for each agent.")

    def learning_rate(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        """The rate after that many updates."""
        spent = self._spent(updates) if self.settings.anneal else 0
        return jnp.float32(self.settings.learning_rate * (1 - spent))

    @abstractmethod
    def _init(self, key: PRNGKeyArray) -> Any: ...

    @abstractmethod
    def _update(self, state: Any, learns: Bool[Array, "agents"]) -> tuple[Any, Metrics]: ...

    @abstractmethod
    def _policy(self, params: Any, agent: int) -> Policy: ...

    @property
    def _bandit(self) -> Bandit | None:
        profiles = self.game.shield.distinct_profiles if self.game.shield else ()
        # A deviator has no choice: it plays under the frozen policies' profile.
        if len(profiles) < 2 or isinstance(self.game, Deviation):
            return None
        return Bandit(self.settings, profiles, self.budget.num_envs)

    def _start_episodes(self, key: PRNGKeyArray, memory: Any = None) -> Episodes:
        bandit = self._bandit
        profiles = bandit.assign(bandit.init(), on_trial=True) if bandit else None
        return start_episodes(self.game, key, self.budget.num_envs, memory, profiles)

    def _spent(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.minimum(updates / self.budget.updates, 1)

    @property
    def _return_range(self) -> tuple[float, float]:
        """What the rest of an episode can pay, in the rewards that are learned from."""
        low, high = self.game.return_range
        return low * self.settings.reward_scale, high * self.settings.reward_scale

    @property
    def _team_size(self) -> int:
        """How many networks of each kind there are."""
        return self.game.num_agents

    def _team(self, outputs: int, output_gain: float, kind: type[Network] = Network) -> Team:
        settings, game = self.settings, self.game
        network = kind(
            settings.hidden,
            settings.activation,
            outputs,
            output_gain,
            identities=game.env.num_agents if settings.share_parameters else 0,
            recurrent=settings.recurrent,
            channels=settings.channels,
            channels_last=game.env.channels_last,
            log_inputs=settings.log_inputs,
            layer_norm=settings.layer_norm,
        )
        return Team(network, self._team_size, game.first_seat)

    def _agent_keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """Agents that share parameters start from the same ones."""
        numbers = jnp.arange(self._team_size) * (not self.settings.share_parameters)
        return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, numbers)

    def _first_observation(self, episodes: Episodes) -> Observation:
        return self.game.observe(jax.tree.map(lambda x: x[0], episodes.state))

    def _check_plain(self, family: str, *options: str) -> None:
        """Refuse the options that a variant inherits and cannot honour."""
        for option in options:
            if getattr(self, option):
                raise UserError(f"{family} cannot be combined with '{option}'.")

    def _check_encoder(self) -> None:
        boxes = jax.tree.leaves(self.game.env.observation_space) if self.settings.channels else []
        if boxes and not any(len(box.shape) == 3 for box in boxes):
            raise UserError(
                "'channels' adds convolutions, but this observation has no grid. Choose another "
                "'observation', or set channels=[]."
            )


def _with_bandit(state: Any, bandit: Bandit, scores: BanditState) -> Any:
    return dataclasses.replace(
        state, params=state.params | {PROFILE: bandit.best(scores)}, bandit=scores
    )


def _without_profile(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name != PROFILE}
