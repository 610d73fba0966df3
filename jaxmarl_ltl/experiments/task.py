"""A task with every setting resolved."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from jaxmarl_ltl._settings import Between, Probability, Settings
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.evaluation.satisfaction import EvaluationSettings
from jaxmarl_ltl.experiments.own_envs import environment_class, name_of_class
from jaxmarl_ltl.games import Game, GameOptions, SpecPair
from jaxmarl_ltl.games.specs import Comparator
from jaxmarl_ltl.learners import NashSettings, PPOSettings, QSettings
from jaxmarl_ltl.learners.algorithms import ALGORITHMS, settle_representation
from jaxmarl_ltl.learners.learner import Learner, Steps
from jaxmarl_ltl.shields import Shield, ShieldSettings, solve_shield

PER_AGENT = ("formula", "threshold", "comparator")


@dataclass(frozen=True)
class Objectives(Settings):
    """Each of the first three has one entry for all agents, or one entry per agent.

    A final "..." gives the formula before it to all remaining agents. `safety` has any number of
    templates, which must all hold.
    """

    formula: tuple[str, ...] = ()
    threshold: tuple[Probability, ...] = (0.5,)
    comparator: tuple[Comparator, ...] = (">=",)
    safety: tuple[str, ...] = ()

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
    """`end_when_settled` cuts training episodes once no verdict can change. It does not apply to a
    handcrafted reward, which keeps paying, or to counterfactual replay. A positive `episode_limit`
    trains on episodes of at most that many steps; evaluation always plays the whole horizon.
    `exploring_starts` is the share of training episodes that begin anywhere in the game."""

    steps: Steps = 1_000_000
    end_when_settled: bool = True
    episode_limit: Annotated[int, Between(0)] = 0
    exploring_starts: Probability = 0.0


LEARNER_SECTIONS: dict[str, type[Settings]] = {
    "ppo": PPOSettings,
    "q": QSettings,
    "nashq": NashSettings,
}
COMMON_SECTIONS: dict[str, type[Settings]] = {
    "objective": Objectives,
    "game": GameOptions,
    "training": TrainingSettings,
    **LEARNER_SECTIONS,
    "evaluation": EvaluationSettings,
    "shield": ShieldSettings,
}


def unused_sections(algorithm: str) -> set[str]:
    return LEARNER_SECTIONS.keys() - ALGORITHMS[algorithm].sections


def section_types(env_name: str) -> dict[str, type[Settings]]:
    """The sections of a task file, each with the class that checks it."""
    return {"parameters": environment_class(env_name), **COMMON_SECTIONS}


@dataclass(frozen=True)
class Task:
    """One field for each section of a task file.

    `chosen` names the settings that come from the user or a preset, and not from a default.
    """

    name: str
    env_name: str
    preset: str | None
    parameters: Environment
    objective: Objectives
    game: GameOptions
    training: TrainingSettings
    ppo: PPOSettings
    q: QSettings
    nashq: NashSettings
    evaluation: EvaluationSettings
    shield: ShieldSettings
    chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Task":
        """Missing sections and settings take their defaults."""
        env_name = name_of_class(environment_class(fields["env_name"]))
        sections: dict[str, Any] = {
            section: kind.from_mapping(fields.get(section, {}))
            for section, kind in section_types(env_name).items()
        }
        return cls(fields["name"], env_name, fields["preset"], **sections)

    @classmethod
    def around(cls, game: Game, algorithm: str) -> "Task":
        """An algorithm's default settings, for a game that has no task file."""
        tables = ALGORITHMS[algorithm].defaults
        sections: dict[str, Any] = {
            section: kind.from_mapping(tables.get(section, {}))
            for section, kind in COMMON_SECTIONS.items()
        }
        name, sections["game"] = type(game.env).__name__, game.options
        return cls(name, name, None, game.env, **sections)

    def with_defaults_of(self, algorithm: str, former: str) -> "Task":
        """With that algorithm's own settings, in place of those that came with `former`."""
        changes: dict[str, Any] = {}
        for section, kind in LEARNER_SECTIONS.items():
            settings, (new, old) = (
                getattr(self, section),
                (ALGORITHMS[name].defaults.get(section, {}) for name in (algorithm, former)),
            )
            undone = {k: getattr(kind(), k) for k in old if getattr(settings, k) == old[k]}
            changes[section] = dataclasses.replace(settings, **undone | dict(new))
        return dataclasses.replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        return {name: x for name, x in dataclasses.asdict(self).items() if name != "chosen"}

    @property
    def observation(self) -> str | None:
        """The encoding, if the environment offers a choice. Every reported figure names it."""
        return getattr(self.parameters, "observation", None)

    @cached_property
    def specs(self) -> tuple[SpecPair, ...]:
        return tuple(self.objective.specs(self.parameters.agents))

    def make_game(self, **stored: Any) -> Game:
        """A run gives the automata and the shield that it was trained with."""
        game = Game(self.parameters, self.specs, self.game, safety=self.objective.safety, **stored)
        if self.shield.kind is None or game.shield:
            return game
        return dataclasses.replace(game, shield=self.solve_shield())

    def solve_shield(self) -> Shield:
        return solve_shield(self.parameters, self.objective.safety, self.shield)

    def settled(self, algorithm: str, game: Game) -> "Task":
        """With what "auto" means here written out, so that a stored run never depends on it."""
        if "nashq" in unused_sections(algorithm):
            return self
        return dataclasses.replace(self, nashq=settle_representation(game, self.nashq))

    def make_learner(self, algorithm: str, game: Game) -> Learner:
        algorithm = resolve_name("algorithm", algorithm, ALGORITHMS)
        return self.learner_on(algorithm, self.training_game(algorithm, game))

    def training_game(self, algorithm: str, game: Game) -> Game:
        """The game with the changes that `[training]` asks for."""
        if 0 < (limit := self.training.episode_limit) < game.env.horizon:
            if self.game.clock:
                raise UserError(
                    "With an 'episode_limit', agents would train on another clock than they are "
                    "measured on. Set clock=false, or episode_limit=0."
                )
            game = dataclasses.replace(game, env=game.env.with_horizon(limit))
        keeps_paying = game.options.reward_mode == "handcrafted"
        whole_episodes = keeps_paying or ALGORITHMS[algorithm].counterfactual
        return dataclasses.replace(
            game,
            ends_when_settled=self.training.end_when_settled and not whole_episodes,
            exploring_starts=self.training.exploring_starts,
        )

    def learner_on(self, algorithm: str, game: Game) -> Learner:
        row = ALGORITHMS[algorithm]
        sections = [getattr(self, section) for section in row.sections]
        learner = row.build(
            game, *sections, steps=self.training.steps, counterfactual=row.counterfactual
        )
        _ = learner.budget  # refuses an impossible one now
        return learner
