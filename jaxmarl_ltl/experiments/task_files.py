"""Finding and reading TOML task files, and layering presets and overrides on them."""

import collections
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmarl_ltl._data import shipped_folder
from jaxmarl_ltl._settings import Settings, convert
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.errors import UserError, located, resolve_name, suggest
from jaxmarl_ltl.experiments import own_envs
from jaxmarl_ltl.experiments.task import (
    COMMON_SECTIONS,
    LEARNER_SECTIONS,
    Task,
    section_types,
    unused_sections,
)
from jaxmarl_ltl.experiments.toml_files import check_format, read_toml, table
from jaxmarl_ltl.games.options import SAFETY_OPTIONS
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.settings import BANDIT_SETTINGS
from jaxmarl_ltl.models import formats

FORMAT = 1
_HEADER = {
    "format": int,
    "env": str,
    "extends": str,
    "description": str,
    "aliases": tuple[str, ...],
}

Layer = dict[str, dict[str, Any]]
"""Checked settings, by section."""
Kinds = Mapping[str, type[Settings]]
TaskLike = str | os.PathLike[str] | Environment

# A safety task bootstraps past its step limit, so its values are finite only if discounted.
_SAFETY_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "game": vars(SAFETY_OPTIONS),
    "ppo": {"gamma": 0.99, "gae_lambda": 0.95},
    "q": {"gamma": 0.99},
    "evaluation": {"episodes": 1000},
}
_MODEL_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"game": {"reward_mode": "early"}}


@dataclass(frozen=True)
class TaskFile:
    """A file's layers of settings, after those of the file that it extends."""

    env_name: str
    description: str
    aliases: tuple[str, ...]
    layers: tuple[tuple[str | None, Layer], ...]  # each for one algorithm, or for None, all
    presets: dict[str, tuple[Layer, ...]]
    shipped: int = 0  # how many of the layers come with the library


def load_task(
    task: TaskLike,
    preset: str | None = None,
    overrides: Mapping[str, Any] = {},
    algorithm: str | None = None,
) -> Task:
    """Resolve a task id, an alias, a path, `module:Class` or an environment.

    Overrides are keyed `name` or `section.name`. With an `algorithm`, they must be settings that
    it reads, and its name may set the reward mode or the shield.
    """
    algorithm = algorithm and resolve_name("algorithm", algorithm, ALGORITHMS)
    name, file = open_task(task)
    layers = [layer for owner, layer in file.layers if owner in (None, algorithm)]
    if preset is not None:
        preset = resolve_name("preset", preset, file.presets)
        layers += file.presets[preset]
    layers.append(_override_layer(overrides, section_types(file.env_name), algorithm))
    if algorithm:
        _keep_name_true(algorithm, layers[-1])

    formulas = {k: v for layer in layers for k, v in layer.get("objective", {}).items()}
    if not (formulas.get("formula") or formulas.get("safety")):
        place = name if isinstance(task, Environment) else task
        raise UserError(
            f"{place}: the task needs a 'formula' or 'safety', under [objective] or as in "
            "--formula 'F goal'."
        )
    defaults = [_MODEL_DEFAULTS] * (file.env_name == own_envs.MODEL_ENV)
    defaults += [] if formulas.get("formula") else [_SAFETY_DEFAULTS]
    defaults += [ALGORITHMS[algorithm].defaults] if algorithm else []
    merged = _merge([*defaults, *layers])
    unshielded = algorithm and not merged["shield"].get("kind")
    if unshielded and (idle := layers[-1].get("shield", {}).keys() - {"kind"}):
        raise UserError(f"'{min(idle)}' is a setting of [shield], and {algorithm} has none here.")
    if algorithm and merged["shield"].get("kind") != "contract":
        given = (key for section in LEARNER_SECTIONS for key in layers[-1].get(section, ()))
        for key in filter(BANDIT_SETTINGS.__contains__, given):
            raise UserError(
                f"'{key}' is for choosing among contracts, and {algorithm} has none here."
            )
    built = Task.from_json({"name": name, "env_name": file.env_name, "preset": preset, **merged})
    own = layers[sum(owner in (None, algorithm) for owner, _ in file.layers[: file.shipped]) :]
    chosen = frozenset(key for layer in own for values in layer.values() for key in values)
    return dataclasses.replace(built, chosen=chosen)


def open_task(task: TaskLike) -> tuple[str, TaskFile]:
    """Its id, and its settings as they were written."""
    if isinstance(task, Environment):
        env_name, layer = own_envs.claim_name(type(task)), {"parameters": task.parameters()}
        return own_envs.short_name(env_name), TaskFile(env_name, "", (), ((None, layer),), {})
    if isinstance(task, str) and own_envs.is_class_name(task):
        env_name = own_envs.import_environment(task, Path())
        return own_envs.short_name(env_name), TaskFile(env_name, "", (), (), {})
    name, path = _locate(task)
    file = _model_task(path) if is_model_file(path) else read_task_file(path)
    return name or f"{own_envs.short_name(file.env_name)}/{path.stem}", file


def _keep_name_true(algorithm: str, overrides: Layer) -> None:
    """An algorithm's name outranks the task file, and must not be contradicted."""
    row = ALGORITHMS[algorithm]
    if row.handcrafted:
        mode = overrides.setdefault("game", {}).setdefault("reward_mode", "handcrafted")
        if mode != "handcrafted":
            raise UserError(f"{algorithm} trains on the handcrafted reward, not on '{mode}'.")
    if row.shield:
        kind = overrides.setdefault("shield", {}).setdefault("kind", row.shield)
        if kind != row.shield:
            raise UserError(f"{algorithm} trains under a {row.shield} shield, not '{kind}'.")


def overridden(task: Task, overrides: Mapping[str, Any], algorithm: str) -> Task:
    """A resolved task with other settings for learning and measuring. The game cannot change."""
    kinds = {"parameters": type(task.parameters), **COMMON_SECTIONS}
    changes: dict[str, Any] = {}
    for section, values in _override_layer(overrides, kinds, algorithm).items():
        if section in ("parameters", "objective", "game", "shield"):
            raise UserError(f"'{next(iter(values))}' would change the game, which is given.")
        changes[section] = dataclasses.replace(getattr(task, section), **values)
    return dataclasses.replace(task, **changes)


def _merge(layers: Sequence[Mapping[str, Mapping[str, Any]]]) -> Layer:
    merged: Layer = collections.defaultdict(dict)
    for layer in layers:
        if "formula" in layer.get("objective", {}):
            # Thresholds and shaping belong to the formula that they were chosen for.
            merged["objective"] = {"safety": merged["objective"].get("safety", ())}
            merged["game"].pop("handcrafted", None)
        if "safety" in layer.get("objective", {}):
            for obligations in ("profiles", "factorised"):  # likewise
                merged["shield"].pop(obligations, None)
        team = layer.get("parameters", {}).get("num_agents")
        if team and len(merged["objective"].get("threshold", [0])) not in (1, team):
            del merged["objective"]["threshold"]  # they were chosen for another team
        for section, values in layer.items():
            merged[section] |= values
    return merged


def is_model_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in formats.SUFFIXES


def _model_task(path: Path) -> TaskFile:
    layer: Layer = {"parameters": {"model": str(path)}, "training": {"steps": 300_000}}
    return TaskFile(own_envs.MODEL_ENV, "", (), ((None, layer),), {}, shipped=1)


@functools.cache
def shipped_tasks() -> dict[str, Path]:
    """Task files by id."""
    paths = sorted(p for p in shipped_folder().glob("*/*.toml") if p.parent.name in ENVIRONMENTS)
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


@functools.cache
def task_ids() -> dict[str, str]:
    """The shipped task that each id and alias means."""
    files = {name: read_task_file(path) for name, path in shipped_tasks().items()}
    return {alias: name for name, file in files.items() for alias in (name, *file.aliases)}


def read_task_file(path: Path, extended_by: tuple[Path, ...] = ()) -> TaskFile:
    with located(path):
        if path.resolve() in extended_by:
            raise UserError("the file extends itself.")
        return _interpret(read_toml(path), path, extended_by)


def _interpret(document: dict[str, Any], path: Path, extended_by: tuple[Path, ...]) -> TaskFile:
    header = {k: convert(k, document.pop(k), kind) for k, kind in _HEADER.items() if k in document}
    check_format(header.get("format", FORMAT), FORMAT)
    for key in document:
        resolve_name(
            "key", key, [*_HEADER, "presets", "algorithms", "parameters", *COMMON_SECTIONS]
        )

    if ("env" in header) == ("extends" in header):
        raise UserError("give either 'env', an environment, or 'extends', another task.")
    if "env" in header:
        base = TaskFile(own_envs.import_environment(header["env"], path.parent), "", (), (), {})
    else:
        _, base_path = _locate(header["extends"], relative_to=path.parent)
        base = read_task_file(base_path, (*extended_by, path.resolve()))

    presets, kinds = dict(base.presets), section_types(base.env_name)
    for name, tables in table("presets", document.pop("presets", {})).items():
        presets[name] = (*presets.get(name, ()), *_preset_layers(name, tables, kinds))
    by_algorithm = [
        (resolve_name("algorithm", name, ALGORITHMS), _checked_layer(table(name, tables), kinds))
        for name, tables in table("algorithms", document.pop("algorithms", {})).items()
    ]
    own = _checked_layer(document, kinds)
    if isinstance(model := own.get("parameters", {}).get("model"), str):
        own["parameters"]["model"] = str(path.parent / Path(model).expanduser())
    layers = (*base.layers, (None, own), *by_algorithm)
    shipped = len(layers) if path in shipped_tasks().values() else base.shipped
    about = header.get("description", ""), header.get("aliases", ())
    return TaskFile(base.env_name, *about, layers, presets, shipped)


def _preset_layers(name: str, value: Any, kinds: Kinds) -> list[Layer]:
    """A preset's own layer, after the one of `presets.toml` that it extends."""
    tables = [table(f"presets.{name}", value)]
    if "extends" in tables[0]:
        common = read_toml(shipped_folder() / "presets.toml")
        tables.insert(0, common[resolve_name("common preset", tables[0].pop("extends"), common)])
    return [_checked_layer(own, kinds) for own in tables]


def is_path(task: str | os.PathLike[str]) -> bool:
    """As against a name."""
    return isinstance(task, os.PathLike) or str(task).lower().endswith((".toml", *formats.SUFFIXES))


def _locate(task: str | os.PathLike[str], relative_to: Path = Path()) -> tuple[str | None, Path]:
    """The id of a shipped task, or None for a user's file, and the path."""
    if is_path(task):
        return None, relative_to / Path(task).expanduser()
    paths = shipped_tasks()
    ids = {name: name for name in paths} if task in paths else task_ids()
    name = ids[resolve_name("task", str(task), ids)]
    return name, paths[name]


def _checked_layer(tables: Mapping[str, Any], kinds: Kinds) -> Layer:
    layer: Layer = {}
    for title, values in tables.items():
        section = resolve_name("section", title, kinds)
        for name, value in table(title, values).items():
            homes = _sections_with(name, kinds)
            if homes and section not in homes:
                raise UserError(f"'{name}' belongs under [{homes[0]}], not [{section}].")
            layer.setdefault(section, {})[name] = kinds[section].check(name, value)
    return layer


def _override_layer(overrides: Mapping[str, Any], kinds: Kinds, algorithm: str | None) -> Layer:
    """A bare name means the first section that has it and that the algorithm reads."""
    tables: Layer = {}
    unused = unused_sections(algorithm) if algorithm else set()
    for key, value in overrides.items():
        section, name = _section_and_name(key)
        sections = [section] if section else _sections_with(name, kinds)
        if not sections:
            valid = [name for kind in kinds.values() for name in kind.names()]
            raise UserError(f"Unknown setting '{key}'. {suggest(name, valid)}")
        if not (read := [section for section in sections if section not in unused]):
            raise UserError(f"'{name}' is a setting of [{sections[0]}], which {algorithm} ignores.")
        if algorithm and read[0] in LEARNER_SECTIONS and name in ALGORITHMS[algorithm].ignores:
            readers = [
                other
                for other, row in ALGORITHMS.items()
                if read[0] in row.sections and name not in row.ignores
            ]
            raise UserError(f"{algorithm} never reads '{name}'. {', '.join(readers[:3])} would.")
        tables.setdefault(read[0], {})[name] = value
    return _checked_layer(tables, kinds)


def is_read_by(algorithm: str, key: str) -> bool:
    """False for an override that can only be a learner's setting, and is not this one's."""
    given, name = _section_and_name(key)
    sections = {given} if given else set(_sections_with(name, COMMON_SECTIONS))
    if not sections or sections - LEARNER_SECTIONS.keys():
        return True
    return bool(sections - unused_sections(algorithm)) and name not in ALGORITHMS[algorithm].ignores


def is_only_in(section: str, key: str) -> bool:
    """Whether an override can mean nothing but a setting of that section."""
    given, name = _section_and_name(key)
    return ([given] if given else _sections_with(name, COMMON_SECTIONS)) == [section]


def _section_and_name(key: str) -> tuple[str, str]:
    spelling = key.lower().replace("-", "_")
    section, _, name = ("shield.kind" if spelling == "shield" else spelling).rpartition(".")
    return section, name


def _sections_with(name: str, kinds: Kinds) -> list[str]:
    return [section for section, kind in kinds.items() if name in kind.names()]
