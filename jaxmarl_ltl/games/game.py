"""A game is an environment with objectives, a reward and constraints. Training wraps a game."""

import abc
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import replace_if
from jaxmarl_ltl._core.executables import inlined
from jaxmarl_ltl._core.joint_actions import all_combinations
from jaxmarl_ltl._core.settings import Between, Probability, convert
from jaxmarl_ltl._core.spaces import JointSpace
from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.envs.optional import Labelling, Learning, provides
from jaxmarl_ltl.envs.protocol import atom_names, require_environment
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.games.constraints import (
    Constraint,
    ConstraintMonitors,
    compile_constraints,
    instances_of,
)
from jaxmarl_ltl.games.families import Levels, options_for, read_families
from jaxmarl_ltl.games.masks import MaskSource, ShieldState
from jaxmarl_ltl.games.objectives import (
    Objectives,
    SafetyMonitor,
    compile_instance,
    safety_formulas,
)
from jaxmarl_ltl.games.rewards import Shaping, reward_of, with_shaping
from jaxmarl_ltl.games.specs import (
    CONSTRAINT_OPTIONS,
    SAFETY_OPTIONS,
    GameOptions,
    SpecPair,
    compile_spec,
    one_per_agent,
)
from jaxmarl_ltl.games.timestep import (
    GameState,
    Observation,
    Reward,
    TimeStep,
    overrides_in,
    timestep,
    with_asked,
)
from jaxmarl_ltl.logic import Automaton
from jaxmarl_ltl.logic.families import Family

T = TypeVar("T")


class AbstractGame(abc.ABC):
    """How episodes follow one another, in a `Game` and in the `TrainingGame` that wraps one."""

    @property
    @abc.abstractmethod
    def unwrapped(self) -> "Game":
        """The game without the changes that are made for training."""

    @abc.abstractmethod
    def start(
        self, key: PRNGKeyArray, profile: ArrayLike | None = None, levels: Levels | None = None
    ) -> GameState:
        """Begin a new episode without observing it. `levels` are those of a curriculum."""

    @abc.abstractmethod
    def follow(
        self, state: GameState, env_state: Any, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        """The game's part of `advance`, for a step that the environment has already taken."""

    def restart(
        self, key: PRNGKeyArray, shield: ShieldState | None, levels: Levels | None = None
    ) -> GameState:
        """`start` after an episode, keeping its shield's choice of profile, any fault, and its
        curriculum's levels."""
        if shield is None:
            return self.start(key, levels=levels)
        state = self.start(key, shield.next_profile, levels)
        assert state.shield is not None
        return dataclasses.replace(state, shield=state.shield.with_fault(shield.fault))

    def reset(
        self, key: PRNGKeyArray, profile: ArrayLike | None = None
    ) -> tuple[GameState, TimeStep]:
        """`profile` chooses among a contract shield's, for this episode and those after it."""
        count = shield.num_profiles if (shield := self.unwrapped.shield) else 0
        if profile is not None and not count:
            raise UserError("'profile' chooses among a shield's profiles, and the game has none.")
        if isinstance(profile, numbers.Real):
            profile = convert("profile", profile, Annotated[int, Between(0, count - 1)])
        return self._reset(key, profile)

    @partial(jax.jit, static_argnums=0)
    def step(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, TimeStep]:
        """Take one step, and start a new episode if it was the last."""
        return self.step_with_final(key, state, actions)[::2]

    @partial(inlined, static_argnums=0)
    def step_with_final(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, GameState, TimeStep]:
        """`step`, with the state from before any reset as its second result."""
        spare_key = jax.random.clone(key)
        final, outcome, native = self._advance(key, state, actions)
        kept = final.shield, final.levels
        after = replace_if(outcome.done, final, self._restart, spare_key, *kept)
        return after, final, timestep(self.unwrapped, state, after, final, outcome, native)

    def advance(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, Outcome]:
        """Take one step without resetting or observing. The outcome has the game's rewards."""
        return self._advance(key, state, actions)[:2]

    def move(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, Any, Outcome]:
        """The environment's part of `advance`, in which a shield may replace actions. It returns
        the arguments of `follow`."""
        game = self.unwrapped
        if not (game.shield and state.shield):
            return state, *game.env.step(key, state.env, actions)
        shield, moved, outcome = game.shield.move(game.env, key, state.shield, state.env, actions)
        return dataclasses.replace(state, shield=shield), moved, outcome

    @partial(jax.jit, static_argnums=0)
    def _reset(self, key: PRNGKeyArray, profile: ArrayLike | None) -> tuple[GameState, TimeStep]:
        game, state, no = self.unwrapped, self.start(key, profile), jnp.bool_(False)
        labels = jnp.zeros(len(game.env.atoms), bool)
        if provides(game.env, "initial_labels"):
            labels = Labelling(game.env).initial_labels(state.env)
        nothing = Outcome(jnp.zeros(game.num_agents, jnp.float32), labels, no, no)
        shown = dataclasses.replace(state, safety=game.safety_monitor.reported(state.safety))
        return shown, timestep(game, state, state, state, nothing, nothing.rewards)

    def _advance(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, Outcome, Array]:
        """`advance`, with the environment's own rewards as a third result."""
        state, moved, native = self.move(key, state, actions)
        after, outcome = self.follow(state, moved, native)
        return after, outcome, native.rewards.astype(jnp.float32)

    def _restart(
        self, step_key: PRNGKeyArray, shield: ShieldState | None, levels: Levels | None
    ) -> GameState:
        # Deriving this key only when needed saves a split on every step. No draw or split of the
        # environment's reaches so high an index, so the two never share bits.
        return self.restart(jax.random.fold_in(step_key, 2**31 - 1), shield, levels)


@dataclass(frozen=True)
class Game(AbstractGame):
    """An environment together with objectives, a safety formula and a shield, which are all
    optional.

    `make` is the usual way to get one. Its methods are pure and handle one episode, so use
    `jax.vmap` for many.

    If there are objectives (`specs`), the game pays their verdicts by default, and the step limit
    is a true ending. Without objectives it pays the environment's own reward, and learners
    bootstrap past the step limit. `options` can change both choices. A violation of `safety` never
    ends an episode. The automata are compiled from the formulas unless you give them. If an
    objective is a family, agents draw their formulas at each start, and there are no `automata`.

    Each of the `constraints`, such as `("F crash", "<=", 0.05)`, limits the probability of a
    formula. The end of an episode decides that formula, so by default agents then observe the
    constraints' monitors and the clock, and learners do not bootstrap.

    A `shield` must be for these rules, and must ensure `safety`. To measure a formula that it does
    not promise, set `shield_keeps_safety=False`.

    If you give `ends_when_settled`, `exploring_starts`, `curriculum` or `shaping`, the constructor
    returns the game inside a wrapper that makes those changes for training. Its `unwrapped` is the
    game itself.
    """

    env: Environment
    specs: Sequence[SpecPair] = ()
    options: GameOptions = dataclasses.field(default_factory=GameOptions)
    _: KW_ONLY
    safety: Sequence[str] = ()
    constraints: Sequence[Constraint] = ()
    shield: MaskSource | None = None
    shield_keeps_safety: bool = True
    automata: tuple[Automaton, ...] = ()
    safety_automata: tuple[Automaton, ...] = ()
    constraint_automata: tuple[Automaton, ...] = ()
    families: tuple[Family, ...] = dataclasses.field(default=(), repr=False)
    origin: Any = dataclasses.field(default=None, compare=False, repr=False)  # of `make`, its task
    compiled: Mapping[str, tuple[object, object]] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )  # for a field that it compiled itself, from which formulas and to what

    ends_when_settled: ClassVar[bool] = False

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        changes = {name: fields.pop(name) for name in _TRAINING_CHANGES & fields.keys()}
        return TrainingGame(cls(*args, **fields), **changes) if changes else super().__new__(cls)

    def __post_init__(self) -> None:
        env, settle = self.env, partial(object.__setattr__, self)
        require_environment(env)
        atom_names(env.atoms)  # refuses too many
        _ = env.joint_action_space  # refuses a faulty one
        settle("safety", safety_formulas(self.safety, env))
        self._compile(
            "safety_automata", self.safety, lambda x: [compile_instance(f, env) for f in x]
        )
        self._settle_constraints()
        if self.specs:
            settle("specs", one_per_agent(self.specs, env.agents, Labelling(env).atom_aliases))
        else:
            settle("specs", ())
            settle("automata", ())
            usual = CONSTRAINT_OPTIONS if self.constraints else SAFETY_OPTIONS
            settle("options", usual if self.options == GameOptions() else self.options)
        if any(spec.is_family for spec in self.specs):
            self._compile("families", self.specs, lambda x: read_families(x, env, self.options))
            settle("options", options_for(self.families, env, self.options))
            settle("automata", ())
        else:
            settle("families", ())
            self._compile("automata", self.specs, lambda x: [compile_spec(s, env) for s in x])
        _ = self.reward  # refuses one that cannot be paid
        if self.shield:
            self.shield.check_fits(env, tuple(self.safety) * self.shield_keeps_safety)

    def _settle_constraints(self) -> None:
        settle, field = partial(object.__setattr__, self), "constraint_automata"
        if not self.constraints:
            settle("constraints", ())
            settle(field, ())
            return
        settle("constraints", constraints := instances_of(self.constraints, self.env))
        self._compile(field, constraints, partial(compile_constraints, env=self.env))
        # Even a stored run's automata must not be carried over to other constraints.
        settle("compiled", {**self.compiled, field: (constraints, self.constraint_automata)})

    def _compile(self, field: str, formulas: T, compiler: Callable[[T], Sequence[object]]) -> None:
        """Automata and families that were given stay. Those that `dataclasses.replace` has carried
        over from other formulas do not."""
        given, (source, result) = getattr(self, field), self.compiled.get(field, ((), ()))
        if not given or (given is result and formulas != source):
            object.__setattr__(self, field, result := tuple(compiler(formulas)))
            object.__setattr__(self, "compiled", {**self.compiled, field: (formulas, result)})

    @property
    def unwrapped(self) -> "Game":
        return self

    @property
    def agents(self) -> tuple[str, ...]:
        return self.env.agents

    @property
    def num_agents(self) -> int:
        return len(self.agents)

    @property
    def joint_action_space(self) -> JointSpace:
        """Every agent's action space, and how their actions lie in one array."""
        return self.env.joint_action_space

    @property
    def num_actions(self) -> int:
        """Each agent chooses an integer below this. Only discrete actions have such a number."""
        return self.joint_action_space.num_actions

    @property
    def bootstraps(self) -> bool:
        """Whether the step limit only interrupts an episode, so that its final observation has a
        value."""
        chosen = self.options.bootstrap
        return not (self.specs or self.constraints) if chosen is None else chosen

    @cached_property
    def objectives(self) -> Objectives:
        automata = tuple(self.automata)
        return Objectives.of(self.specs, automata, self.families, self.options, self.env)

    @cached_property
    def safety_monitor(self) -> SafetyMonitor:
        return SafetyMonitor(self.safety_automata, self.env.atoms)

    @cached_property
    def constraint_monitors(self) -> ConstraintMonitors | None:
        if not self.constraints:
            return None
        return ConstraintMonitors(self.constraints, self.constraint_automata, self.env)

    @cached_property
    def reward(self) -> Reward:
        return reward_of(self.env, self.objectives, shaped=False)

    def agent_index(self, agent: int | str) -> int:
        """Return the number of an agent that is given by number or by name."""
        if isinstance(agent, str):
            return self.agents.index(resolve_name("agent", agent, self.agents))
        if agent not in range(self.num_agents):
            raise UserError(f"The game has no agent {agent}; they are 0 to {self.num_agents - 1}.")
        return int(agent)

    def ending_when_settled(self) -> "TrainingGame":
        """Return a wrapper for training, whose episodes end once no verdict can change."""
        return TrainingGame(self, ends_when_settled=True)

    def start(
        self, key: PRNGKeyArray, profile: ArrayLike | None = None, levels: Levels | None = None
    ) -> GameState:
        """Begin a new episode without observing it. `levels` are those of a curriculum."""
        state = self.begin(self.env.reset(key), profile, self.objectives.draw(key, levels))
        return dataclasses.replace(state, levels=levels)

    def begin(
        self,
        env_state: Any,
        profile: ArrayLike | None = None,
        members: Int[Array, "agents"] | None = None,
        labels: Bool[Array, "atoms"] | None = None,
    ) -> GameState:
        """The game's part of `start`, once the state and any families' `members` are drawn.
        Any `labels` are read in place of the state's `initial_labels`."""
        monitors, safety = self.objectives.start(members), self.safety_monitor.reset()
        constraints = self.constraint_monitors.reset() if self.constraint_monitors else None
        if provides(self.env, "initial_labels"):
            labels = Labelling(self.env).initial_labels(env_state) if labels is None else labels
            safety = self.safety_monitor.step(safety, labels)
        if Labelling(self.env).labels_its_start:
            monitors = self.objectives.monitors.step(monitors, labels)
            constraints = self._constraints_after(constraints, labels)
        memory = jnp.zeros((self.num_agents, self.reward.memory_bits), bool)
        shield = self.shield.start(self.env, env_state, profile) if self.shield else None
        return GameState(
            env_state, monitors, memory, jnp.int32(0), safety, shield, constraints=constraints
        )

    def follow(
        self, state: GameState, env_state: Any, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        """The game's part of `advance`, for a step that the environment has already taken."""
        return self._pay(state, *self._monitor(state, env_state, outcome))

    def verdicts(self, state: GameState) -> Bool[Array, "agents"]:
        """Return each agent's verdict if the episode ended now. Without objectives, the verdict is
        whether the episode has been safe."""
        if self.specs:
            return self.objectives.monitors.accepting(state.monitors)
        return jnp.full(self.num_agents, ~self.safety_monitor.violated(state.safety))

    def observe(self, state: GameState) -> Observation:
        """Return every agent's observation, stacked."""
        common, clock = (jnp.tile(x, (self.num_agents, 1)) for x in self._shown_to_all(state))
        own = self.objectives.features(state.monitors)
        monitor = jnp.hstack([own, common, self._budgets(state)])
        return Observation(self._located(self.env.observe(state.env), state), monitor, clock)

    def action_mask(self, state: GameState) -> Bool[Array, "agents actions"]:
        """Return the actions that are legal and that any shield allows."""
        return state.shield.mask if state.shield else self.env.action_mask(state.env)

    def joint_mask(self, state: GameState) -> Bool[Array, "joint_actions"]:
        """Return the allowed joint actions, in which agent 0's action is the highest digit.

        A joint shield allows more here than the combinations of `action_mask`.
        """
        if state.shield and state.shield.joint_mask is not None:
            return state.shield.joint_mask
        return all_combinations(self.action_mask(state))

    def global_state(self, state: GameState) -> Observation:
        """Return the environment's global state with every monitor, for a central critic."""
        every = self.objectives.encoded(state.monitors)
        common, clock = self._shown_to_all(state)
        common = jnp.append(common, self._budgets(state))
        view = self.env.global_state(state.env)
        if self.objectives.locates:
            view = jnp.append(view, self._planes(state))
        return Observation(view, jnp.append(every, common), clock)

    def _monitor(
        self, state: GameState, env_state: Any, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        """Move the monitors and the shield, and end the episode if the reward machines have."""
        monitors = self.objectives.monitors.step(state.monitors, outcome.labels)
        safety = self.safety_monitor.reported(
            self.safety_monitor.step(state.safety, outcome.labels)
        )
        shield = state.shield
        if self.shield and shield:
            violated = self.safety_monitor.violated(safety) & self.shield_keeps_safety
            shield = self.shield.step(self.env, shield, env_state, outcome, violated)
        if machines := self.objectives.machines:
            outcome = ended_if(machines.ended(monitors), outcome)
        constraints = self._constraints_after(state.constraints, outcome.labels)
        moved = env_state, monitors, state.memory, state.step + 1, safety, shield
        return GameState(*moved, state.levels, constraints), outcome

    def _constraints_after(self, state: Any, labels: Any) -> Array | None:
        return self.constraint_monitors.step(state, labels) if self.constraint_monitors else None

    def _pay(
        self, before: GameState, after: GameState, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        rewards, memory = self.reward(before, after.monitors, outcome)
        return dataclasses.replace(after, memory=memory), outcome.paying(rewards)

    def _located(self, view: Any, state: GameState) -> Any:
        return with_asked(view, self._planes(state)) if self.objectives.locates else view

    def _planes(self, state: GameState) -> Array:
        return Learning(self.env).locate(state.env, self.objectives.asked(state.monitors))

    def _shown_to_all(self, state: GameState) -> tuple[Array, Array]:
        """The features that all agents share, and the clock."""
        options, parts = self.options, [jnp.zeros(0, jnp.float32)]
        if options.temporally_extended and state.safety and not self.specs:
            parts += [options.encoded(self.safety_monitor.monitors, state.safety.monitors).ravel()]
        if options.temporally_extended and (watching := self.constraint_monitors):
            assert state.constraints is not None
            parts += [options.encoded(watching, state.constraints).ravel()]
        if options.show_shield and self.shield and state.shield:
            profile = jax.nn.one_hot(state.shield.profile, self.shield.num_profiles)
            parts += [profile, self.shield.features(state.shield.memory)]
        clock = jnp.array([state.step / self.env.horizon] * options.clock, jnp.float32)
        return jnp.concatenate(parts, dtype=jnp.float32), clock

    def _budgets(self, state: GameState) -> Array:
        if self.options.show_shield and self.shield and self.shield.risk and state.shield:
            return self.shield.budgets(state.shield.memory)
        return jnp.zeros((self.num_agents, 0), jnp.float32)


@dataclass(frozen=True)
class TrainingGame(AbstractGame):
    """A game with changes that help agents to learn it. Evaluation plays the game without them.

    ends_when_settled: an episode terminates once no verdict can change, on safety either.
    exploring_starts: the share of episodes that begin anywhere.
    curriculum: the share of wins above which a family's deeper formulas are drawn.
    drawn_alike: the share of episodes in which all agents draw the same member of their families.
    shaping: a further reward, from the state before a step, the actions and the state after it.

    Every other attribute is that of the wrapped `game`, and `isinstance` takes it for a `Game`.
    """

    game: Game
    _: KW_ONLY
    ends_when_settled: bool = False
    exploring_starts: float = 0.0
    curriculum: float = 0.0
    drawn_alike: float = 0.0
    shaping: Shaping | None = None

    def __post_init__(self) -> None:
        env = self.game.env
        if convert("curriculum", self.curriculum, Probability) and not self.game.families:
            raise UserError("A 'curriculum' needs a family of formulas. Give one, or set it to 0.")
        if self.exploring_starts and not provides(env, "exploring_reset"):
            raise UserError(
                f"{type(env).__name__} has no exploring starts. Define its `exploring_reset`, or "
                "set exploring_starts=0."
            )
        if self.exploring_starts and self.game.shield:
            raise UserError(
                "A shield covers only what the true start leads to, so episodes cannot begin "
                "elsewhere. Set exploring_starts=0."
            )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` and `pickle` ask for such names before `game` is set
            raise AttributeError(name)
        return getattr(self.game, name)

    @property
    def unwrapped(self) -> Game:
        return self.game

    @cached_property
    def reward(self) -> Reward:
        return reward_of(self.game.env, self.game.objectives, shaped=self.shaping is not None)

    def ending_when_settled(self) -> "TrainingGame":
        return dataclasses.replace(self, ends_when_settled=True)

    def start(
        self, key: PRNGKeyArray, profile: ArrayLike | None = None, levels: Levels | None = None
    ) -> GameState:
        game, env = self.game, self.game.env
        if levels is None and self.curriculum:
            levels = jnp.zeros(game.num_agents, jnp.float32)
        members = game.objectives.draw(key, levels, self.drawn_alike)
        if not self.exploring_starts:
            return dataclasses.replace(game.begin(env.reset(key), profile, members), levels=levels)
        choice_key, usual_key, exploring_key = jax.random.split(key, 3)
        choose = partial(jnp.where, jax.random.bernoulli(choice_key, self.exploring_starts))
        start = jax.tree.map(
            choose, Learning(env).exploring_reset(exploring_key), env.reset(usual_key)
        )
        state = game.begin(start, profile, members)
        return dataclasses.replace(state, step=Learning(env).elapsed(start), levels=levels)

    def follow(
        self, state: GameState, env_state: Any, outcome: Outcome
    ) -> tuple[GameState, Outcome]:
        objectives = self.game.objectives
        after, outcome = self.game._monitor(state, env_state, outcome)
        if self.ends_when_settled:
            outcome = ended_if(self._is_settled(after), outcome)
        if after.levels is not None and objectives.draws:
            won = objectives.winning(after.monitors)
            moved = objectives.draws.moved(after.levels, won, self.curriculum)
            after = dataclasses.replace(after, levels=jnp.where(outcome.done, moved, after.levels))
        return self.game._pay(state, after, outcome)

    def _is_settled(self, state: GameState) -> Bool[Array, ""]:
        """Whether every objective and constraint is decided, and safety is decided or kept by a
        sure shield."""
        game = self.game
        decided = game.objectives.all_settled(state.monitors)
        if game.constraint_monitors and state.constraints is not None:
            decided &= game.constraint_monitors.settled(state.constraints).all()
        if game.shield and game.shield_keeps_safety and not game.shield.risk:
            if (overrides := overrides_in(game, state)) is None:
                return decided
            return decided & (~overrides.unsafe_start | game.safety_monitor.settled(state.safety))
        return decided & game.safety_monitor.settled(state.safety)

    def _advance(
        self, key: PRNGKeyArray, state: GameState, actions: ArrayLike
    ) -> tuple[GameState, Outcome, Array]:
        after, outcome, native = super()._advance(key, state, actions)
        if self.shaping:
            overrides = overrides_in(self.game, after)
            played = overrides.actions if overrides else jnp.asarray(actions)
            added = self.shaping(state.env, played, after.env)
            outcome = with_shaping(outcome, added)
        return after, outcome, native


Game.register(TrainingGame)  # it stands in for a game wherever one is played
AnyGame = Game | TrainingGame
_TRAINING_CHANGES = {field.name for field in dataclasses.fields(TrainingGame) if field.kw_only}


def ended_if(condition: Bool[ArrayLike, ""], outcome: Outcome) -> Outcome:
    """The outcome, terminated if the condition holds and the step limit has not ended it."""
    terminated = outcome.terminated | (condition & ~outcome.truncated)
    return dataclasses.replace(outcome, terminated=terminated)
