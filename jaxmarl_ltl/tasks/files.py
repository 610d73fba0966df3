"""Loading a task from its id, its TOML file, a model file, an environment or a game.

Text becomes layers of settings, and the layers become a `Task`. An environment or a game that is
given stays the object that it is, and only an override can change it.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxmarl_ltl._core.settings import convert, from_mapping
from jaxmarl_ltl._core.storage import read_toml, shipped_folder, table
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.labellers import labeller_of, with_labeller
from jaxmarl_ltl.envs.protocol import WRAP, parameters_of
from jaxmarl_ltl.envs.registry import ALL_ENVIRONMENTS, ENVIRONMENTS
from jaxmarl_ltl.errors import UserError, check_format, located, resolve_name
from jaxmarl_ltl.games.game import Game, TrainingGame
from jaxmarl_ltl.games.specs import SpecPair, one_per_agent
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.models import formats
from jaxmarl_ltl.networks.network import has_grid
from jaxmarl_ltl.shields import Shield
from jaxmarl_ltl.shields.backup.shield import BackupShield
from jaxmarl_ltl.tasks import parts
from jaxmarl_ltl.tasks.backups import without_idle_backup
from jaxmarl_ltl.tasks.defaults import (
    CONSTRAINTS,
    FORMULA,
    Values,
    default_values,
    dotted,
    in_section,
)
from jaxmarl_ltl.tasks.layers import (
    LABELLER,
    OWN_LEARNER,
    SAFETY,
    SEATS,
    Layer,
    Rank,
    check_all_are_read,
    checked_overrides,
    checked_tables,
    decides_the_game,
    deciding_layers,
    implied_values,
    is_about_seats,
    is_read_by,
)
from jaxmarl_ltl.tasks.seat_tables import load_with_seats
from jaxmarl_ltl.tasks.task import PER_AGENT, GivenGame, Task, section_types

FORMAT = 2
LARGE_BATCH = "large_batch"  # the preset that an accelerator uses by itself
_HEADER = {
    "format": int,
    "env": str,
    "extends": str,
    "description": str,
    "aliases": tuple[str, ...],  # has no effect, since those of shipped tasks are in aliases.toml
}

TaskLike = str | os.PathLike[str] | Environment


@dataclass(frozen=True)
class Source:
    """A task as it was written or given, before a preset, an algorithm and overrides apply.

    layers: in the order of writing, so those of an extended file come first.
    env, game: the objects, if they were given.
    preset, keywords: those with which `make` made that game, if it did.
    """

    name: str
    env_name: str
    layers: tuple["Layer | _CommonPreset", ...] = ()
    description: str = ""
    env: Environment | None = None
    game: GivenGame | None = None
    preset: str | None = None
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class _CommonPreset(NamedTuple):
    """Stands for a table of `presets.toml`, which is read only if the preset is used."""

    preset: str
    extends: str


class Origin(NamedTuple):
    """What `make` made a game from, so that training on the game gets its task's settings."""

    source: Source
    task: Task
    game: Game


def load_task(
    task: TaskLike | Game | Source,
    preset: str | None = None,
    overrides: Mapping[str, Any] = {},
    algorithm: str | None = None,
    folder: Path = Path(),
    specs: Sequence[SpecPair] | None = None,
) -> Task:
    """Resolve a task id, an alias, a path, `module:Class`, an environment or a game.

    Overrides are keyed `name` or `section.name`. With an `algorithm`, they must be settings that
    it reads, and its name may set the reward mode or the shield. Parts that they name are
    imported from `folder`. `specs` replace the objectives.
    """
    algorithm = algorithm and parts.algorithm_name(algorithm, folder)
    source = task if isinstance(task, Source) else open_task(task)
    if (preset := source.preset if preset is None else preset) is not None:
        presets = dict.fromkeys(layer.preset for layer in source.layers if layer.preset)
        preset = resolve_name("preset", preset, presets)
    load = partial(_resolved, task, source, preset, folder, specs)
    layers = [x for x in _applying(source, preset, algorithm) if isinstance(x, Layer)]
    tables = [x.values[SEATS] for x in sorted(layers, key=lambda x: x.rank) if SEATS in x.values]
    of_seats = {k: x for k, x in source.keywords.items() if is_about_seats(k)}
    if algorithm and (tables or of_seats or any(map(is_about_seats, overrides))):
        return load_with_seats(load, tables, {**of_seats, **overrides}, algorithm, folder)
    loaded = load(overrides, algorithm)
    return dataclasses.replace(loaded, large_batch=_large_batch(source, loaded, algorithm))


def _large_batch(source: Source, task: Task, algorithm: str | None) -> Values:
    """The values of that preset. They are known to learn as well as the task's own only under plain
    IPPO, and only if the user has changed nothing about the training."""
    is_plain = algorithm and parts.algorithm_named(algorithm).is_plain_ippo
    if not is_plain or any(not key.startswith("evaluation.") for key in task.chosen):
        return {}
    own = (x for x in source.layers if isinstance(x, Layer) and x.preset == LARGE_BATCH)
    return {key: value for layer in own for key, value in layer.values.items()}


def _applying(
    source: Source, preset: str | None, algorithm: str | None
) -> list["Layer | _CommonPreset"]:
    return [
        x
        for x in source.layers
        if x.preset in (None, preset) and getattr(x, "algorithm", None) in (None, algorithm)
    ]


def _resolved(
    task: TaskLike | Game | Source,
    source: Source,
    preset: str | None,
    folder: Path,
    specs: Sequence[SpecPair] | None,
    overrides: Mapping[str, Any],
    algorithm: str | None,
) -> Task:
    """The task without any seats."""
    kinds = section_types(parts.environment_class(source.env_name), algorithm)
    # Like a task file, a game may hold settings for other algorithms.
    kept = {k: x for k, x in source.keywords.items() if not algorithm or is_read_by(algorithm, k)}
    asked = {
        **checked_overrides(kept, kinds, algorithm),
        **checked_overrides(overrides, kinds, algorithm, folder),
    }
    if specs is not None:
        if clash := [name for name in PER_AGENT if f"objective.{name}" in asked]:
            raise UserError(f"Give either 'specs' or '{clash[0]}', not both.")
        # They are put in the agents' order below, once the environment says what that is.
        asked |= _objectives([SpecPair("true")])

    layers = [
        Layer(checked_tables(_common_preset(x.extends), kinds, Path()), Rank.PRESET)
        if isinstance(x, _CommonPreset)
        else x
        for x in _applying(source, preset, algorithm)
    ]
    deciding = deciding_layers([*layers, Layer(asked, Rank.OVERRIDES)])
    values = {key: layer.values[key] for key, layer in deciding.items()}
    values |= implied_values(deciding, algorithm)
    if values.get("shield.backup"):
        values = without_idle_backup(values, asked)
    left_open = {key for key, x in values.items() if isinstance(x, str) and x == "auto"}
    chosen = {key for key, layer in deciding.items() if layer.is_chosen} - left_open
    if not (values.get(FORMULA) or values.get(SAFETY) or values.get(CONSTRAINTS)):
        raise UserError(
            f"{task if isinstance(task, str | os.PathLike) else source.name}: the task needs a "
            "'formula' or 'safety' or 'constraints', under [objective] or as in --formula 'F goal'."
        )

    env = _environment(source, values, asked)
    if specs is not None:
        values |= _objectives(one_per_agent(specs, env.agents))
    for key in [key for key in values.keys() - chosen if key.endswith(".dynamic_filters")]:
        if not has_grid(env.observation_space):  # a user's idle filters are refused by the learner
            del values[key]
    values = {**default_values(source.env_name, values, algorithm), **values}
    built = Task.of(source.name, preset, env, values, algorithm)
    if algorithm:
        check_all_are_read(asked, built, algorithm)
    digest = source.game and source.game.digest_of_own_automata()
    return dataclasses.replace(
        built, chosen=frozenset(chosen), given=source.game, own_automata=digest
    )


def _environment(source: Source, values: Values, overrides: Values) -> Environment:
    """The given environment unless an override changes it, or else one with those settings."""
    kind, parameters = parts.environment_class(source.env_name), in_section("parameters", values)
    if source.env is not None:
        changes = in_section("parameters", overrides)
        if not changes and LABELLER not in overrides:
            return source.env
        parameters = parameters_of(source.env) | changes
    return with_labeller(from_mapping(kind, parameters), values.get(LABELLER))


def open_task(task: TaskLike | Game) -> Source:
    """Read the task's files, if it has any."""
    if isinstance(task, Game):
        return _of_game(task)
    if isinstance(task, Environment):
        env, labeller = labeller_of(task)
        parameters_of(env)  # refuses one that a run could not store
        env_name = parts.claim_name(type(env))
        layer = Layer({LABELLER: labeller}, Rank.GAME, is_chosen=labeller is not None)
        return Source(parts.short_name(env_name), env_name, (layer,), env=task)
    if isinstance(task, str) and parts.is_class_name(task):
        env_name = parts.import_environment(task, Path())
        return Source(parts.short_name(env_name), env_name)
    if not isinstance(task, str | os.PathLike):
        raise UserError(f"A {type(task).__name__} is neither a task nor a jl.Environment. {WRAP}")
    name, path = _locate(task)
    source = _of_model_file(path) if is_model_file(path) else read_task_file(path)
    return dataclasses.replace(source, name=name or f"{source.name}/{path.stem}")


def _of_game(given: Game) -> Source:
    """The game's own settings, on top of those of the task that `make` made it from."""
    game, source = given.unwrapped, open_task(given.env)
    settings, defaults = _settings_of(game), set()
    origin: Origin | None = game.origin
    if origin and isinstance(game.env, type(labeller_of(origin.game.env)[0])):
        made, task = _settings_of(origin.game), origin.task
        changed = {k: x for k, x in settings.items() if k not in made or made[k] != x}
        as_written = task.values("objective", "game", "shield")
        settings = {k: x for k, x in as_written.items() if k in settings or k in task.chosen}
        settings |= changed
        defaults = settings.keys() - changed.keys() - task.chosen
        layers = (*origin.source.layers, *source.layers)
        source = dataclasses.replace(
            origin.source, env_name=source.env_name, layers=layers, env=game.env
        )
    chosen = {k: x for k, x in settings.items() if k not in defaults} | _training_of(given)
    rest = Layer({key: settings[key] for key in defaults}, Rank.GAME, is_chosen=False)
    layers = (*source.layers, Layer(chosen, Rank.GAME), rest)
    return dataclasses.replace(source, layers=layers, game=GivenGame(game, settings))


def _settings_of(game: Game) -> dict[str, Any]:
    shield: dict[str, Any] = {"kind": None}
    if isinstance(game.shield, Shield | BackupShield):
        shield = vars(game.shield.settings)
    sections = dotted({"game": vars(game.options), "shield": shield})
    limits = {SAFETY: tuple(game.safety), CONSTRAINTS: tuple(map(str, game.constraints))}
    return {**_objectives(game.specs), **limits, **sections}


def _training_of(game: Game) -> dict[str, Any]:
    """What a wrapper for training, such as `ending_when_settled` gives, has changed."""
    if not isinstance(game, TrainingGame):
        return {}
    changes = {
        "training.end_when_settled": game.ends_when_settled and "always",
        "training.exploring_starts": game.exploring_starts,
        "training.curriculum": game.curriculum,
        "parts.shaping": game.shaping,
    }
    return {key: value for key, value in changes.items() if value}


def _objectives(specs: Sequence[SpecPair]) -> Values:
    fields = {name: "text" if name == "formula" else name for name in PER_AGENT if specs}
    columns = {name: tuple(getattr(x, field) for x in specs) for name, field in fields.items()}
    return {FORMULA: (), **dotted({"objective": columns})}


def origin_of(source: Source, task: Task, game: Game, keywords: Mapping[str, Any]) -> Origin:
    """The keywords that decide the game are in the game. The others are kept as they were given,
    because what a learner's keyword means depends on the algorithm."""
    kinds = section_types(parts.environment_class(task.env_name), None)
    rest = {
        key: value
        for key, value in {**source.keywords, **keywords}.items()
        if not any(map(decides_the_game, checked_overrides({key: value}, kinds, None)))
    }
    return Origin(dataclasses.replace(source, preset=task.preset, keywords=rest), task, game)


def is_model_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in formats.SUFFIXES


def _of_model_file(path: Path) -> Source:
    layer = Layer({"parameters.model": str(path), "training.steps": 300_000}, is_chosen=False)
    return Source(parts.MODEL_ENV, parts.MODEL_ENV, (layer,))


def read_task_file(path: Path, extended_by: tuple[Path, ...] = ()) -> Source:
    with located(path):
        if path.resolve() in extended_by:
            raise UserError("the file extends itself.")
        return _interpret(read_toml(path), path, extended_by)


def _interpret(document: dict[str, Any], path: Path, extended_by: tuple[Path, ...]) -> Source:
    header = {k: convert(k, document.pop(k), kind) for k, kind in _HEADER.items() if k in document}
    check_format(header.get("format", FORMAT), FORMAT)
    sections = ["parameters", *section_types(None, None), OWN_LEARNER, SEATS]
    for key in document:
        if key in parts.Parts.names():
            raise UserError(f"'{key}' belongs under [parts].")
        resolve_name("key", key, [*_HEADER, "presets", "algorithms", *sections])

    env_name, inherited = _base(header, path, extended_by)
    kinds = section_types(parts.environment_class(env_name), None)
    checked = partial(checked_tables, kinds=kinds, folder=path.parent)
    presets, algorithms = (table(key, document.pop(key, {})) for key in ("presets", "algorithms"))
    own, is_users = dict(checked(document)), path not in shipped_tasks().values()
    if isinstance(model := own.get("parameters.model"), str):
        own["parameters.model"] = str(path.parent / Path(model).expanduser())

    layers = [*inherited, Layer(own, is_chosen=is_users)]
    for name, tables in algorithms.items():
        algorithm = resolve_name("algorithm", name, ALGORITHMS)
        layers.append(Layer(checked(table(name, tables)), is_chosen=is_users, algorithm=algorithm))
    for name, given in presets.items():
        if "extends" in (tables := table(f"presets.{name}", given)):
            layers.append(_CommonPreset(name, tables.pop("extends")))
        layers.append(Layer(checked(tables), Rank.PRESET, preset=name))
    return Source(parts.short_name(env_name), env_name, (*layers,), header.get("description", ""))


def _base(
    header: Mapping[str, Any], path: Path, extended_by: tuple[Path, ...]
) -> tuple[str, Sequence[Layer | _CommonPreset]]:
    """The environment of a file, and the layers of the task that it extends."""
    env_name = "env" in header and parts.import_environment(header["env"], path.parent)
    if "extends" not in header:
        if not env_name:
            raise UserError(
                "a task file must say what it starts from. Give 'env' to name an environment, or "
                "'extends' to name another task."
            )
        return env_name, ()
    _, base_path = _locate(header["extends"], relative_to=path.parent)
    base = read_task_file(base_path, (*extended_by, path.resolve()))
    own, other = map(parts.environment_class, (env_name or base.env_name, base.env_name))
    if not issubclass(own, other):
        raise UserError(
            f"it extends a task of {base.env_name}, so 'env' must be a subclass of that "
            f"environment, which {env_name} is not."
        )
    return env_name or base.env_name, base.layers


def _common_preset(name: str) -> Mapping[str, Any]:
    common = read_toml(shipped_folder() / "presets.toml")
    return common[resolve_name("common preset", name, common)]


@functools.cache
def shipped_tasks() -> dict[str, Path]:
    """Task files by id."""
    paths = sorted(
        p for p in shipped_folder().glob("*/*.toml") if p.parent.name in ALL_ENVIRONMENTS
    )
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def own_tasks() -> list[str]:
    """The ids of the shipped tasks that need no extra."""
    return [name for name, path in shipped_tasks().items() if path.parent.name in ENVIRONMENTS]


@functools.cache
def aliases() -> dict[str, str]:
    """The id of the shipped task that each other name means. An environment's name is one."""
    by_task = read_toml(shipped_folder() / "aliases.toml")
    return {alias: name for name, own in by_task.items() for alias in own}


def is_path(task: str | os.PathLike[str]) -> bool:
    """Whether a task is given by its file, and not by its name."""
    return isinstance(task, os.PathLike) or str(task).lower().endswith((".toml", *formats.SUFFIXES))


def _locate(task: str | os.PathLike[str], relative_to: Path = Path()) -> tuple[str | None, Path]:
    """The id of a shipped task, or None for a user's file, and the path."""
    if is_path(task):
        return None, relative_to / Path(task).expanduser()
    paths = shipped_tasks()
    ids = {name: name for name in paths} | ({} if task in paths else aliases())
    if task not in ids and (relative_to / task).is_file():
        raise UserError(
            f"{task}: this format is not read. A task file's name ends in .toml, and a model's in "
            f"one of {', '.join(formats.SUFFIXES[:-1])}."
        )
    name = ids[resolve_name("task", str(task), ids)]
    return name, paths[name]
