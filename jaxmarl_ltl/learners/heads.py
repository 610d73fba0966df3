"""What a value network's outputs mean. Arrays end in an agent axis, before any axis of outputs."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game
from jaxmarl_ltl.learners.networks import of_action
from jaxmarl_ltl.learners.settings import LearnerSettings, NashSettings
from jaxmarl_ltl.learners.stage_games import solve_stage_game

Outputs = Float[Array, "*batch agents outputs"]
Strategies = Float[Array, "*batch agents actions"]
Actions = Int[Array, "*batch agents"]


@dataclass(frozen=True)
class Head:
    """Independent Q-learning: a value for each of the agent's own actions."""

    agents: int
    actions: int

    double: ClassVar[bool] = True  # the online network chooses a target's action

    @property
    def size(self) -> int:
        return self.actions

    def action_values(self, outputs: Float[Array, "*batch outputs"]) -> Array:
        return outputs

    def strategies(
        self, outputs: Outputs, mask: Bool[Array, "*batch agents actions"]
    ) -> Strategies:
        """Greedy among the allowed actions, with the lowest on ties."""
        best = jnp.where(mask, self.action_values(outputs), -jnp.inf).argmax(axis=-1)
        return jax.nn.one_hot(best, self.actions)

    def choose(self, outputs: Outputs, mask: Array) -> tuple[Strategies, dict[str, Array]]:
        """`strategies` for acting, with any figures per agent that belong in the curves."""
        return self.strategies(outputs, mask), {}

    def values(self, outputs: Outputs, strategies: Strategies) -> Float[Array, "*batch agents"]:
        return jnp.where(strategies > 0, strategies * self.action_values(outputs), 0).sum(axis=-1)

    def taken(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        """The outputs that learn from a joint action."""
        return of_action(outputs, actions)

    def follows(self, strategies: Strategies, actions: Actions) -> Bool[Array, "*batch agents"]:
        """Whether what follows the joint action is, for each agent, what its target assumes."""
        return of_action(strategies, actions) > 0

    def model_loss(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        return jnp.zeros(actions.shape)


@dataclass(frozen=True)
class TeamHead(Head):
    """VDN: agents choose by their own values, and each one's value is the team's, their sum."""

    def values(self, outputs: Outputs, strategies: Strategies) -> Float[Array, "*batch agents"]:
        return team_sum(super().values(outputs, strategies))

    def taken(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        return team_sum(super().taken(outputs, actions))

    def follows(self, strategies: Strategies, actions: Actions) -> Bool[Array, "*batch agents"]:
        return team_sum(~super().follows(strategies, actions)) == 0


@dataclass(frozen=True)
class OptimisticHead(Head):
    """PR2 as published: Q(own action, others' joint action), who are taken to play its softmax.

    The own action is the most significant digit, and the first opponent's the least.
    """

    double: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_joint_actions("PR2", self.agents, self.actions, 2**14)

    @property
    def size(self) -> int:
        return self.actions**self.agents

    def action_values(self, outputs: Float[Array, "*batch outputs"]) -> Array:
        q = outputs[..., : self.actions**self.agents].reshape(*outputs.shape[:-1], self.actions, -1)
        return (self._response(outputs, q) * q).sum(axis=-1)

    def taken(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        places = self.actions ** np.arange(self.agents)
        others = (self._of_others(actions) * places[:-1]).sum(axis=-1)
        return of_action(outputs, actions * places[-1] + others)

    def _response(self, outputs: Array, q: Array) -> Float[Array, "*batch actions replies"]:
        return jax.nn.softmax(q)

    def _of_others(self, actions: Actions) -> Int[Array, "*batch agents opponents"]:
        others = [np.delete(np.arange(self.agents), me) for me in range(self.agents)]
        return actions[..., np.stack(others)]


@dataclass(frozen=True)
class FittedHead(OptimisticHead):
    """PR2 whose further outputs predict each opponent's action, fitted by cross-entropy.

    Moves are simultaneous, so the prediction does not depend on the agent's own action.
    """

    double: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return super().size + (self.agents - 1) * self.actions

    def model_loss(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        return -of_action(self._log_odds(outputs), self._of_others(actions)).sum(axis=-1)

    def _response(self, outputs: Array, q: Array) -> Float[Array, "*batch 1 replies"]:
        return joint_odds(jnp.exp(self._log_odds(outputs))[..., ::-1, :])[..., None, :]

    def _log_odds(self, outputs: Array) -> Float[Array, "*batch opponents actions"]:
        logits = outputs[..., super().size :]
        return jax.nn.log_softmax(logits.reshape(*logits.shape[:-1], self.agents - 1, self.actions))


@dataclass(frozen=True)
class NashHead(Head):
    """Nash-Q: a value per joint action, in which agent 0's is the most significant digit."""

    settings: NashSettings

    def __post_init__(self) -> None:
        check_joint_actions("Nash-Q", self.agents, self.actions, 1000)

    @property
    def size(self) -> int:
        return self.actions**self.agents

    def choose(self, outputs: Outputs, mask: Array) -> tuple[Strategies, dict[str, Array]]:
        def solve_one(outputs: Array, mask: Array) -> tuple[Array, Array]:
            payoffs = outputs.reshape(self.agents, *[self.actions] * self.agents)
            strategies, regret = solve_stage_game(payoffs, mask, self.settings)
            return strategies, regret

        solve = jnp.vectorize(solve_one, signature="(n,k),(n,a)->(n,a),()")
        strategies, regret = solve(outputs, mask)
        return strategies, {"stage_regret": jnp.broadcast_to(regret[..., None], mask.shape[:-1])}

    def strategies(
        self, outputs: Outputs, mask: Bool[Array, "*batch agents actions"]
    ) -> Strategies:
        """The selected equilibrium of the game that all agents' outputs make."""
        return self.choose(outputs, mask)[0]

    def values(self, outputs: Outputs, strategies: Strategies) -> Float[Array, "*batch agents"]:
        odds = joint_odds(strategies)[..., None, :]
        return jnp.where(odds > 0, odds * outputs, 0).sum(axis=-1)

    def taken(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        return of_action(outputs, self.joint_index(actions)[..., None])

    def follows(self, strategies: Strategies, actions: Actions) -> Bool[Array, "*batch agents"]:
        everyone = super().follows(strategies, actions).all(axis=-1, keepdims=True)
        return jnp.broadcast_to(everyone, actions.shape)

    def joint_index(self, actions: Actions) -> Int[Array, "*batch"]:
        return (actions * self.actions ** np.arange(self.agents)[::-1]).sum(axis=-1)


def pr2_head(game: Game, settings: LearnerSettings) -> Head:
    kind = FittedHead if settings.opponent_model == "fitted" else OptimisticHead
    return kind(game.num_agents, game.num_actions)


def team_sum(each: Float[Array, "*batch agents"]) -> Float[Array, "*batch agents"]:
    return jnp.broadcast_to(each.sum(axis=-1, keepdims=True), each.shape)


def joint_odds(strategies: Strategies) -> Float[Array, "*batch joint_actions"]:
    """Of independent players, the first being the most significant digit."""
    batch = strategies.shape[:-2]
    odds = jnp.ones((*batch, 1))
    for player in range(strategies.shape[-2]):
        odds = (odds[..., :, None] * strategies[..., player, None, :]).reshape(*batch, -1)
    return odds


def check_joint_actions(family: str, agents: int, actions: int, limit: int) -> None:
    if actions**agents > limit:
        raise UserError(
            f"{family} learns a value for each joint action, and {agents} agents with {actions} "
            f"actions make {actions**agents:,}. The limit is {limit:,}. Use fewer agents, or "
            "ippo or iql."
        )
