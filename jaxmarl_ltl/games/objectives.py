"""The monitors that a game runs: those of the agents' objectives, with any reward machines, and
those of the safety formula."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl._core.executables import as_argument
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.optional import Labelling
from jaxmarl_ltl.errors import ObjectiveWarning, UserError, located
from jaxmarl_ltl.games.families import Draws, Levels, StageFeatures, draws_of, stage_features_of
from jaxmarl_ltl.games.specs import GameOptions, SpecPair, describe_fixed_verdict, instance
from jaxmarl_ltl.logic import Automaton, RewardMachine, compile_safety, parse_formula, specialise
from jaxmarl_ltl.logic.families import Family, Member
from jaxmarl_ltl.logic.monitors import Bank, Monitors, MonitorState
from jaxmarl_ltl.logic.parser import with_a_past
from jaxmarl_ltl.logic.reward_machines import MachineProduct, product
from jaxmarl_ltl.logic.sources import FormulaLike, with_aliases

_LARGEST_PLAIN = 8  # states of a monitor that is not summarised


class Machines:
    """The agents' reward machines: one for all agents, or for each one machine or None.

    A machine runs inside its agent's monitor, so whatever shows or relabels a monitor's state does
    the same for the machine's.
    """

    def __init__(
        self, given: Sequence[RewardMachine | None], automata: Sequence[Automaton], env: Environment
    ) -> None:
        if not automata:
            raise UserError(
                "A reward machine trains agents for a 'formula', and the task has none."
            )
        if len(given) not in (1, env.num_agents):
            raise UserError(
                f"'reward_machine' has {len(given)} entries. Give one for all agents, or one for "
                f"each of {', '.join(env.agents)}."
            )
        machines = list(given) * (env.num_agents // len(given))
        self.present: Any = np.array([machine is not None for machine in machines])
        self.products: list[MachineProduct] = []
        for agent, automaton, machine in zip(env.agents, automata, machines, strict=True):
            with located(f"In the reward machine of {agent}"):
                own = machine and machine.with_conditions(partial(instance, agent=agent, env=env))
                self.products.append(product(automaton, own, tuple(env.atoms)))
        self._payers = Monitors([own.payer for own in self.products], env.atoms)

    def rewards(self, before: MonitorState, labels: Bool[Array, "atoms"]) -> Float[Array, "agents"]:
        states = _by_agent((own.payer_states for own in self.products), before, np.int32)
        edges = self._payers.step(states, labels)
        return _by_agent((own.rewards for own in self.products), edges, np.float32)

    def settled(self, state: MonitorState) -> Bool[Array, "agents"]:
        return _by_agent((own.settled for own in self.products), state, bool)

    def ended(self, state: MonitorState) -> Bool[ArrayLike, ""]:
        """Whether every agent's machine has ended, which ends the episode."""
        if not all(any(own.ended) for own in self.products):
            return False
        return _by_agent((own.ended for own in self.products), state, bool).all()

    def formula_states(self, state: MonitorState) -> MonitorState:
        return _by_agent((own.formula_states for own in self.products), state, np.int32)


def _by_agent(tables: Iterable[Sequence[float]], indices: Array, dtype: type) -> Array:
    """Each agent's entry of its own table."""
    rows: list[np.ndarray] = [np.array(table, dtype) for table in tables]
    return lookup(np.concatenate(rows), indices + np.cumsum([0, *map(len, rows[:-1])]))


@dataclass(frozen=True, eq=False)
class Objectives:
    """The monitors of all agents' objectives. With a `seat`, results are for that agent alone,
    and with a `group` for those agents.

    With `machines`, a monitor is the product of a formula's automaton and a reward machine. With
    `draws` the objectives are families, and a monitor's state also says which member it runs.
    """

    specs: Sequence[SpecPair]
    monitors: Any  # `Monitors`, or with `draws` their `Bank`
    options: GameOptions
    num_agents: int
    machines: Machines | None = None
    seat: Int[ArrayLike, ""] | None = None
    draws: Draws | None = None
    stages: StageFeatures | None = None
    group: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls,
        specs: Sequence[SpecPair],
        automata: tuple[Automaton, ...],
        families: tuple[Family, ...],
        options: GameOptions,
        env: Environment,
    ) -> "Objectives":
        """Build the monitors from `families` if there are any, and otherwise from `automata`."""
        draws, stages = draws_of(families, tuple(env.atoms)) if families else None, None
        if specs and options.vocabulary and options.temporally_extended:
            bank = draws.bank if draws else _bank_of(tuple(specs), automata, tuple(env.atoms))
            wanted = tuple(spec.maximises for spec in specs)
            stages = stage_features_of(bank, wanted, options.vocabulary, env)
        machines = Machines(given, automata, env) if (given := options.reward_machine) else None
        if machines:
            automata = tuple(product.automaton for product in machines.products)
        monitors = draws.bank if draws else Monitors(automata, env.atoms)
        return cls(specs, monitors, options, env.num_agents, machines, draws=draws, stages=stages)

    def draw(
        self, key: PRNGKeyArray, levels: Levels | None, alike: float = 0.0
    ) -> Int[Array, "agents"] | None:
        """Draw each agent's member of its family, if they have families. The environment keeps
        the key itself, so that it starts alike whatever the objectives are."""
        if not self.draws:
            return None
        return self.draws.draw(jax.random.fold_in(key, 2**31 - 2), levels, alike)

    def start(self, members: Int[Array, "agents"] | None) -> MonitorState:
        if not self.draws:
            return self.monitors.reset()
        if members is None:
            self.require_fixed("A start that draws nothing")
        return self.monitors.reset(members)

    def drawn(self, state: MonitorState) -> Int[Array, "agents"] | None:
        """Each agent's member of its family, if they have families."""
        return self.draws.bank.drawn(state) if self.draws else None

    def own(self, stacked: Array, axis: int = -1) -> Array:
        """Keep only the entries of the `seat` or the `group`, if any, of an array by agent."""
        if self.group is not None:
            rows = [jax.lax.index_in_dim(stacked, i, axis % stacked.ndim) for i in self.group]
            return jnp.concatenate(rows, axis)
        if self.seat is None:
            return stacked
        return jax.lax.dynamic_slice_in_dim(stacked, self.seat, 1, axis % stacked.ndim)

    def settled(self, state: MonitorState) -> Bool[Array, "players"]:
        """Whether no later step can change a player's verdict or its reward machine's pay."""
        return self.own((self.machines or self.monitors).settled(state))

    def all_settled(self, state: MonitorState) -> Bool[Array, ""]:
        """Whether there are objectives, and the rest of the episode matters to none of them."""
        return self.settled(state).all() & bool(self.specs)

    @property
    def settled_states(self) -> Sequence[Any]:
        """`settled`, by agent and state."""
        if self.draws:
            return self.draws.bank.settled_states
        if self.machines:
            return [product.settled for product in self.machines.products]
        return [automaton.sinks for automaton in self.monitors.automata]

    def formula_states(self, state: MonitorState) -> MonitorState:
        """Where each formula's own automaton is."""
        return self.machines.formula_states(state) if self.machines else self.own_states(state)

    def winning(self, state: MonitorState) -> Float[Array, "players"]:
        """1 for each player who would get the verdict that it wants if the trace ended now."""
        wanted = np.array([spec.maximises for spec in self.specs])
        return self.own(self.monitors.accepting(state) == wanted).astype(jnp.float32)

    def progress(self, state: MonitorState) -> Float[Array, "players"]:
        """How near each monitor is to the verdict that its agent wants, from 0 to 1."""
        table, firsts = self._potentials
        if self.draws:
            shapes = self.monitors.shape_numbers(state)
            state = shapes * self.monitors.max_states + self.own_states(state)
        return self.own(lookup(table, firsts + state))

    def own_states(self, state: MonitorState) -> MonitorState:
        """Each monitor's state, without the member of a family that it runs."""
        return self.monitors.own_states(state) if self.draws else state

    def atoms_held(
        self, state: MonitorState, labels: Bool[Array, "atoms"]
    ) -> Int[Array, "players"]:
        """How many of each formula's atoms are true among the labels."""
        columns = self.monitors.columns(state)
        return self.own((lookup(labels, columns) & (columns >= 0)).sum(axis=-1, dtype=jnp.int32))

    @functools.cached_property
    def _potentials(self) -> tuple[Array, np.ndarray]:
        """All agents' potentials in a row, and where each one's begin. Of families, by shape."""
        monitors, rows = self.monitors, []
        for agent, spec in enumerate(self.specs):
            shapes = monitors.shapes if self.draws else [monitors.automata[agent]]
            padded = (np.resize(potentials(x, spec.maximises), monitors.max_states) for x in shapes)
            rows.append(np.concatenate([*padded]))
        table = as_argument(np.concatenate(rows, dtype=np.float32))
        return table, np.cumsum([0, *map(len, rows[:-1])])

    def features(self, state: MonitorState) -> Float[Array, "players features"]:
        """What each player observes: its own monitor, and with `all_monitors` the others' too."""
        return self.own(self.encoded(state)[self.shown].reshape(self.num_agents, -1), axis=0)

    def encoded(self, state: MonitorState) -> Float[Array, "monitors width"]:
        if self.stages:
            return self.stages(state)
        plain = self.options.encoded(self.monitors, state)
        if self.options.monitor_encoding != "summarised" or plain.shape[1] <= _LARGEST_PLAIN:
            return plain
        return jnp.hstack([plain, jax.vmap(lookup)(self._summaries, state)])

    @functools.cached_property
    def _summaries(self) -> Float[Array, "monitors states 2"]:
        pairs = zip(self.monitors.automata, self.specs, strict=True)
        tables = (summaries(automaton, spec.maximises) for automaton, spec in pairs)
        padded = [np.resize(x, (self.monitors.max_states, 2)) for x in tables]
        return as_argument(np.array(padded, np.float32))

    @property
    def locates(self) -> bool:
        """Whether agents see where the atoms lie that their formulas ask about."""
        return bool(self.stages and self.stages.has_places and self.options.locate_atoms)

    def asked(self, state: MonitorState) -> Bool[Array, "agents planes atoms"]:
        """For each agent, the atoms in each role of each formula that it is shown."""
        assert self.stages is not None
        return jax.lax.collapse(self.stages.of_all_atoms(state)[self.shown], 1, 3)

    @property
    def shown(self) -> Int[np.ndarray, "agents shown"]:
        """The monitors that each agent observes, with its own first."""
        count, options = self.num_agents, self.options
        shown = min(len(self.specs), count if options.all_monitors else 1)
        return (np.arange(count)[:, None] + np.arange(shown * options.temporally_extended)) % count

    def require(self, purpose: str) -> None:
        if not self.specs:
            raise UserError(
                f"{purpose} needs an objective for each agent, and this game has none. Give "
                "it a 'formula'."
            )

    def require_fixed(self, purpose: str) -> None:
        if self.draws:
            raise UserError(
                f"{purpose} needs one formula for each agent, but these agents draw theirs from a "
                "family. Choose the formulas, for example with --formula."
            )


@functools.lru_cache(maxsize=16)
def _bank_of(
    specs: tuple[SpecPair, ...], automata: tuple[Automaton, ...], atoms: tuple[str, ...]
) -> Bank:
    """With one member each, a bank's states are the automata's own."""
    pairs = zip(specs, automata, strict=True)
    return Bank([[Member.of(spec.formula, automaton)] for spec, automaton in pairs], atoms)


def potentials(automaton: Automaton, wanted: bool) -> Float[np.ndarray, "states"]:
    """1 where the verdict is the wanted one, 0 where it never can be, and evenly between them by
    the rank of the state's distance from one that has it."""
    distances = _distances(automaton, wanted)
    levels = np.unique(distances[np.isfinite(distances)])
    return (1 - np.searchsorted(levels, distances) / max(len(levels), 1)) * np.isfinite(distances)


def awaited(automaton: Automaton, state: int, progress: np.ndarray) -> tuple[str, ...]:
    """The fewest true atoms with which one step from that state makes progress, if any can."""
    better = np.flatnonzero(progress > progress[state])
    ways: dict[int, tuple[str, ...]] = {~int(x): () for x in better}
    for index, (atom, low, high) in enumerate(automaton.nodes):
        options = [ways[low]] if low in ways else []
        options += [(automaton.atoms[atom], *ways[high])] if high in ways else []
        if options:
            ways[index] = min(options, key=len)
    return ways.get(automaton.roots[state], ())


def summaries(automaton: Automaton, wanted: bool) -> Float[np.ndarray, "states 2"]:
    """Each state's potential, and the steps left until it is settled if no atom is ever true.

    A deadline makes many states that differ only in the time left, and one-hot codes hide how alike
    they are. Both numbers run from -2 to 2, and the steps are 0 where idling settles nothing.
    """
    idle = np.array([automaton.step(state, ()) for state in range(automaton.num_states)])
    left, place = 1 - np.array(automaton.sinks, float), idle
    for _ in range(automaton.num_states.bit_length()):  # each turn doubles the steps looked ahead
        left, place = left + left[place], place[place]
    left *= np.array(automaton.sinks)[place]
    return 4 * np.stack([potentials(automaton, wanted), left / max(left.max(), 1)], axis=1) - 2


def _distances(automaton: Automaton, wanted: bool) -> Float[np.ndarray, "states"]:
    """The fewest steps plus true atoms. By steps alone, `F a & F b` would have no stages, since
    one step could bring both."""
    from scipy.sparse import csgraph, csr_array  # slow to import

    states = automaton.num_states

    def vertex(reference: int) -> int:
        return ~reference if reference < 0 else states + reference

    edges = {(vertex(root), state): 1 for state, root in enumerate(automaton.roots)}
    for decision, (_, low, high) in enumerate(automaton.nodes, states):
        edges |= {(vertex(high), decision): 1, (vertex(low), decision): 0}
    size, ends = states + len(automaton.nodes), np.array(list(edges), np.int32).T
    backwards = csr_array((np.array([*edges.values()], float), tuple(ends)), shape=(size, size))
    goals = np.flatnonzero(np.array(automaton.accepting) == wanted)
    return csgraph.dijkstra(backwards, indices=goals, min_only=True)[:states]


@struct.dataclass
class SafetyState:
    monitors: Int[Array, "formulas"]
    reported: Bool[Array, ""]  # a time step has shown this episode's violation


class SafetyMonitor:
    """Watches all the safety formulas. With none, its state is None and nothing is violated."""

    def __init__(self, automata: Sequence[Automaton], atoms: Sequence[str]) -> None:
        self.monitors = Monitors(automata, atoms)

    def __bool__(self) -> bool:
        return bool(self.monitors.automata)

    def reset(self) -> SafetyState | None:
        return SafetyState(self.monitors.reset(), jnp.bool_(False)) if self else None

    def step(self, state: SafetyState | None, labels: Bool[Array, "atoms"]) -> SafetyState | None:
        return state and SafetyState(self.monitors.step(state.monitors, labels), state.reported)

    def violated(self, state: SafetyState | None) -> Bool[Array, ""]:
        """Whether the episode so far has violated a safety formula."""
        return ~self.monitors.accepting(state.monitors).all() if state else jnp.bool_(False)

    def newly_violated(
        self, before: SafetyState | None, after: SafetyState | None
    ) -> Bool[Array, ""]:
        """Whether this is the step that reports the episode's violation, which only one does."""
        return self.violated(after) & (before is None or ~before.reported)

    def reported(self, state: SafetyState | None) -> SafetyState | None:
        """The state once its violation, if any, has been shown."""
        return state and SafetyState(state.monitors, self.violated(state))

    def settled(self, state: SafetyState | None) -> Bool[Array, ""]:
        if state is None:
            return jnp.bool_(True)
        return self.violated(state) | self.monitors.settled(state.monitors).all()


def safety_formulas(templates: Sequence[FormulaLike], env: Environment) -> tuple[str, ...]:
    """The instances of the templates. Their conjunction is the global formula."""
    instances = specialise(templates, env.agents, Labelling(env).placeholders)
    return tuple(with_aliases(text, Labelling(env).atom_aliases) for text in instances)


def compile_instance(formula: str, env: Environment) -> Automaton:
    """Compile a safety formula, and warn if play cannot affect its verdict."""
    with located("In the safety formula"):
        automaton = compile_safety(with_a_past(parse_formula(formula, env.atoms), safety=True))
    if problem := describe_fixed_verdict(automaton):
        warnings.warn(f"The safety formula {formula} {problem}.", ObjectiveWarning, stacklevel=4)
    return automaton
