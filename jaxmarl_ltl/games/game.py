"""An environment with a monitored objective per agent, a safety formula, or both."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._batching import replace_if
from jaxmarl_ltl._settings import Between, convert
from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.envs.protocol import atom_names
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.games import features, handcrafted
from jaxmarl_ltl.games.masks import MaskSource, ShieldState, all_combinations
from jaxmarl_ltl.games.options import SAFETY_OPTIONS, GameOptions
from jaxmarl_ltl.games.safety import SafetyState, compile_instance, safety_formulas
from jaxmarl_ltl.games.specs import SpecPair, compile_spec, one_per_agent
from jaxmarl_ltl.games.timestep import Observation, TimeStep
from jaxmarl_ltl.logic import Automaton, Monitors, compile_formula
from jaxmarl_ltl.logic.monitors import MonitorState


@struct.dataclass
class GameState:
    env: Any
    monitors: Int[Array, "agents"]
    memory: Bool[Array, "agents bits"]  # of the handcrafted reward
    step: Int[Array, ""]
    safety: SafetyState | None = None
    shield: ShieldState | None = None


@dataclass(frozen=True)
class Game:
    """Its methods are pure and handle one episode; `vmap` them for many.

    With `specs` it is a temporal game, whose horizon is a true ending. With `safety` alone it is
    a safety task, which pays the environment's reward and bootstraps past its step limit. A
    violation never ends an episode. A `shield` narrows the masks. Automata are compiled from the
    formulas unless given.

    The shield must be for these rules, and must ensure `safety`. To measure a formula that it
    does not promise, set `shield_keeps_safety=False`.

    `ends_when_settled` and `exploring_starts`, a share of episodes, are for training.
    """

    env: Environment
    specs: Sequence[SpecPair] = ()
    options: GameOptions = dataclasses.field(default_factory=GameOptions)
    _: KW_ONLY
    safety: Sequence[str] = ()
    shield: MaskSource | None = None
    shield_keeps_safety: bool = True
    automata: tuple[Automaton, ...] = ()
    safety_automata: tuple[Automaton, ...] = ()
    ends_when_settled: bool = False
    exploring_starts: float = 0.0

    def __post_init__(self) -> None:
        env, settle = self.env, partial(object.__setattr__, self)
        atom_names(env.atoms)  # refuses too many
        settle("safety", safety_formulas(self.safety, env))
        if not self.safety_automata:
            settle("safety_automata", tuple(compile_instance(f, env) for f in self.safety))
        if self.specs or not self.safety:
            settle("specs", one_per_agent(self.specs, env.agents))
            settle("automata", self.automata or tuple(compile_spec(s, env) for s in self.specs))
        else:
            # Monitors of one state stand in for objectives, so that learners need no special case.
            settle("specs", ())
            settle("automata", (compile_formula("true", "builtin"),) * env.num_agents)
            settle("options", SAFETY_OPTIONS if self.options == GameOptions() else self.options)
        self._check_rewards()
        if self.exploring_starts and not env.provides("exploring_reset"):
            raise UserError(f"{type(env).__name__} has no exploring starts.")
        if self.exploring_starts and self.shield:
            raise UserError(
                "A shield covers only what the true start leads to. Set exploring_starts=0."
            )
        if self.shield:
            self.shield.check_fits(env, tuple(self.safety) * self.shield_keeps_safety)

    @property
    def agents(self) -> tuple[str, ...]:
        return self.env.agents

    @property
    def num_agents(self) -> int:
        return len(self.agents)

    @property
    def num_actions(self) -> int:
        return self.env.num_actions

    @property
    def is_safety_task(self) -> bool:
        return not self.specs

    @property
    def bootstraps(self) -> bool:
        """Whether an episode can be interrupted, so that its final observation has a value."""
        return self.is_safety_task

    @property
    def return_range(self) -> tuple[float, float]:
        """What the rest of an episode can pay."""
        ranges = {"objective": (0.0, 1.0), "early": (-1.0, 1.0)}
        return ranges.get(self.options.reward_mode, (-math.inf, math.inf))

    @property
    def first_seat(self) -> Int[ArrayLike, ""]:
        """The environment's number for the first of `agents`: 0, except in a deviation search."""
        return 0

    def seated(self, per_monitor: Array) -> Array:
        """Of an array whose last axis is the monitors', the part that belongs to `agents`."""
        return per_monitor

    @cached_property
    def monitors(self) -> Monitors:
        return Monitors(self.automata, self.env.atoms)

    @cached_property
    def safety_monitors(self) -> Monitors:
        return Monitors(self.safety_automata, self.env.atoms)

    def require_objectives(self, purpose: str) -> None:
        if self.is_safety_task:
            raise UserError(
                f"{purpose} needs an objective for each agent, and a safety task has none. Give "
                "it a 'formula'."
            )

    def agent_index(self, agent: int | str) -> int:
        """The number of an agent that is given by number or name."""
        if isinstance(agent, str):
            return self.agents.index(resolve_name("agent", agent, self.agents))
        if agent not in range(self.num_agents):
            raise UserError(f"The game has no agent {agent}; they are 0 to {self.num_agents - 1}.")
        return int(agent)

    def ending_when_settled(self) -> "Game":
        """This game, but terminating once no verdict can change, on safety either."""
        return dataclasses.replace(self, ends_when_settled=not self.is_safety_task)

    def start(self, key: PRNGKeyArray, profile: ArrayLike | None = None) -> GameState:
        """A new episode, without observing it."""
        if not self.exploring_starts:
            return self.begin(self.env.reset(key), profile)
        choice_key, usual_key, exploring_key = jax.random.split(key, 3)
        choose = partial(jnp.where, jax.random.bernoulli(choice_key, self.exploring_starts))
        anywhere = self.env.exploring_reset(exploring_key)
        start = jax.tree.map(choose, anywhere, self.env.reset(usual_key))
        return dataclasses.replace(self.begin(start, profile), step=self.env.elapsed(start))

    def restart(self, key: PRNGKeyArray, shield: ShieldState | None) -> GameState:
        """`start` after an episode, keeping its shield's choice of profile and any fault."""
        if shield is None:
            return self.start(key)
        state: Any = self.start(key, shield.next_profile)
        return dataclasses.replace(state, shield=state.shield.with_fault(shield.fault))

    def begin(self, env_state: Any, profile: ArrayLike | None = None) -> GameState:
        """The game's part of `start`, for a state that the environment has already drawn."""
        memory = handcrafted.blank_memory(self.options.handcrafted, self.env)
        safety = (
            SafetyState(self.safety_monitors.reset(), jnp.bool_(False)) if self.safety else None
        )
        shield = self.shield.start(self.env, env_state, profile) if self.shield else None
        state = GameState(env_state, self.monitors.reset(), memory, jnp.int32(0), safety, shield)
        if self.env.labels_its_start:
            return self._read(state, self.env.initial_labels(env_state))
        if safety and self.env.provides("initial_labels"):
            read = self._read(state, self.env.initial_labels(env_state))
            return dataclasses.replace(state, safety=read.safety)
        return state

    def reset(
        self, key: PRNGKeyArray, profile: ArrayLike | None = None
    ) -> tuple[GameState, TimeStep]:
        """`profile` chooses among a contract shield's, for this episode and those after it."""
        count = self.shield.num_profiles if self.shield else 0
        if profile is not None and not count:
            raise UserError("'profile' chooses among a shield's profiles, and the game has none.")
        if isinstance(profile, numbers.Real):
            profile = convert("profile", profile, Annotated[int, Between(0, count - 1)])
        return self._reset(key, profile)

    @partial(jax.jit, static_argnums=0)
    def _reset(self, key: PRNGKeyArray, profile: ArrayLike | None) -> tuple[GameState, TimeStep]:
        state, no = self.start(key, profile), jnp.bool_(False)
        labels = jnp.zeros(len(self.env.atoms), bool)
        if self.env.provides("initial_labels"):
            labels = self.env.initial_labels(state.env)
        nothing = Outcome(jnp.zeros(self.num_agents, jnp.float32), labels, no, no)
        return self.reported(state), self._timestep(state, state, state, nothing)

    @partial(jax.jit, static_argnums=0)
    def step(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, TimeStep]:
        """Take one step, and start a new episode if it was the last."""
        state, _, timestep = self.step_with_final(key, state, actions)
        return state, timestep

    @partial(jax.jit, static_argnums=0)
    def step_with_final(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, GameState, TimeStep]:
        """`step`, with the state from before any reset as its second result."""
        spare_key = jax.random.clone(key)
        final, outcome = self.advance(key, state, actions)
        after = replace_if(outcome.done, final, self._restart, spare_key, final.shield)
        return after, final, self._timestep(state, after, final, outcome)

    def advance(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, Outcome]:
        """Take one step without resetting or observing. The outcome has the game's rewards."""
        moved = self.env.step(key, state.env, actions)
        return self.follow(self.obeying(state, actions), *moved)

    def obeying(self, state: GameState, actions: ArrayLike) -> GameState:
        """The state, with a fault if the shield does not allow these actions in it."""
        if state.shield is None:
            return state
        fault = state.shield.fault | ~state.shield.allows(jnp.asarray(actions))
        return dataclasses.replace(state, shield=dataclasses.replace(state.shield, fault=fault))

    def follow(
        self, state: GameState, env_state: Any, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        """The game's part of `advance`, for a step that the environment has already taken."""
        after = self.reported(self._read(state, outcome.labels))
        if self.shield and state.shield:
            shield = self.shield.step(self.env, state.shield, env_state, outcome)
            after = dataclasses.replace(after, shield=shield)
        if self.ends_when_settled:
            settled = self.monitors.settled(after.monitors).all() & self._safety_settled(after)
            cut = settled & ~outcome.truncated
            outcome = dataclasses.replace(outcome, terminated=outcome.terminated | cut)

        memory = state.memory
        if self.options.reward_mode == "handcrafted":
            rewards, memory = handcrafted.shaped_rewards(
                self.options.handcrafted, self.env, outcome, memory
            )
        else:
            rewards = self.verdict_rewards(state.monitors, after.monitors, state.step, outcome.done)
        after = dataclasses.replace(after, env=env_state, memory=memory, step=state.step + 1)
        return after, dataclasses.replace(outcome, rewards=rewards.astype(jnp.float32))

    def violated(self, state: GameState) -> Bool[Array, ""]:
        """Whether the episode so far breaks the safety formula."""
        if state.safety is None:
            return jnp.bool_(False)
        return ~self.safety_monitors.accepting(state.safety.monitors).all()

    def newly_violated(self, before: GameState, after: GameState) -> Bool[Array, ""]:
        """True once in an episode that breaks the safety formula."""
        return self.violated(after) & (before.safety is None or ~before.safety.reported)

    def reported(self, state: GameState) -> GameState:
        """The state, after its violation, if any, has been shown."""
        if state.safety is None:
            return state
        safety = SafetyState(state.safety.monitors, reported=self.violated(state))
        return dataclasses.replace(state, safety=safety)

    def verdicts(self, state: GameState) -> Bool[Array, "agents"]:
        """If the episode ended now. In a safety task, each is whether it has been safe."""
        if self.is_safety_task:
            return jnp.full(self.num_agents, ~self.violated(state))
        return self.seated(self.monitors.accepting(state.monitors))

    def verdict_rewards(
        self, before: MonitorState, after: MonitorState, step: Int[Array, ""], done: Array
    ) -> Float[Array, "agents"]:
        """What the move from `step` pays, in the "objective" or the "early" mode."""
        if self.options.reward_mode == "early":
            return self._winning(after) - (step > 0) * self._winning(before)
        return done * self._winning(after)

    def observe(self, state: GameState) -> Observation:
        """Every agent's observation, stacked."""
        common, clock = (
            jnp.tile(part(self, state), (self.num_agents, 1))
            for part in (features.common, features.clock)
        )
        monitor = jnp.hstack([self.show_monitors(state.monitors), common])
        return Observation(self.env.observe(state.env), monitor, clock)

    def show_monitors(self, monitors: MonitorState) -> Float[Array, "agents features"]:
        """What every agent's observation shows of the objectives' monitors."""
        return features.objectives(self, monitors)

    def action_mask(self, state: GameState) -> Bool[Array, "agents actions"]:
        """The actions that are legal, and that any shield allows."""
        return state.shield.mask if state.shield else self.env.action_mask(state.env)

    def joint_mask(self, state: GameState) -> Bool[Array, "joint_actions"]:
        """For a central chooser, with agent 0 as the highest digit. A joint shield allows more
        here than the combinations of `action_mask`."""
        if state.shield and state.shield.joint_mask is not None:
            return state.shield.joint_mask
        return all_combinations(self.action_mask(state))

    def global_state(self, state: GameState) -> Observation:
        """The environment's global state with every monitor, for a central critic."""
        parts = features.every_objective(self, state.monitors), features.common(self, state)
        clock = features.clock(self, state)
        return Observation(self.env.global_state(state.env), jnp.concatenate(parts), clock)

    def _read(self, state: GameState, labels: Bool[Array, "atoms"]) -> GameState:
        """The state with every monitor one letter further."""
        if (safety := state.safety) is not None:
            safety = SafetyState(
                self.safety_monitors.step(safety.monitors, labels), safety.reported
            )
        monitors = self.monitors.step(state.monitors, labels)
        return dataclasses.replace(state, monitors=monitors, safety=safety)

    def _safety_settled(self, state: GameState) -> Bool[Array, ""]:
        if state.safety is None or (self.shield and self.shield_keeps_safety):
            return jnp.bool_(True)
        return self.violated(state) | self.safety_monitors.settled(state.safety.monitors).all()

    def _restart(self, step_key: PRNGKeyArray, shield: ShieldState | None) -> GameState:
        # Deriving this key only when needed saves a split on every step. No draw or split of the
        # environment's reaches so high an index, so the two never share bits.
        return self.restart(jax.random.fold_in(step_key, 2**31 - 1), shield)

    def _timestep(
        self, before: GameState, state: GameState, final: GameState, outcome: Outcome
    ) -> TimeStep:
        # Under jit, the fields that a caller does not read are never computed.
        done = outcome.done
        return TimeStep(
            obs=self.observe(state),
            mask=self.action_mask(state),
            global_state=self.global_state(state),
            monitor_state=state.monitors,
            final_obs=self.observe(final),
            final_mask=self.action_mask(final),
            final_global_state=self.global_state(final),
            final_monitor_state=final.monitors,
            rewards=outcome.rewards,
            labels=outcome.labels,
            done=done,
            terminated=outcome.terminated,
            truncated=outcome.truncated,
            discount=(~(outcome.terminated if self.bootstraps else done)).astype(jnp.float32),
            satisfied=done & self.verdicts(final),
            violation=self.newly_violated(before, final),
            fault=state.shield.fault if state.shield else jnp.bool_(False),
            joint_mask=state.shield.joint_mask if state.shield else None,
            final_joint_mask=final.shield.joint_mask if final.shield else None,
        )

    def _winning(self, monitors: Int[Array, "agents"]) -> Float[Array, "agents"]:
        """1 for agents who would like the trace to end now."""
        wanted = np.array([spec.maximises for spec in self.specs])
        return (self.monitors.accepting(monitors) == wanted).astype(jnp.float32)

    def _check_rewards(self) -> None:
        mode = self.options.reward_mode
        if mode != "handcrafted" and self.is_safety_task:
            raise UserError(
                f"A safety task has no objective for reward_mode '{mode}' to pay. Give it a "
                "'formula', or use 'handcrafted' for the environment's reward."
            )
        if mode == "handcrafted" and not all(spec.maximises for spec in self.specs):
            raise UserError(
                "A handcrafted reward encourages its formula, so it cannot serve a '<=' or '<' "
                "objective. Use reward_mode 'objective' or 'early'."
            )
        if mode == "handcrafted":
            handcrafted.check_shaping(self.options.handcrafted, self.env)
