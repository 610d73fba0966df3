"""Shields in files of their own, each with the environment that it is for."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jaxmarl_ltl._core import storage
from jaxmarl_ltl._core.settings import from_mapping
from jaxmarl_ltl.envs.labellers import with_labeller
from jaxmarl_ltl.errors import UserError, located, saving
from jaxmarl_ltl.runs.folders import without_unused_additions
from jaxmarl_ltl.shields import Shield
from jaxmarl_ltl.tasks.defaults import in_section
from jaxmarl_ltl.tasks.parts import Parts, environment_class, short_name
from jaxmarl_ltl.tasks.task import Task

FILE = "contract_profiles.json"


def destination(task: Task, out: str | os.PathLike[str] | None) -> Path:
    """Where the task's shield goes. A file of another configuration is never replaced."""
    name = _configuration(task)
    usual = Path("exports", short_name(task.env_name), "contracts", name)
    folder = usual if out is None else Path(out)
    path = folder.expanduser() / FILE
    if path.exists():
        with storage.reading(path):
            if storage.read_json(path)["configuration"] != name:
                raise UserError("it holds another shield. Choose another folder.")
    return path


def write_shield(path: Path, task: Task, shield: Shield) -> None:
    fields = {"configuration": _configuration(task), **_environment(task), **shield.to_json()}
    with saving("the shield", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        storage.write_json(path, fields, indent=None)


def load_shield(path: str | os.PathLike[str]) -> Shield:
    """Open a shield that `jaxmarl-ltl shield` wrote, and verify it against the current rules.

    To play under it, use `Game(shield.env, safety=shield.safety, shield=shield)`.
    """
    file = Path(path).expanduser()
    file = file / FILE if file.is_dir() else file
    fields = storage.read_json(file)
    with storage.reading(file):
        kind = environment_class(fields["env"])
        labeller = Parts.from_json(fields.get("parts", {})).labeller
        env = with_labeller(from_mapping(kind, fields["parameters"]), labeller)
        shield = Shield.from_json(fields, env)
    with located(file):
        shield.verify()
        return shield.tried_out()


def _environment(task: Task) -> dict[str, Any]:
    fields = {"env": task.env_name, "parameters": dataclasses.asdict(task.parameters)}
    labeller = task.parts.labeller
    return fields | ({"parts": Parts(labeller=labeller).to_json()} if labeller else {})


def _configuration(task: Task) -> str:
    settings = in_section("shield", without_unused_additions(task.values("shield")))
    parts = _environment(task), task.parameters.version, task.objective.safety, settings
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
