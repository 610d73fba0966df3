"""Nash-Q with networks: the deep Q-learner, centralised and with a joint-action head."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmarl_ltl.games import Game, GameState, Observation, Policy
from jaxmarl_ltl.learners.heads import NashHead
from jaxmarl_ltl.learners.networks import Memory, Team
from jaxmarl_ltl.learners.policies import deciding
from jaxmarl_ltl.learners.q_learning import IQL
from jaxmarl_ltl.learners.settings import NashSettings


@dataclass(frozen=True)
class NetworkNashQ(IQL):
    """Every agent's network reads all agents' observations. Together they make the stage game."""

    nash: NashSettings = dataclasses.field(default_factory=NashSettings, kw_only=True)

    def _policy(self, params: Any, agent: int) -> Policy:
        """Samples the agent's part of the stage equilibrium."""
        return deciding(
            _ByEquilibrium(self._networks, self._head),
            {"networks": params, "agent": jnp.int32(agent)},
            self._networks.blank_memory(),
            _SeeEveryone(self.game),
        )

    def _inputs(self, obs: Observation) -> Observation:
        return _pooled(obs)

    @cached_property
    def _head(self) -> NashHead:
        return NashHead(self.game.num_agents, self.game.num_actions, self.nash)


def _pooled(obs: Observation) -> Observation:
    """Give each agent everyone's view and monitor, in agent order."""
    axis, agents = obs.clock.ndim - 2, obs.clock.shape[-2]

    def spread(agent: int, x: Array) -> Array:
        return jnp.broadcast_to(jax.lax.index_in_dim(x, agent, axis), x.shape)

    parts = (jax.tree.map(partial(spread, i), (obs.view, obs.monitor)) for i in range(agents))
    views, monitors = zip(*parts, strict=True)
    return Observation(views, jnp.concatenate(monitors, axis=-1), obs.clock)


@dataclass(frozen=True)
class _SeeEveryone:
    game: Game

    def __call__(self, state: GameState) -> tuple[Observation, Array]:
        return _pooled(self.game.observe(state)), self.game.action_mask(state)


@dataclass(frozen=True)
class _ByEquilibrium:
    networks: Team
    head: NashHead

    def __call__(
        self, params: Any, memory: Memory, obs: Observation, mask: Array
    ) -> tuple[Array, Memory]:
        outputs, memory = self.networks.apply(params["networks"], memory, obs)
        return jnp.log(self.head.strategies(outputs, mask)[params["agent"]]), memory
