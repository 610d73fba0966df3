"""The game that one agent faces while all the others play frozen policies."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._batching import replace_if
from jaxmarl_ltl.games.game import Game, GameState
from jaxmarl_ltl.games.match import Match, Minds
from jaxmarl_ltl.games.timestep import Observation, TimeStep
from jaxmarl_ltl.logic.monitors import MonitorState


@struct.dataclass
class DeviationState(GameState):
    minds: Minds = dataclasses.field(kw_only=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Deviation(Game):
    """A game of one agent, on which any learner can train. Its state keeps every monitor.

    The seat and the policies' parameters may be traced, so one program serves all of them.
    """

    match: Match
    seat: Int[ArrayLike, ""]

    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def of(cls, match: Match, seat: Int[ArrayLike, ""]) -> "Deviation":
        fields = {field.name: getattr(match.game, field.name) for field in dataclasses.fields(Game)}
        return cls(**fields, match=match, seat=seat)

    def __post_init__(self) -> None:
        """The fields come from a game that has been checked."""

    @property
    def agents(self) -> tuple[str, ...]:
        return ("deviator",)

    @property
    def first_seat(self) -> Int[ArrayLike, ""]:
        return self.seat

    def seated(self, per_monitor: Array) -> Array:
        return self._own(per_monitor, axis=-1)

    def start(self, key: PRNGKeyArray, profile: ArrayLike | None = None) -> DeviationState:
        return _start(self.match, key)

    def step_with_final(  # type: ignore[override]
        self, key: PRNGKeyArray, state: DeviationState, actions: Int[Array, "1"]
    ) -> tuple[GameState, GameState, TimeStep]:
        count = self.env.num_agents
        keys = jax.random.split(key, count + 2)
        frozen, minds = self.match.act(state, state.minds, keys[:count])
        joint = jnp.where(jnp.arange(count) == self.seat, actions, frozen)
        final, minds, outcome = self.match.advance(keys[count], state, minds, joint)
        final = dataclasses.replace(final, minds=minds)  # type: ignore[call-arg]

        if self.ends_when_settled:  # here the deviator's verdict is the only one that matters
            cut = self.seated(self.monitors.settled(final.monitors))[0] & ~outcome.truncated
            outcome = dataclasses.replace(outcome, terminated=outcome.terminated | cut)
        rewards = self.verdict_rewards(state.monitors, final.monitors, state.step, outcome.done)
        outcome = dataclasses.replace(outcome, rewards=rewards)
        after = replace_if(outcome.done, final, _start, self.match.without_parameters(), keys[-1])
        return after, final, self._timestep(state, after, final, outcome)

    def verdict_rewards(
        self, before: MonitorState, after: MonitorState, step: Int[Array, ""], done: Array
    ) -> Float[Array, "1"]:
        return self.seated(self.match.game.verdict_rewards(before, after, step, done))

    def observe(self, state: GameState) -> Observation:
        return jax.tree.map(self._own, self.match.game.observe(state))

    def show_monitors(self, monitors: MonitorState) -> Float[Array, "1 features"]:
        return self._own(self.match.game.show_monitors(monitors))

    def action_mask(self, state: GameState) -> Bool[Array, "1 actions"]:
        return self._own(self.match.game.action_mask(state))

    def _own(self, stacked: Array, axis: int = 0) -> Array:
        return jax.lax.dynamic_slice_in_dim(stacked, self.seat, 1, axis % stacked.ndim)


def _start(match: Match, key: PRNGKeyArray) -> DeviationState:
    state, minds = match.start(key)
    return DeviationState(**vars(state), minds=minds)
