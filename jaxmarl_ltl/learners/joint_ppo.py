"""Joint PPO: one actor and one critic on the global state, choosing for the whole team."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import GameState, Observation, Policy
from jaxmarl_ltl.games.central import Centre
from jaxmarl_ltl.games.rollout import Window
from jaxmarl_ltl.learners.experience import Experience
from jaxmarl_ltl.learners.learner import Metrics
from jaxmarl_ltl.learners.networks import Memory, Team
from jaxmarl_ltl.learners.policies import own_network
from jaxmarl_ltl.learners.ppo import IPPO, PPOState

MAX_JOINT_ACTIONS = 100_000


@dataclass(frozen=True)
class JointPPO(IPPO):
    """PPO for a team of one, the centre, which earns the agents' mean reward.

    It cannot freeze one agent's part, so it learns only while all agents are trainable.
    """

    def __post_init__(self) -> None:
        if (count := self._centre.num_actions) > MAX_JOINT_ACTIONS:
            raise UserError(
                f"Joint PPO chooses among joint actions, and {self.game.num_agents} agents with "
                f"{self.game.num_actions} actions make {count:,}. The limit is "
                f"{MAX_JOINT_ACTIONS:,}. Use fewer agents, or mappo."
            )
        self._check_plain("Joint PPO", "pr2", "counterfactual", "central_critic")
        super().__post_init__()

    def _update(self, state: PPOState, learns: Bool[Array, "agents"]) -> tuple[PPOState, Metrics]:
        return super()._update(state, learns.all(keepdims=True))

    def _policy(self, params: Any, agent: int) -> Policy:
        """The agent's part of the centre's choice. Seats draw it with one key, and so agree."""
        whole, centre = own_network(self._actor, params["actor"], 0), self._centre
        return Policy(
            _OwnPart(whole.apply, self.game.num_actions),
            {"centre": whole.params, "place": centre.places[agent]},
            whole.init_carry,
            observe=centre,
            correlated=self.game.num_agents > 1,
        )

    def _see(self, state: GameState) -> tuple[Observation, Array]:
        return jax.tree.map(lambda x: x[None], self._centre(state))

    def _act(
        self, params: Any, memory: Memory, state: GameState, key: PRNGKeyArray
    ) -> tuple[Array, Memory, Array]:
        choice, memory, log_probability = super()._act(params, memory, state, key)
        return self._centre.actions(choice[0]), memory, log_probability

    def _experience(self, state: PPOState, window: Window) -> Experience:
        seen = super()._experience(state, window).through(self._see, window)
        return dataclasses.replace(
            seen,
            actions=self._centre.number(seen.actions)[..., None],
            rewards=jnp.mean(seen.rewards, axis=-1, keepdims=True),
        )

    @property
    def _centre(self) -> Centre:
        return Centre(self.game)

    @property
    def _team_size(self) -> int:
        return 1

    @property
    def _actor(self) -> Team:
        return self._team(self._centre.num_actions, output_gain=0.01)


@dataclass(frozen=True)
class _OwnPart:
    choose: Any  # the `apply` of the centre's policy
    num_actions: int

    def __call__(
        self, params: Any, memory: Memory, obs: Observation, mask: Array, key: PRNGKeyArray
    ) -> tuple[Array, Memory]:
        choice, memory = self.choose(params["centre"], memory, obs, mask, key)
        return choice // params["place"] % self.num_actions, memory
