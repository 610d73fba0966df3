"""What a learner needs of a game."""

from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

from jaxmarl_ltl.envs.protocol import Environment, Outcome
from jaxmarl_ltl.games.masks import MaskSource
from jaxmarl_ltl.games.objectives import Objectives
from jaxmarl_ltl.games.options import GameOptions
from jaxmarl_ltl.games.rewards import Reward
from jaxmarl_ltl.games.safety import SafetyMonitor
from jaxmarl_ltl.games.state import GameState
from jaxmarl_ltl.games.timestep import Observation, TimeStep


class Playable(Protocol):
    """A `Game`, or one seat of it among frozen policies. The members are described there."""

    @property
    def env(self) -> Environment: ...
    @property
    def options(self) -> GameOptions: ...
    @property
    def objectives(self) -> Objectives: ...
    @property
    def reward(self) -> Reward: ...
    @property
    def safety_monitor(self) -> SafetyMonitor: ...
    @property
    def shield(self) -> MaskSource | None: ...
    @property
    def ends_when_settled(self) -> bool: ...
    @property
    def num_agents(self) -> int: ...
    @property
    def num_actions(self) -> int: ...
    @property
    def bootstraps(self) -> bool: ...

    def start(self, key: PRNGKeyArray, profile: ArrayLike | None = None) -> GameState: ...
    def step_with_final(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, GameState, TimeStep]: ...
    def observe(self, state: GameState) -> Observation: ...
    def action_mask(self, state: GameState) -> Bool[Array, "agents actions"]: ...
    def joint_mask(self, state: GameState) -> Bool[Array, "joint_actions"]: ...
    def global_state(self, state: GameState) -> Observation: ...
    def verdicts(self, state: GameState) -> Bool[Array, "agents"]: ...


def to_act_on(game: Playable, state: GameState) -> dict[str, Any]:
    """The fields of a time step that belong to the state after any reset."""
    return {
        "obs": game.observe(state),
        "mask": game.action_mask(state),
        "global_state": game.global_state(state),
        "monitor_state": state.monitors,
        "joint_mask": state.shield.joint_mask if state.shield else None,
    }


def timestep(
    game: Playable,
    before: GameState,
    state: GameState,
    final: GameState,
    outcome: Outcome,
    native_rewards: Array,
) -> TimeStep:
    """Under jit, the fields that a caller does not read are never computed."""
    done = outcome.done
    return TimeStep(
        **to_act_on(game, state),
        final_obs=game.observe(final),
        final_mask=game.action_mask(final),
        final_global_state=game.global_state(final),
        final_monitor_state=final.monitors,
        rewards=outcome.rewards,
        native_rewards=native_rewards,
        labels=outcome.labels,
        done=done,
        terminated=outcome.terminated,
        truncated=outcome.truncated,
        discount=(~(outcome.terminated if game.bootstraps else done)).astype(jnp.float32),
        satisfied=done & game.verdicts(final),
        violation=game.safety_monitor.newly_violated(before.safety, final.safety),
        fault=state.shield.fault if state.shield else jnp.bool_(False),
        overflow=outcome.overflowed,
        final_joint_mask=final.shield.joint_mask if final.shield else None,
    )
