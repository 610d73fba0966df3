"""A task with every setting resolved, and the game and learner that it makes."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from jaxmarl_ltl._core import storage
from jaxmarl_ltl._core.settings import Between, Probability, Settings, from_mapping
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.labellers import labeller_of, with_labeller
from jaxmarl_ltl.errors import ObjectiveWarning, UserError
from jaxmarl_ltl.evaluation import EvaluationSettings
from jaxmarl_ltl.games import Game, GameOptions, SpecPair
from jaxmarl_ltl.games.constraints import read_constraints
from jaxmarl_ltl.games.game import TrainingGame
from jaxmarl_ltl.games.objectives import compile_instance
from jaxmarl_ltl.games.specs import Comparator, compile_spec
from jaxmarl_ltl.games.timestep import Playable
from jaxmarl_ltl.learners import algorithms
from jaxmarl_ltl.learners.learner import Learner, Steps
from jaxmarl_ltl.logic.sources import as_text
from jaxmarl_ltl.shields import Shield, ShieldSettings, solve_shield
from jaxmarl_ltl.tasks.backups import backup_shield
from jaxmarl_ltl.tasks.defaults import (
    ADAPTIVE_DEFAULTS,
    FORMULA,
    FORMULA_DEFAULTS,
    GUIDED_DEFAULTS,
    GUIDED_STEPS,
    Values,
    dotted,
    in_section,
)
from jaxmarl_ltl.tasks.parts import (
    Parts,
    algorithm_named,
    environment_class,
    name_of_class,
)
from jaxmarl_ltl.tasks.seats import Seat, mixed_team, unnamed

_DRAWN_ALIKE = 0.3  # by chance alone, agents would seldom learn to want the same thing at once

PER_AGENT = ("formula", "threshold", "comparator")
GAME_SECTIONS = ("parameters", "objective", "game", "shield")
BATCH_SIZES = ("num_envs", "batch_windows", "replay_steps", "learning_starts")


@dataclass(frozen=True)
class ObjectiveSettings(Settings):
    """The `[objective]` section of a task."""

    formula: tuple[str, ...] = ()
    """What the agents want: a formula, an HOA file or a family of formulas. Give one for all
    agents, or a list with one for each. A final `"..."` repeats the formula before it for all
    remaining agents."""
    threshold: tuple[Probability, ...] = (0.5,)
    """The probability that the certificate compares with, for all agents or for each. It does not
    affect training."""
    comparator: tuple[Comparator, ...] = (">=",)
    """How the probability should compare with the threshold. With `<=` or `<`, the agent trains to
    make its formula false."""
    safety: tuple[str, ...] = ()
    """Safety formulas, which must all hold. One with `{agent}` applies to every agent, and one that
    also has `{other}` applies to every pair."""
    constraints: tuple[str, ...] = ()
    """Limits on the probabilities of formulas, each as `["F crash", "<=", 0.05]` or as the text
    `"P(F crash) <= 0.05"`. A formula with `{agent}` gives one constraint for each agent."""

    @classmethod
    def check(cls, name: str, value: Any, folder: Path = Path()) -> Any:
        """An automaton, or its file in that folder, becomes text like any formula."""
        if name == "constraints":
            return tuple(map(str, read_constraints(value, folder))) if value else ()
        return super().check(
            name, as_text(value, folder) if name in ("formula", "safety") else value
        )

    def specs(self, agents: Sequence[str]) -> list[SpecPair]:
        if not self.formula:
            return []
        columns = []
        for name in PER_AGENT:
            entries = getattr(self, name)
            if entries[-1:] == ("...",) and 1 < len(entries) <= len(agents) + 1:
                entries = entries[:-1] + entries[-2:-1] * (len(agents) + 1 - len(entries))
            if len(entries) not in (1, len(agents)):
                raise UserError(
                    f"'{name}' has {len(entries)} entries. Give one for all agents, or one for "
                    f"each of {', '.join(agents)}."
                )
            columns.append(entries * (len(agents) // len(entries)))
        return [
            SpecPair(formula, agent_id=agent, threshold=threshold, comparator=comparator)
            for agent, formula, threshold, comparator in zip(agents, *columns, strict=True)
        ]


@dataclass(frozen=True)
class TrainingSettings(Settings):
    """The `[training]` section of a task."""

    steps: Steps = 1_000_000
    """The training budget of each seed, in joint steps, rounded up to whole updates. A formula of
    your own that needs guidance gets at least 4 million by default."""
    end_when_settled: Literal[True, False, "always"] = True
    """A training episode ends as soon as no verdict can change and safety cannot be broken. Unless
    it is `always`, this does not apply to handcrafted rewards, shaping, `native_weight` or
    counterfactual replay."""
    episode_limit: Annotated[int, Between(0)] = 0
    """If this is positive, training episodes have at most this many steps, which needs
    `clock=false`. Evaluation always plays whole episodes."""
    exploring_starts: Probability = 0.0
    """The share of training episodes that begin anywhere in the game, so that agents also learn
    what to do after a deviation. The environment needs `exploring_reset`. The curves include these
    episodes, but evaluation does not."""
    curriculum: Annotated[float, Between(0, 0.99)] = 0.0
    """If this is positive, an agent starts with the shallowest formulas of its family, and also
    draws deeper ones while it wins more than this share of its episodes. The curves show its
    `level`. Evaluation always draws from the whole family."""
    init_from: str | None = None
    """A run, or its folder, from whose final networks training starts. The formulas, the
    environment's parameters and the algorithm may differ. Unless you choose them, the settings of
    the networks are that run's. A warning names whatever could not be carried over."""


SECTIONS: Mapping[str, type[Settings]] = {
    "objective": ObjectiveSettings,
    "game": GameOptions,
    "training": TrainingSettings,
    "evaluation": EvaluationSettings,
    "shield": ShieldSettings,
    "parts": Parts,
}


def learner_sections(algorithm: str | None) -> Mapping[str, type[Settings]]:
    return algorithm_named(algorithm).section_types if algorithm else algorithms.SECTIONS


def unused_sections(algorithm: str) -> set[str]:
    return learner_sections(algorithm).keys() - algorithm_named(algorithm).sections


def section_types(env: type[Environment] | None, algorithm: str | None) -> dict[str, type]:
    """The sections of a task file, each with the class that checks it."""
    return {**({"parameters": env} if env else {}), **SECTIONS, **learner_sections(algorithm)}


class GivenGame(NamedTuple):
    """A game that the user gave as the task, and the settings that describe it."""

    game: Game
    settings: Values

    def digest_of_own_automata(self) -> str | None:
        """A digest of its automata, or None if they are those that its formulas compile to."""
        game, own = self.game, [*self.game.automata, *self.game.safety_automata]
        # The game has given its warnings already, and its formulas may only be names for automata.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(UserError):
            usual = [compile_spec(spec, game.env) for spec in game.specs if not game.families]
            if own == usual + [compile_instance(formula, game.env) for formula in game.safety]:
                return None
        return storage.fingerprint([*map(dataclasses.asdict, own)])[:8]


@dataclass(frozen=True)
class Task:
    """One field for each section of a task file, with the algorithms' sections in `learning`.

    own_automata: a digest, if a given game has other automata than its formulas compile to.
    seats: the agents that do not learn by the main algorithm.
    source_identity: what identifies the parameters of `init_from`, once that has been opened.
    chosen: the full names of the settings that come from the user or a preset.
    given: the game that was given as the task, if one was.
    large_batch: the settings that it takes on an accelerator.
    """

    name: str
    env_name: str
    preset: str | None
    parameters: Environment
    objective: ObjectiveSettings
    game: GameOptions
    training: TrainingSettings
    evaluation: EvaluationSettings
    shield: ShieldSettings
    parts: Parts
    learning: Mapping[str, Any]
    own_automata: str | None = None
    seats: tuple[Seat, ...] = ()
    source_identity: str | None = None
    chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    given: GivenGame | None = dataclasses.field(default=None, compare=False, repr=False)
    large_batch: Values = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(
        cls, name: str, preset: str | None, env: Environment, values: Values, algorithm: str | None
    ) -> "Task":
        """A setting that `values` lacks takes the default of its section's class."""
        sections: dict[str, Any] = {
            section: from_mapping(kind, in_section(section, values))
            for section, kind in section_types(None, algorithm).items()
        }
        learning = {section: sections.pop(section) for section in learner_sections(algorithm)}
        env_name = name_of_class(type(labeller_of(env)[0]))
        return cls(name, env_name, preset, env, **sections, learning=learning)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], algorithm: str | None) -> "Task":
        parts = Parts.from_json(fields.get("parts", {}))
        env = from_mapping(environment_class(fields["env_name"]), fields["parameters"])
        tables = {title: table for title, table in fields.items() if isinstance(table, dict)}
        values = dotted(tables | {"parts": vars(parts)})
        env = with_labeller(env, parts.labeller)
        task = cls.of(fields["name"], fields["preset"], env, values, algorithm)
        return dataclasses.replace(
            task,
            own_automata=fields["own_automata"],
            chosen=frozenset(fields["chosen"]),
            seats=tuple(map(Seat.from_json, fields.get("seats", ()))),
            source_identity=fields.get("source_identity"),
        )

    def to_json(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("parameters", *SECTIONS) if name != "parts"}
        tables: dict[str, Any] = {
            k: dataclasses.asdict(x) for k, x in {**own, **self.learning}.items()
        }
        tables["shield"]["backup"] = [own and own.to_json() for own in self.shield.backup]
        names = {"name": self.name, "env_name": self.env_name, "preset": self.preset}
        notes = {"own_automata": self.own_automata, "chosen": sorted(self.chosen)}
        notes |= {"source_identity": self.source_identity}
        tables |= {"seats": [seat.to_json() for seat in self.seats]}
        return {**names, **tables, "parts": self.parts.to_json(), **notes}

    def values(self, *sections: str) -> dict[str, Any]:
        """The settings of those sections, by their full names."""
        own = {title: self.learning.get(title) or getattr(self, title) for title in sections}
        return {f"{title}.{k}": getattr(x, k) for title, x in own.items() for k in x.names()}

    def with_settings(self, section: str, **values: Any) -> "Task":
        changed = dataclasses.replace(
            self.learning.get(section) or getattr(self, section), **values
        )
        if section in self.learning:
            return dataclasses.replace(self, learning={**self.learning, section: changed})
        return dataclasses.replace(self, **{section: changed})

    def with_values(self, values: Values) -> "Task":
        """With those settings changed, in whichever of their sections it has."""
        task = self
        for section in (*SECTIONS, *self.learning):
            if own := in_section(section, values):
                task = task.with_settings(section, **own)
        return task

    def learner_settings(self, algorithm: str) -> Any:
        """The algorithm's main section, such as `[ppo]`."""
        return self.learning[algorithm_named(algorithm).sections[0]]

    def with_learner_settings(self, algorithm: str, **values: Any) -> "Task":
        return self.with_settings(algorithm_named(algorithm).sections[0], **values)

    @property
    def frozen(self) -> set[int]:
        """The agents that do not learn."""
        return {agent for seat in self.seats if seat.pool for agent in seat.agents}

    def learners(self, algorithm: str) -> list[tuple["Task", str, Sequence[int]]]:
        """For each seat that learns and then for the other agents: a task with their settings and
        no seats, their algorithm, and their numbers."""
        alone, count = dataclasses.replace(self, seats=()), self.parameters.num_agents
        named = [(alone._of_seat(x), x.algorithm, x.agents) for x in self.seats if x.algorithm]
        rest = unnamed(self.seats, count) if self.seats else range(count)
        return [*named, (alone, algorithm, rest)]

    def with_each_learner(
        self, algorithm: str, change: Callable[["Task", str, Sequence[int]], "Task"]
    ) -> "Task":
        """Apply a change to each of its `learners`."""
        *changed, task = (change(*learner) for learner in self.learners(algorithm))
        seats = [seat for seat in self.seats if seat.algorithm]
        new = {
            seat.pattern: seat.having(own.learning, own.parts)
            for seat, own in zip(seats, changed, strict=True)
        }
        return dataclasses.replace(task, seats=tuple(new.get(x.pattern, x) for x in self.seats))

    def _of_seat(self, seat: Seat) -> "Task":
        learning = {**self.learning, **seat.learning}
        return dataclasses.replace(self, learning=learning, parts=seat.parts, chosen=seat.chosen)

    def with_batch_times(self, factor: float, algorithm: str) -> "Task":
        def grown(task: Task, name: str, _: object) -> Task:
            own = task.learner_settings(name)
            sizes = {k: factor * getattr(own, k) for k in BATCH_SIZES if hasattr(own, k)}
            return task.with_learner_settings(name, **sizes)

        return self.with_each_learner(algorithm, grown)

    def continuing(self, begun: "Task") -> "Task":
        """This task as a continuation of a stored run's.

        A run keeps its own value of any setting for learning that the user chose neither then nor
        now. So it stays the same run after a default has changed, and on another device.
        """
        now, then = (
            (x.name, x.preset, x.objective.formula, x.objective.safety, x.objective.constraints)
            for x in (self, begun)
        )
        if now != then:
            return self
        sections = ["training", "evaluation", *begun.learning]
        sections += [] if self.given else ["objective", "game"]
        asked = self.chosen | begun.chosen | {"game.reward_machine"}
        task = dataclasses.replace(self, seats=tuple(x.continuing(begun.seats) for x in self.seats))
        return task.with_values(
            {k: x for k, x in begun.values(*sections).items() if k not in asked}
        )

    def with_defaults_of(self, algorithm: str, former: str) -> "Task":
        """With that algorithm's own settings, in place of those that came with `former`."""
        task = self
        for section, kind in algorithms.SECTIONS.items():
            new, old = (algorithm_named(x).defaults.get(section, {}) for x in (algorithm, former))
            kept = (k for k in old if getattr(self.learning[section], k) == old[k])
            usual = kind.from_mapping(FORMULA_DEFAULTS.get(section, {}))
            task = task.with_settings(section, **{k: getattr(usual, k) for k in kept} | dict(new))
        return task

    @property
    def observation(self) -> str | None:
        """The encoding, if the environment offers a choice. Every reported figure names it."""
        return getattr(self.parameters, "observation", None)

    @cached_property
    def specs(self) -> tuple[SpecPair, ...]:
        return tuple(self.objective.specs(self.parameters.agents))

    def make_game(self, **stored: Any) -> Game:
        """A run passes the automata and the shield that it was trained with.

        A given game is used as it is. If an override has changed it, the new game keeps those of
        its automata and its shield that still fit.
        """
        if self.given:
            old, then = self.given
            changed = {k for k, x in self.values(*GAME_SECTIONS[1:]).items() if then.get(k, x) != x}
            if old.env is self.parameters and not (changed or stored):
                return old
            stored = _still_fitting(old, self.parameters, changed) | stored
        game = self.unshielded_game(**stored)
        if self.shield.kind is None or game.shield:
            return game
        if self.shield.kind == "backup":
            return dataclasses.replace(game, shield=backup_shield(game, self.shield))
        return dataclasses.replace(game, shield=self.solve_shield())

    def unshielded_game(self, **stored: Any) -> Game:
        """The game for which no shield has been solved. Making it checks every formula."""
        stored |= {"safety": self.objective.safety, "constraints": self.objective.constraints}
        return Game(self.parameters, self.specs, self.game, **stored)

    def disregard(self, algorithm: str) -> str | None:
        """Say so if that algorithm or solver, or the algorithm of a seat, ignores constraints."""
        if not self.objective.constraints:
            return None
        keepers = [name for name, row in algorithms.ALGORITHMS.items() if row.keeps_limits]
        used = dict.fromkeys(name for _, name, agents in self.learners(algorithm) if agents)
        if not (others := [name for name in used if name not in keepers]):
            return None
        return (
            f"{' and '.join(others)} ignore{'s' * (len(others) == 1)} the constraints, which are "
            f"still measured. The algorithms that keep them are {', '.join(keepers)}."
        )

    def warn_if_ignored_by(self, algorithm: str) -> None:
        if message := self.disregard(algorithm):
            warnings.warn(message, ObjectiveWarning, stacklevel=4)

    def solve_shield(self) -> Shield:
        return solve_shield(self.parameters, self.objective.safety, self.shield)

    def draft_learner(self, algorithm: str, game: Game) -> Learner:
        """The learner as it would be if it needed no guidance. Unlike settling `guidance`, this
        compiles nothing, so it is how mistakes are found first."""
        is_open = self.learner_settings(algorithm).guidance == "auto"
        task = self.with_learner_settings(algorithm, guidance="off") if is_open else self
        return task.make_learner(algorithm, game)

    def settled(self, algorithm: str, game: Game) -> "Task":
        """With what "auto" means here written out, so that a stored run never depends on it.

        If a user's formula gets guidance, it also gets the defaults for a long run.
        """
        row, parts = algorithm_named(algorithm), self.parts.loaded("network", "optimizer")
        played = self.training_game(algorithm, game)
        if self.seats:
            guidance = self.make_learner(algorithm, game).settings.guidance
            task = self.with_each_learner(algorithm, partial(Task._settled_for, game=played))
            task = task.with_learner_settings(algorithm, guidance=guidance)
        else:
            learning = row.settled(played, self.learning, self.training.steps, **parts)
            task = dataclasses.replace(self, learning=learning)
        if not (task.learner_settings(algorithm).is_guided and FORMULA in self.chosen):
            return task
        return task.with_each_learner(algorithm, Task._with_guided_defaults)

    def _settled_for(self, algorithm: str, agents: Sequence[int], game: TrainingGame) -> "Task":
        seat = Seat("", tuple(agents), algorithm, self.learning, self.parts)
        learning = seat.settled(game, self.training.steps) if agents else self.learning
        return dataclasses.replace(self, learning=learning)

    def _with_guided_defaults(self, algorithm: str, agents: Sequence[int]) -> "Task":
        """With the defaults for a long run that the user has left open. The learner's go together,
        so none replaces what an algorithm or a shipped task has tuned."""
        row = algorithm_named(algorithm)
        section, unread = row.sections[0], row.ignores(self.parts.loaded("network", "optimizer"))
        values = {"training.steps": max(self.training.steps, GUIDED_STEPS)}
        own = {k: x for k, x in GUIDED_DEFAULTS.get(section, {}).items() if k not in unread}
        now, usual = self.learning[section], type(self.learning[section])()
        tuned = {f"{section}.{k}" for k in own if getattr(now, k) != getattr(usual, k)}
        if getattr(now, "multiplier_rule", None) == "adaptive":  # whose defaults agree with these
            tuned -= dotted(ADAPTIVE_DEFAULTS).keys()
        if not own.keys() & row.defaults.get(section, {}) and tuned <= self.chosen:
            values |= dotted({section: own})
        return self.with_values({key: x for key, x in values.items() if key not in self.chosen})

    def make_learner(self, algorithm: str, game: Game) -> Learner:
        played = self.training_game(algorithm, game)
        if not self.seats:
            return self.learner_on(algorithm, played)
        rest = Seat("", unnamed(self.seats, game.num_agents), algorithm, self.learning, self.parts)
        return mixed_team(self.seats, rest, played, self.training.steps)

    def training_game(self, algorithm: str, game: Game) -> TrainingGame:
        """The game with the changes that `[training]` asks for."""
        for name in ("episode_limit", "exploring_starts") if game.constraints else ():
            if getattr(self.training, name):
                raise UserError(
                    "Constraints are on whole episodes from the true start, and training must "
                    f"measure those. Set {name}=0."
                )
        if 0 < (limit := self.training.episode_limit) < game.env.horizon:
            if self.game.clock:
                raise UserError(
                    "With an 'episode_limit', agents would see another clock in training than in "
                    "evaluation. Set clock=false, or episode_limit=0."
                )
            game = dataclasses.replace(game, env=game.env.with_horizon(limit))
        relabels = any(algorithm_named(x).counterfactual for _, x, _ in self.learners(algorithm))
        if relabels and (machines := game.options.reward_machine):
            # A step that ends the real machine is not the last one for the machine's other states.
            endless = tuple(machine and machine.never_ending() for machine in machines)
            options = dataclasses.replace(game.options, reward_machine=endless)
            game = dataclasses.replace(game, options=options)
        aids = self.learner_settings(algorithm)
        adds_to_verdicts = self.parts.shaping or aids.native_weight or aids.shaping_weight
        keeps_paying = game.options.reward_mode == "handcrafted" or adds_to_verdicts
        whole_episodes, ends = keeps_paying or relabels, self.training.end_when_settled
        # A shipped task's curriculum goes with its family. The game refuses a user's idle one.
        has_curriculum = game.families or "training.curriculum" in self.chosen
        return TrainingGame(
            game,
            ends_when_settled=ends == "always" or bool(ends and not whole_episodes),
            exploring_starts=self.training.exploring_starts,
            curriculum=self.training.curriculum if has_curriculum else 0.0,
            drawn_alike=_DRAWN_ALIKE * bool(game.families),
            **self.parts.loaded("shaping"),
        )

    def learner_on(self, algorithm: str, game: Playable) -> Learner:
        parts = self.parts.loaded("network", "optimizer")
        return algorithm_named(algorithm).learner(game, self.learning, self.training.steps, **parts)


def _still_fitting(game: Game, env: Environment, changed: set[str]) -> dict[str, Any]:
    """The fields of a game that another can take, which has that environment and those changes."""
    same_atoms = (game.agents, game.env.atoms) == (env.agents, env.atoms)
    same_safety = same_atoms and "objective.safety" not in changed
    same_shield = not any(key.startswith("shield.") for key in changed)
    fitting = {
        "automata": same_atoms and FORMULA not in changed,
        "safety_automata": same_safety,
        "shield": same_safety and same_shield and game.env is env,
    }
    fitting["shield_keeps_safety"] = fitting["shield"]
    return {name: getattr(game, name) for name, fits in fitting.items() if fits}
