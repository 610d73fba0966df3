"""Layers of settings, and how they combine into one value for each setting.

A layer is a table of a task file, a preset, a given game, or the overrides of one call. Layers are
checked when they are read and never change afterwards.
"""

import collections
import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from jaxmarl_ltl._core.settings import check_field, field_names
from jaxmarl_ltl._core.storage import read_text, read_toml, table
from jaxmarl_ltl.errors import UserError, located, resolve_name, suggest
from jaxmarl_ltl.games.specs import MACHINE, PAID_BY_MACHINE, GameOptions
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.settings import BANDIT_SETTINGS, TRAINING_AIDS, LearnerSettings
from jaxmarl_ltl.logic import RewardMachine
from jaxmarl_ltl.logic.reward_machines import is_machine_text, read_machine_text
from jaxmarl_ltl.shields import ShieldSettings
from jaxmarl_ltl.tasks.backups import read_backup
from jaxmarl_ltl.tasks.defaults import CONSTRAINTS, FORMULA, Values, in_section
from jaxmarl_ltl.tasks.parts import Parts, algorithm_named, read_part
from jaxmarl_ltl.tasks.seats import Unopened
from jaxmarl_ltl.tasks.task import (
    GAME_SECTIONS,
    SECTIONS,
    ObjectiveSettings,
    Task,
    TrainingSettings,
    section_types,
    unused_sections,
)

SectionTypes = Mapping[str, type]

OWN_LEARNER = "learner"  # a file's section for one is checked when the learner is known
_LEARNERS = ("ppo", "q", OWN_LEARNER)  # each of which gets the aids of `[training]`
SEATS = "seats"
SAFETY, LABELLER = "objective.safety", "parts.labeller"
_THRESHOLD, _TEAM = "objective.threshold", "parameters.num_agents"

_BELONGS_TO = {
    _THRESHOLD: FORMULA,
    "objective.comparator": FORMULA,
    "game.handcrafted": FORMULA,
    "shield.profiles": SAFETY,
    "shield.factorised": SAFETY,
}
"""Settings that make sense for one formula only, and so are replaced together with it."""

_FOR_HANDCRAFTED = (
    *("game.reward_mode", "game.bootstrap", "game.clock", ".reward_scale", ".shaping_weight"),
    *("training.episode_limit", "training.exploring_starts"),
)
"""The endings of the settings that a shipped file which pays a handcrafted reward has chosen for
that reward. They are left out if the user gives a formula, which is then what training pays."""
_UNFIT_FOR_CONSTRAINTS = (
    *("training.episode_limit", "training.exploring_starts"),
    *("game.clock", "game.temporally_extended", "game.bootstrap"),
)
"""A shipped task's settings that give way to a user's constraints, which are on whole episodes."""


class Rank(enum.IntEnum):
    """A layer of a higher rank wins. Among those of one rank, the one written later wins."""

    FILE = 0
    PRESET = 1
    GAME = 2
    OVERRIDES = 3


@dataclass(frozen=True, eq=False)
class Layer:
    """Checked settings from one place.

    is_chosen: the user asked for them, as against the library's defaults for a shipped task.
    algorithm, preset: if given, the layer applies only when that one is used.
    """

    values: Values
    rank: Rank = Rank.FILE
    _: KW_ONLY
    is_chosen: bool = True
    algorithm: str | None = None
    preset: str | None = None


def deciding_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """For each setting, the layer that gives its value. The layers are in the order of writing.

    A setting that was written for an earlier formula is left out, and so takes its default.
    """
    ranked = sorted(layers, key=lambda layer: layer.rank)
    # A game that is as its task made it only repeats that task's formulas, and replaces none.
    replacing = [layer for layer in ranked if layer.is_chosen or layer.rank != Rank.GAME]
    latest = {key: layer for layer in replacing for key in layer.values}
    first_formula = next((layer for layer in replacing if layer.values.get(FORMULA)), None)

    is_constrained = CONSTRAINTS in latest and latest[CONSTRAINTS].values[CONSTRAINTS]

    def precedes(layer: Layer, other: Layer | None) -> bool:
        if other is None:
            return False
        return layer.rank < other.rank or layers.index(layer) < layers.index(other)

    def is_outdated(key: str, layer: Layer) -> bool:
        if _is_for_handcrafted(key, layer):
            return any(x.is_chosen and FORMULA in x.values and precedes(layer, x) for x in layers)
        if key in _UNFIT_FOR_CONSTRAINTS and not layer.is_chosen and is_constrained:
            return True
        if key == "training.episode_limit":  # a safety task's would shorten a formula's clock
            return precedes(layer, first_formula)
        owner = _owner(key, layer)
        return owner is not None and precedes(layer, latest.get(owner))

    deciding = {key: x for x in ranked for key in x.values if not is_outdated(key, x)}
    if deciding.pop(_THRESHOLD, None):
        # A file's own thresholds replace those of an inherited preset, and a list must fit a team.
        last = [x for x in layers if _THRESHOLD in x.values and not is_outdated(_THRESHOLD, x)][-1]
        count, team = len(last.values[_THRESHOLD]), latest.get(_TEAM)
        fits_team = team is None or count in (1, team.values[_TEAM] or count)
        if fits_team or not precedes(last, team):
            deciding[_THRESHOLD] = last
    return deciding


def _is_for_handcrafted(key: str, layer: Layer) -> bool:
    is_shipped = layer.rank == Rank.FILE and not layer.is_chosen
    is_handcrafted = layer.values.get("game.reward_mode") == "handcrafted"
    return is_shipped and is_handcrafted and key.endswith(_FOR_HANDCRAFTED)


def _owner(key: str, layer: Layer) -> str | None:
    """The formula that a setting belongs to, if it belongs to one.

    A shipped task's choice of guidance, or of its handcrafted reward, is for its own formula. The
    same choice by a user holds for any formula.
    """
    is_handcrafted = key == "game.reward_mode" and layer.values[key] == "handcrafted"
    if not layer.is_chosen and (is_handcrafted or key.endswith(".guidance")):
        return FORMULA
    return _BELONGS_TO.get(key)


def implied_values(deciding: Mapping[str, Layer], algorithm: str | None) -> Values:
    """What an algorithm's name and a reward machine demand.

    They outrank the task's files and presets. An override that contradicts them is refused.
    """
    row = algorithm_named(algorithm) if algorithm else None
    implied: dict[str, Any] = {}

    def demand(key: str, value: Any, refusal: str, harmless: Any = ...) -> None:
        layer = deciding.get(key)
        if layer and layer.rank >= Rank.GAME and layer.values[key] not in (value, harmless):
            raise UserError(refusal.format(layer.values[key]))
        implied[key] = value

    if row and row.handcrafted:
        refusal = f"{algorithm} trains on the handcrafted reward, "
        demand("game.reward_mode", "handcrafted", refusal + "not on '{}'.")
        demand(f"{row.sections[0]}.guidance", "off", refusal + "without guidance.", "auto")
    if row and row.shield:
        refusal = f"{algorithm} trains under a {row.shield} shield, not '{{}}'."
        is_bare_game = (kind := deciding.get("shield.kind")) and kind.rank == Rank.GAME
        demand("shield.kind", row.shield, refusal, None if is_bare_game else ...)
    if (machine := deciding.get(f"game.{MACHINE}")) and machine.values[f"game.{MACHINE}"]:
        for name, value in PAID_BY_MACHINE.items():
            layer = deciding.get(key := f"game.{name}")
            if layer and layer.rank == Rank.OVERRIDES and layer.values[key] != value:
                raise UserError(f"'{MACHINE}' replaces '{name}', so give only one of them.")
            if not (layer and layer.rank == machine.rank == Rank.GAME):  # which is used as it is
                implied[key] = value
    return implied


def checked_tables(tables: Mapping[str, Any], kinds: SectionTypes, folder: Path) -> Values:
    """The settings of some TOML tables. Any files and modules that they name are in `folder`."""
    values: dict[str, Any] = {}
    aids: dict[str, Any] = {}
    for title, given in tables.items():
        section = resolve_name("section", title, {*kinds, OWN_LEARNER, SEATS})
        if section == SEATS:  # it is checked when the agents are known
            values[SEATS] = Unopened(given, folder)
            continue
        for name, value in table(title, given).items():
            homes = _sections_with(name, kinds)
            if section == "training" and name in TRAINING_AIDS:
                aids[name] = LearnerSettings.check(name, value)
            elif section not in kinds:
                values[f"{section}.{name}"] = value
            elif homes and section not in homes:
                raise UserError(f"'{name}' belongs under [{homes[0]}], not [{section}].")
            else:
                values[f"{section}.{name}"] = _checked(kinds[section], name, value, folder)
    return {f"{section}.{k}": x for section in _LEARNERS for k, x in aids.items()} | values


def _checked(kind: type, name: str, value: Any, folder: Path) -> Any:
    if kind is ShieldSettings and name == "backup":
        return read_backup(value, folder)
    if kind is ObjectiveSettings:
        return ObjectiveSettings.check(name, value, folder)
    if kind is TrainingSettings and name == "init_from":
        path = value if isinstance(value, str | os.PathLike) else getattr(value, "path", value)
        if not isinstance(path, str | os.PathLike | None):
            raise UserError(f"'init_from' must be a run or its folder, not {value!r}.")
        value = str((folder / Path(path).expanduser()).resolve()) if path else None
    value = check_field(kind, name, value)
    if kind is GameOptions and name == MACHINE:
        return tuple(
            load_reward_machine(folder / Path(x).expanduser())
            if x and isinstance(x, str | os.PathLike)
            else x
            for x in value
        )
    return read_part(name, value, folder) if kind is Parts else value


def load_reward_machine(
    path: str | os.PathLike[str], atoms: Mapping[str, str] | None = None
) -> RewardMachine:
    """Read a reward machine from a TOML file, or from the text format of Toro Icarte and others.

    A TOML file has `edges`, and may have `start`. For the text format, `atoms` can map each of the
    file's propositions to an atom. Nothing in the file is executed, so every reward must be a
    `ConstantRewardFunction`. A terminal state ends the machine, and so does a step that no edge
    matches.
    """
    with located(path):
        if is_machine_text(text := read_text(path)):
            return read_machine_text(text, atoms or {})
        if atoms:
            raise UserError("'atoms' is only for Toro Icarte's text format.")
        return RewardMachine.from_mapping(read_toml(path))


def checked_overrides(
    overrides: Mapping[str, Any], kinds: SectionTypes, algorithm: str | None, folder: Path = Path()
) -> Values:
    """The settings that are given as keywords or with `--set`, as `name` or `section.name`."""
    tables: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in overrides.items():
        if is_about_seats(key):
            continue
        name, sections = _section_and_name(key)[1], _sections_read(key, kinds, algorithm)
        # Until the algorithm is known, a learner's setting is for every learner that has it.
        if len(sections) > 1 and (algorithm or {"parameters", *SECTIONS} & set(sections)):
            sections = _section_that_takes(name, value, {x: kinds[x] for x in sections}, folder)
        for section in sections:
            tables[section][name] = value
    return checked_tables(tables, kinds, folder)


def is_about_seats(key: str) -> bool:
    """Whether an override is `seats` or a part of it, which `seat_tables.py` reads."""
    return key.partition(".")[0].lower() == SEATS


def _sections_read(key: str, kinds: SectionTypes, algorithm: str | None) -> list[str]:
    """The sections that a key could mean, and in which the algorithm would read it."""
    given, name = _section_and_name(key)
    sections = [resolve_name("section", given, kinds)] if given else _sections_with(name, kinds)
    if not sections:
        valid = [name for kind in kinds.values() for name in field_names(kind)]
        raise UserError(f"Unknown setting '{key}'. {suggest(name, valid)}")
    if algorithm is None:
        return sections
    row, unused = algorithm_named(algorithm), unused_sections(algorithm)
    if not (used := [section for section in sections if section not in unused]):
        raise UserError(
            f"'{name}' is a setting of [{sections[0]}], which {algorithm} ignores. Remove it, or "
            "choose another algorithm."
        )
    if read := [x for x in used if x not in row.sections or name not in row.ignores()]:
        return read
    readers = [
        other
        for other, own in ALGORITHMS.items()
        if used[0] in own.sections and name not in own.ignores()
    ]
    raise UserError(
        f"{algorithm} never reads '{name}'. Remove that setting, or choose an algorithm that reads "
        f"it, such as {', '.join(readers[:3])}."
    )


def _section_that_takes(name: str, value: Any, homes: SectionTypes, folder: Path) -> list[str]:
    """The one section in which that value is valid. If there are several, the user must choose."""
    takers, objections = [], []
    for section, kind in homes.items():
        try:
            _checked(kind, name, value, folder)
            takers.append(section)
        except UserError as error:
            objections.append(f"In [{section}], {error}")
    if not takers:
        raise UserError(" ".join(objections))
    if len(takers) > 1 and {"parameters", *SECTIONS} & set(takers):
        raise UserError(
            f"'{name}' is a setting of {' and of '.join(f'[{x}]' for x in takers)}. Say which you "
            f"mean: {' or '.join(f'{x}.{name}' for x in takers)}. In Python, pass it as "
            f'**{{"{takers[0]}.{name}": ...}}.'
        )
    return takers


def check_all_are_read(overrides: Values, task: Task, algorithm: str) -> None:
    """Refuse an override that the task's shield or parts leave idle."""
    row, kind = algorithm_named(algorithm), task.shield.kind
    if not kind and (idle := in_section("shield", overrides).keys() - {"kind"}):
        raise UserError(
            f"'{min(idle)}' is a setting of [shield], and {algorithm} has no shield here. Add one, "
            "as with shield=contract, or remove that setting."
        )
    for key in (key for section in row.sections for key in in_section(section, overrides)):
        if key in BANDIT_SETTINGS and kind != "contract":
            raise UserError(
                f"'{key}' is for choosing among contracts, but {algorithm} has no contract shield "
                "here."
            )
        if key == "cost_limit" and task.objective.constraints and not task.objective.safety:
            raise UserError(
                "'cost_limit' is the limit of the safety formula, and the task has none. Each "
                "constraint has a threshold of its own."
            )
        if key == "novelty_share" and not task.learner_settings(algorithm).novelty:
            raise UserError(
                "'novelty_share' says when the bonus ends, but there is no bonus, because "
                "'novelty' is 0."
            )
        for part in (part for part, value in vars(task.parts).items() if value is not None):
            if key in row.ignores([part]):
                raise UserError(f"Your '{part}' replaces '{key}', so give only one of them.")


def decides_the_game(key: str) -> bool:
    return key.partition(".")[0] in GAME_SECTIONS or key == LABELLER


def overridden(task: Task, overrides: Mapping[str, Any], algorithm: str) -> Task:
    """A resolved task with other settings for learning and measuring. The game cannot change."""
    kinds = section_types(type(task.parameters), algorithm)
    values = checked_overrides(overrides, kinds, algorithm)
    for key in filter(decides_the_game, values):
        raise UserError(
            f"'{key.partition('.')[2]}' would change the game, but you gave a game to use as it is."
        )
    check_all_are_read(values, task := task.with_values(values), algorithm)
    return task


def is_read_by(algorithm: str, key: str, others: Sequence[str] = ()) -> bool:
    """False for an override that can only be a learner's setting, and is not this one's."""
    given, name = _section_and_name(key)

    def homes(algorithm: str) -> set[str]:
        found = _sections_with(name, section_types(None, algorithm))
        return {section for section in found if given in ("", section)}

    own = homes(algorithm)
    if own & SECTIONS.keys() or not own.union(*map(homes, others)):
        return True
    row = algorithm_named(algorithm)
    return bool(own & set(row.sections)) and name not in row.ignores()


def is_only_in(section: str, key: str) -> bool:
    """Whether an override can mean nothing but a setting of that section."""
    given, name = _section_and_name(key)
    return ([given] if given else _sections_with(name, section_types(None, None))) == [section]


def _section_and_name(key: str) -> tuple[str, str]:
    spelling = key.lower().replace("-", "_")
    section, _, name = ("shield.kind" if spelling == "shield" else spelling).rpartition(".")
    return section, name


def _sections_with(name: str, kinds: SectionTypes) -> list[str]:
    return [section for section, kind in kinds.items() if name in field_names(kind)]
