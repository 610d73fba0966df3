"""An environment with one monitored objective per agent."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._batching import replace_if
from jaxmarl_ltl._settings import Settings
from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.games.handcrafted import SHAPINGS, Events
from jaxmarl_ltl.games.specs import SpecPair, compile_spec, one_per_agent
from jaxmarl_ltl.games.timestep import Observation, TimeStep
from jaxmarl_ltl.logic import Automaton, Monitors
from jaxmarl_ltl.logic.monitors import MonitorState


@dataclass(frozen=True)
class GameOptions(Settings):
    """How a game pays its agents and what it adds to their observations.

    reward_mode: "objective" pays the verdict on the last step. "early" pays each change in the
        verdict so far, which sums to the same. "handcrafted" pays the shaping `handcrafted`.
    temporally_extended: agents observe their monitor's state.
    monitor_encoding: that state as a one-hot vector, or as its raw number.
    all_monitors: agents observe the others' monitors too, after their own.
    clock: agents observe the share of the horizon that has passed.
    """

    reward_mode: Literal["objective", "early", "handcrafted"] = "objective"
    handcrafted: str = "native"
    temporally_extended: bool = True
    monitor_encoding: Literal["one_hot", "index"] = "one_hot"
    all_monitors: bool = False
    clock: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        shaping = resolve_name("handcrafted reward", self.handcrafted, SHAPINGS)
        object.__setattr__(self, "handcrafted", shaping)


@struct.dataclass
class GameState:
    env: Any
    monitors: Int[Array, "agents"]
    memory: Bool[Array, "agents bits"]  # of the handcrafted reward
    step: Int[Array, ""]


@dataclass(frozen=True)
class Game:
    """A temporal game. Its methods are pure and handle one episode; `vmap` them for many.

    Monitors read one letter per step and none at reset. The horizon is a true ending, so
    nothing is bootstrapped past it. `automata` are compiled from the specs unless given.
    """

    env: Environment
    specs: Sequence[SpecPair]
    options: GameOptions = dataclasses.field(default_factory=GameOptions)
    automata: tuple[Automaton, ...] = dataclasses.field(default=(), kw_only=True)
    ends_when_settled: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        specs = one_per_agent(self.specs, self.env.agents)
        object.__setattr__(self, "specs", specs)
        if not self.automata:
            object.__setattr__(self, "automata", tuple(compile_spec(s, self.env) for s in specs))
        if self.options.reward_mode == "handcrafted":
            self._check_shaping()

    @property
    def agents(self) -> tuple[str, ...]:
        return self.env.agents

    @property
    def num_agents(self) -> int:
        return self.env.num_agents

    @property
    def num_actions(self) -> int:
        return self.env.num_actions

    @property
    def bootstraps(self) -> bool:
        """Whether an episode can be interrupted, so that its final observation has a value."""
        return False

    @cached_property
    def monitors(self) -> Monitors:
        return Monitors(self.automata, self.env.atoms)

    def agent_index(self, agent: int | str) -> int:
        """The number of an agent that is given by number or name."""
        if isinstance(agent, str):
            return self.agents.index(resolve_name("agent", agent, self.agents))
        if agent not in range(self.num_agents):
            raise UserError(f"The game has no agent {agent}; they are 0 to {self.num_agents - 1}.")
        return int(agent)

    def ending_when_settled(self) -> "Game":
        """This game, but terminating once no verdict can change. The verdicts stay the same."""
        return dataclasses.replace(self, ends_when_settled=True)

    @partial(jax.jit, static_argnums=0)
    def reset(self, key: PRNGKeyArray) -> tuple[GameState, TimeStep]:
        state, no = self._start(key), jnp.bool_(False)
        nothing = Outcome(
            rewards=jnp.zeros(self.num_agents, jnp.float32),
            labels=jnp.zeros(len(self.env.atoms), bool),
            terminated=no,
            truncated=no,
        )
        return state, self._timestep(state, state, nothing)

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
        state = replace_if(outcome.done, final, self._restart, spare_key)
        return state, final, self._timestep(state, final, outcome)

    def advance(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, Outcome]:
        """Take one step without resetting or observing. The outcome has the game's rewards."""
        return self.follow(state, *self.env.step(key, state.env, actions))

    def follow(
        self, state: GameState, env_state: Any, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        """The game's part of `advance`, for a step that the environment has already taken."""
        monitors = self.monitors.step(state.monitors, outcome.labels)
        if self.ends_when_settled:
            cut = self.monitors.settled(monitors).all() & ~outcome.truncated
            outcome = dataclasses.replace(outcome, terminated=outcome.terminated | cut)

        memory = state.memory
        if self.options.reward_mode == "handcrafted":
            rewards, memory = self._shaped(outcome, memory)
        else:
            rewards = self.verdict_rewards(state.monitors, monitors, state.step, outcome.done)
        outcome = dataclasses.replace(outcome, rewards=rewards)
        return GameState(env_state, monitors, memory, state.step + 1), outcome

    def verdict_rewards(
        self, before: MonitorState, after: MonitorState, step: Int[Array, ""], done: Array
    ) -> Float[Array, "agents"]:
        """What the move from `step` pays, in the "objective" or the "early" mode."""
        if self.options.reward_mode == "early":
            return self._winning(after) - (step > 0) * self._winning(before)
        return done * self._winning(after)

    def observe(self, state: GameState) -> Observation:
        """Every agent's observation, stacked."""
        clock = jnp.tile(self._clock(state), (self.num_agents, 1))
        return Observation(self.env.observe(state.env), self.show_monitors(state.monitors), clock)

    def show_monitors(self, monitors: MonitorState) -> Float[Array, "agents features"]:
        """The `monitor` part of every agent's observation."""
        count, options = self.num_agents, self.options
        watched = (count if options.all_monitors else 1) if options.temporally_extended else 0
        own_first = (np.arange(count)[:, None] + np.arange(watched)) % count
        return self._monitor_features(monitors)[own_first].reshape(count, -1)

    def action_mask(self, state: GameState) -> Bool[Array, "agents actions"]:
        return self.env.action_mask(state.env)

    def global_state(self, state: GameState) -> Observation:
        """The environment's global state with every monitor, for a central critic."""
        monitor = self._monitor_features(state.monitors).ravel()
        return Observation(self.env.global_state(state.env), monitor, self._clock(state))

    def _start(self, key: PRNGKeyArray) -> GameState:
        bits = SHAPINGS[self.options.handcrafted].memory_bits
        memory = jnp.zeros((self.num_agents, bits), bool)
        start, monitors = self.env.reset(key), self.monitors.reset()
        if self.env.labels_its_start:
            monitors = self.monitors.step(monitors, self.env.initial_labels(start))
        return GameState(start, monitors, memory, jnp.int32(0))

    def _restart(self, step_key: PRNGKeyArray) -> GameState:
        # Deriving this key only when needed saves a split on every step. No draw or split of the
        # environment's reaches so high an index, so the two never share bits.
        return self._start(jax.random.fold_in(step_key, 2**31 - 1))

    def _timestep(self, state: GameState, final: GameState, outcome: Outcome) -> TimeStep:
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
            satisfied=done & self.monitors.accepting(final.monitors),
            violation=jnp.bool_(False),
            fault=jnp.bool_(False),
        )

    def _winning(self, monitors: Int[Array, "agents"]) -> Float[Array, "agents"]:
        """1 for agents who would like the trace to end now."""
        wanted = np.array([spec.maximises for spec in self.specs])
        return (self.monitors.accepting(monitors) == wanted).astype(jnp.float32)

    def _shaped(self, outcome: Outcome, memory: Array) -> tuple[Array, Array]:
        pay = SHAPINGS[self.options.handcrafted].pay
        labels = dict(zip(self.env.atoms, outcome.labels, strict=True))
        paid = [
            pay(Events(agent, labels, outcome.rewards[i], outcome.done), memory[i])
            for i, agent in enumerate(self.agents)
        ]
        rewards, memories = zip(*paid, strict=True)
        return jnp.stack(rewards).astype(jnp.float32), jnp.stack(memories)

    def _check_shaping(self) -> None:
        if not all(spec.maximises for spec in self.specs):
            raise UserError(
                "A handcrafted reward encourages its formula, so it cannot serve a '<=' or '<' "
                "objective. Use reward_mode 'objective' or 'early'."
            )
        key, actions = jax.ShapeDtypeStruct((2,), jnp.uint32), np.zeros(self.num_agents, np.int32)
        try:
            jax.eval_shape(lambda key: self.advance(key, self._start(key), actions), key)
        except KeyError as atom:
            raise UserError(
                f"The handcrafted reward '{self.options.handcrafted}' reads the atom {atom}, "
                "which this environment lacks."
            ) from None

    def _monitor_features(self, monitors: MonitorState) -> Float[Array, "agents features"]:
        if self.options.monitor_encoding == "index":
            return monitors[:, None].astype(jnp.float32)
        return jax.nn.one_hot(monitors, self.monitors.max_states, dtype=jnp.float32)

    def _clock(self, state: GameState) -> Float[Array, "clock_features"]:
        return jnp.full(int(self.options.clock), state.step / self.env.horizon, jnp.float32)
