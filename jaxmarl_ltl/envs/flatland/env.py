"""The parameters, rewards and endings of Flatland."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8, UInt32

from jaxmarl_ltl._core.settings import Between, Count
from jaxmarl_ltl.envs.flatland import labeller, observation, picture, rules
from jaxmarl_ltl.envs.flatland.labeller import MEANINGS
from jaxmarl_ltl.envs.flatland.state import ENTRIES, WAITING, FlatlandState
from jaxmarl_ltl.envs.noiseless import Noiseless, NoNoise
from jaxmarl_ltl.envs.protocol import NO_LIMIT, Box, Outcome
from jaxmarl_ltl.errors import UserError

# The simulator's timetable for this track, and what it charges for missing the end of it.
_LATEST_ARRIVAL, _TIMETABLE_END = 8, 9
_NOT_ENTERED_PENALTY, _UNFINISHED_PENALTY = 5, 2


@dataclass(frozen=True)
class Flatland(Noiseless[FlatlandState]):
    """Two trains must cross one single track in opposite directions, so one has to wait.

    Actions: 1 left, 2 forward and 3 right all mean go; 4 stops; 0 and anything else carries on.
    Observation: the 252 floats of Flatland's normalised tree.
    Reward: "progress" pays for each cell gained and for arriving, and charges for steps and
    deadlocks. "native" charges for missing the timetable. Unless `team_done`, a train gets
    nothing after the step on which it arrives.
    Ending: both arrivals terminate. Otherwise the smaller of `max_cycles` (0 or None for no
    limit) and `timetable_limit` truncates.
    Atoms, each after `agent_i_`: `waiting`, `ready_to_depart`, `moving`, `stopped`, `done`,
    `at_ROW_COLUMN`, `off_map`, `at_target`, `deadlocked`, `stopped_by_conflict`,
    `yields_to_agent_j_ok`, and the never true `malfunction` and `malfunction_off_map`.
    """

    version: ClassVar[int] = 1
    atom_meanings = MEANINGS
    labels_its_start: ClassVar[bool] = True
    idle_action: ClassVar[int] = rules.CARRY_ON

    scenario: Literal["single_track_meet"] = "single_track_meet"
    reward_mode: Literal["progress", "native"] = "progress"
    team_done: bool = True
    max_cycles: Annotated[int, Between(0, NO_LIMIT)] | None = 30
    timetable_limit: Count = _TIMETABLE_END
    progress_reward_scale: float = 1.0
    arrival_bonus: float = 5.0
    deadlock_penalty: float = 5.0
    step_penalty: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward_mode == "native" and self.timetable_limit != _TIMETABLE_END:
            raise UserError(
                f"The 'native' reward follows a timetable of {_TIMETABLE_END} steps, so "
                f"'timetable_limit' cannot be {self.timetable_limit}. Use reward_mode 'progress'."
            )

    @property
    def agents(self) -> tuple[str, ...]:
        return ("agent_0", "agent_1")

    @property
    def num_actions(self) -> int:
        return rules.STOP + 1

    @property
    def atoms(self) -> tuple[str, ...]:
        return labeller.ATOMS

    @property
    def local_alphabets(self) -> tuple[tuple[str, ...], ...]:
        return labeller.LOCAL_ALPHABETS

    @property
    def horizon(self) -> int:
        return min(self.max_cycles or NO_LIMIT, self.timetable_limit)

    def with_horizon(self, steps: int) -> Self:
        """Lengthens the timetable too, where that would end the episode sooner."""
        limited = super().with_horizon(steps)
        timetable_limit = max(self.timetable_limit, limited.max_cycles or NO_LIMIT)
        return dataclasses.replace(limited, timetable_limit=timetable_limit)

    @property
    def observation_space(self) -> Box:
        return Box((observation.SIZE,), jnp.float32, low=-1)

    def reset(self, key: PRNGKeyArray) -> FlatlandState:
        status, no = jnp.full(2, WAITING, jnp.int32), jnp.zeros(2, bool)
        return FlatlandState(status, jnp.asarray(ENTRIES), no, no, jnp.int32(0))

    def initial_labels(self, state: FlatlandState) -> Bool[Array, "atoms"]:
        return labeller.label(state)

    def transition(
        self, state: FlatlandState, actions: Int[Array, "agents"], noise: NoNoise
    ) -> tuple[FlatlandState, Outcome]:
        after = rules.advance(state, actions)
        pay = self._progress_rewards if self.reward_mode == "progress" else _native_rewards
        playing = ~state.done | self.team_done
        terminated = after.done.all()
        return after, Outcome(
            rewards=jnp.where(playing, pay(state, after), 0).astype(jnp.float32),
            labels=labeller.label(after),
            terminated=terminated,
            truncated=~terminated & (after.step >= self.horizon),
        )

    def observe(self, state: FlatlandState) -> Float[Array, "agents 252"]:
        return observation.observe(state)

    def action_mask(self, state: FlatlandState) -> Bool[Array, "agents actions"]:
        """A finished train can only carry on."""
        return ~state.done[:, None] | (np.arange(self.num_actions) == rules.CARRY_ON)

    def global_state(self, state: FlatlandState) -> Float[Array, "504"]:
        return self.observe(state).ravel()

    def frame(self, state: FlatlandState) -> UInt8[Array, "height width 3"]:
        return picture.frame(state)

    def legend(self, state: FlatlandState) -> dict[str, UInt8[Array, "side side 3"]]:
        return picture.legend(self.agents)

    @property
    def starts_bound(self) -> int:
        return 1

    def list_starts(self) -> tuple[FlatlandState, Float[Array, "1"]]:
        return jax.tree.map(lambda x: x[None], self.reset(jax.random.key(0))), jnp.ones(1)

    def state_key(self, state: FlatlandState) -> UInt32[Array, "words"]:
        parts = [state.status, state.columns, state.deadlocked, state.yield_broken]
        return jnp.concatenate(parts).astype(jnp.uint32)

    def _progress_rewards(
        self, before: FlatlandState, after: FlatlandState
    ) -> Float[Array, "agents"]:
        return (
            self.progress_reward_scale * (before.distances - after.distances)
            + self.arrival_bonus * (after.done & ~before.done)
            - self.deadlock_penalty * after.deadlocked
            - self.step_penalty
        )


def _native_rewards(before: FlatlandState, after: FlatlandState) -> Int[Array, "agents"]:
    delay = jnp.maximum(0, after.step - _LATEST_ARRIVAL)
    missed = jnp.where(after.on_track, after.distances + _UNFINISHED_PENALTY, _NOT_ENTERED_PENALTY)
    return -jnp.where(after.done, delay * ~before.done, missed * (after.step == _TIMETABLE_END))
