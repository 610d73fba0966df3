"""What every learner provides, and how a budget of steps becomes updates."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxmarl_ltl._settings import Between, convert
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game, GameState, Observation, Policy
from jaxmarl_ltl.games.match import Match
from jaxmarl_ltl.games.rollout import Episodes, Totals
from jaxmarl_ltl.learners.networks import Network, Team
from jaxmarl_ltl.learners.settings import LearnerSettings

Steps = Annotated[int, Between(1)]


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
    losses: dict[str, Float[Array, "agents"]]  # means over the gradient steps


@struct.dataclass
class TrainingState:
    """What every learner's state begins with."""

    params: Any  # all that the policies need
    episodes: Episodes
    key_data: UInt32[Array, "2"]  # fixed; each update folds its number in
    updates: Int[Array, ""]

    def update_keys(self, count: int) -> PRNGKeyArray:
        root = jax.random.wrap_key_data(self.key_data, impl="threefry2x32")
        return jax.random.split(jax.random.fold_in(root, self.updates), count)


def as_key_data(key: PRNGKeyArray) -> UInt32[Array, "2"]:
    """Plain integers, which a checkpoint can hold whatever kind of key they came from."""
    return jax.random.bits(key, (2,), jnp.uint32)


class Learner(ABC):
    """Pure functions over a training state: jit them, scan over updates and vmap over seeds."""

    game: Game
    settings: LearnerSettings
    steps: int

    @cached_property
    def budget(self) -> Budget:
        return Budget.fit(self.steps, self.settings.num_envs, self.settings.rollout_steps)

    @abstractmethod
    def init(self, key: PRNGKeyArray) -> Any:
        """A fresh training state."""

    @abstractmethod
    def update(
        self, state: Any, trainable: Bool[Array, "agents"] | None = None
    ) -> tuple[Any, Metrics]:
        """Collect one window and learn. Agents outside `trainable` play their `policy`."""

    @abstractmethod
    def policy(self, params: Any, agent: int) -> Policy:
        """One agent's frozen policy."""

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

    def _spent(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        return jnp.minimum(updates / self.budget.updates, 1)

    def _learns(self, trainable: Bool[Array, "agents"] | None) -> Bool[Array, "agents"]:
        return jnp.asarray([True] * self.game.num_agents if trainable is None else trainable)

    def _team(self, outputs: int, output_gain: float) -> Team:
        settings, game = self.settings, self.game
        network = Network(
            settings.hidden,
            settings.activation,
            outputs,
            output_gain,
            identities=game.env.num_agents if settings.share_parameters else 0,
            recurrent=settings.recurrent,
            channels=settings.channels,
            channels_last=game.env.channels_last,
        )
        return Team(network, game.num_agents, game.first_seat)

    def _agent_keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """Agents that share parameters start from the same ones."""
        numbers = jnp.arange(self.game.num_agents) * (not self.settings.share_parameters)
        return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, numbers)

    def _first_observation(self, episodes: Episodes) -> Observation:
        return self.game.observe(jax.tree.map(lambda x: x[0], episodes.state))

    def _check_encoder(self) -> None:
        boxes = jax.tree.leaves(self.game.env.observation_space) if self.settings.channels else []
        if boxes and not any(len(box.shape) == 3 for box in boxes):
            raise UserError(
                "'channels' adds convolutions, but this observation has no grid. Choose another "
                "'observation', or set channels=[]."
            )
