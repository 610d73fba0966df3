"""Nash-Q's values: the payoffs of a stage game."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl._core.joint_actions import all_combinations, places
from jaxmarl_ltl.learners.nash.stage_games import solve_stage_game
from jaxmarl_ltl.learners.settings import NashSettings
from jaxmarl_ltl.networks.heads import Actions, Head, Outputs, Strategies, check_joint_actions
from jaxmarl_ltl.networks.layers import of_action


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
        probabilities = all_combinations(strategies)[..., None, :]
        return jnp.where(probabilities > 0, probabilities * outputs, 0).sum(axis=-1)

    def taken(self, outputs: Outputs, actions: Actions) -> Float[Array, "*batch agents"]:
        return of_action(outputs, self.joint_index(actions)[..., None])

    def follows(self, strategies: Strategies, actions: Actions) -> Bool[Array, "*batch agents"]:
        everyone = super().follows(strategies, actions).all(axis=-1, keepdims=True)
        return jnp.broadcast_to(everyone, actions.shape)

    def joint_index(self, actions: Actions) -> Int[Array, "*batch"]:
        return (actions * places(self.agents, self.actions)).sum(axis=-1)
