"""Run folders: the names of their files, the plan that a manifest holds, and which folder belongs
to which settings."""

import dataclasses
import functools
import importlib.metadata
import itertools
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from jaxmarl_ltl._core import storage
from jaxmarl_ltl._core.cache import forget_programs
from jaxmarl_ltl._core.platforms import devices
from jaxmarl_ltl._core.settings import from_mapping
from jaxmarl_ltl.envs.fingerprints import POLICY, TRAINING, Call, Fingerprint, abstract_key
from jaxmarl_ltl.equilibria.induction import SOLVERS
from jaxmarl_ltl.equilibria.strategy import Strategy
from jaxmarl_ltl.errors import UserError, check_format
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.games.objectives import safety_formulas
from jaxmarl_ltl.games.policy import Policy
from jaxmarl_ltl.games.specs import MACHINE
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.logic.automaton import automaton_from_json
from jaxmarl_ltl.logic.formula import read_tables, tables_to_json
from jaxmarl_ltl.logic.parser import as_stored
from jaxmarl_ltl.models.environment import ModelEnv
from jaxmarl_ltl.models.formats import archive
from jaxmarl_ltl.runs.checkpoints import Checkpoints
from jaxmarl_ltl.runs.frozen import read_frozen, write_frozen
from jaxmarl_ltl.shields import ShieldSettings
from jaxmarl_ltl.shields.shield import Shield
from jaxmarl_ltl.tasks.defaults import dotted, in_section
from jaxmarl_ltl.tasks.parts import MODEL_ENV, algorithm_named, environment_class, spelled
from jaxmarl_ltl.tasks.seats import Seat
from jaxmarl_ltl.tasks.task import Task, learner_sections, unused_sections

FORMAT = 3
MANIFEST = "run.json"
MODEL = "model.npz"
SHIELD = "shield.json"
CURVES = "curves.csv"
TIMINGS = "timings.json"
STRATEGY = "strategy.npz"
EQUILIBRIUM = "equilibrium.json"
TRACE = "trace"
FROZEN = "frozen"  # the policies of frozen seats
EARLIER = "earlier"  # the results from before a run was given more steps
REPORT = "satisfaction_report.json"
_AUTOMATA = ("automata", "safety_automata", "constraint_automata")

_ADDED_TO_LEARNERS = {
    **{"guidance": "off", "novelty": 0, "novelty_share": 0.8, "restarts": 0},
    **{"team_share": 0, "native_weight": 0, "update_rule": "adam", "weight_decay": 0},
    **{"shaping_weight": 0, "shaping_share": 1, "self_play": 0},
    **{"scale_inputs": False, "mark_zeros": False, "dynamic_filters": 0},
    **{"multiplier_rule": "plain", "limit_margin": 3.5},
}
ADDED_SETTINGS = dotted(
    {
        "game": {MACHINE: (), "vocabulary": (), "locate_atoms": True, "bootstrap": None},
        "objective": {"constraints": ()},
        "training": {"curriculum": 0, "init_from": None},
        "shield": {"risk": 0, "backup": ()}
        | {name: getattr(ShieldSettings, name) for name in ("max_transitions", "max_futures")},
        "ppo": {**_ADDED_TO_LEARNERS, "share_torso": False, "purify": 0, "pr2_advantage": "critic"}
        | {"cost_value_scale": 1, "averaged_share": 0, "final_gae_lambda": None},
        "q": {**_ADDED_TO_LEARNERS, "mixer_width": 32, "hypernetwork_width": 64},
        "learner": {"guidance": "off", "shaping_weight": 0, "shaping_share": 1, "self_play": 0},
    }
)
"""The settings that format 1 lacked, each with the value that was then the only one.

A manifest that lacks one gets that value when it is read. Digests leave out a setting that still
has it, so the names of stored folders and rankings stay valid.
"""


def learner_in(algorithm: str) -> str | None:
    """A run's algorithm, or None if that is a solver."""
    return None if algorithm in SOLVERS else algorithm


def sections_of_training() -> set[str]:
    return {"training", *learner_sections(None)}


def without_unused_additions(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in values.items() if k not in ADDED_SETTINGS or x != ADDED_SETTINGS[k]}


def identity(task: Task, algorithm: str, seeds: Sequence[int], env_version: int) -> dict[str, Any]:
    """Every setting that determines a result, by its full name."""
    unused = unused_sections(algorithm) if learner_in(algorithm) else sections_of_training()
    unused |= set() if task.shield.kind else {"shield"}
    sections = {k: v for k, v in task.to_json().items() if isinstance(v, dict) and k not in unused}
    sections["parts"] = {name: spelled(part) for name, part in sections["parts"].items()}
    settings = dotted(sections) | ({"automata": task.own_automata} if task.own_automata else {})
    settings.pop("parameters.model", None)  # a model counts by its fingerprint, not by its place
    settings.pop("parameters.loop_bound", None)  # it can stop a run, but change none
    if settings.get("parameters.flat_views") is False:  # so earlier runs keep their folders' names
        del settings["parameters.flat_views"]
    if machines := settings[f"game.{MACHINE}"]:
        settings[f"game.{MACHINE}"] = storage.fingerprint(machines)[:8]
    if learner_in(algorithm) and "pr2_advantage" in algorithm_named(algorithm).ignores():
        settings.pop("ppo.pr2_advantage", None)
    settings |= {f"seats.{seat.pattern}": _identity_of(seat) for seat in task.seats}
    if settings.get("training.init_from"):  # it counts by its parameters, not by its place
        settings["training.init_from"] = task.source_identity
    settings["shield.backup"] = tuple(own and own.identity for own in task.shield.backup)
    general = {"env": task.env_name, "env_version": env_version, "algorithm": algorithm}
    return general | {"seeds": tuple(seeds)} | without_unused_additions(settings)


def _identity_of(seat: Seat) -> str:
    if not seat.algorithm:
        return " or ".join(member.identity for member in seat.pool)
    stored = seat.to_json()
    settings = without_unused_additions(dotted(stored["learning"])), stored["parts"]
    return f"{seat.label}#{storage.fingerprint(settings)[:8]}"


def default_folder(
    task: Task, algorithm: str, seeds: Sequence[int], root: Path = Path("exports")
) -> Path:
    """It is named after the settings as they were asked for, before any "auto" is settled.

    If that folder holds a run with other rules or parts, or one in which the user chose what is
    now left open, the name gets the next number.
    """
    version = task.parameters.version
    name = storage.fingerprint(identity(task, algorithm, seeds, version))[:12]
    rules = functools.cache(lambda: Fingerprint.of(task.parameters))

    def suits(folder: Path) -> bool:
        try:
            begun = read_plan(folder)
        except UserError:  # it is free, or whoever opens it will say what is wrong with it
            return True
        if begun.rules and not rules().matches(begun.rules):
            return False
        kept = begun.continued_by(task)
        parts = begun.parts and parts_fingerprint(kept, algorithm, begun.game)
        is_same = identity(kept, algorithm, seeds, version) == begun.identity
        return is_same and (not parts or parts.matches(begun.parts))

    kind = re.sub(r".*[:.]|#.*", "", algorithm)  # of a user's learner, the class
    return next(filter(suits, (root / task.name / kind / own for own in numbered(name))))


def numbered(name: str) -> Iterator[str]:
    """The name, then `name-2`, `name-3` and so on, for a caller that seeks a free one."""
    return (f"{name}-{number}" if number > 1 else name for number in itertools.count(1))


def parts_fingerprint(
    task: Task, algorithm: str, game: Game, training: bool = True
) -> Fingerprint | None:
    """The fingerprint of the user's network, optimiser, shaping and learner, if there are any."""
    parts = task.parts.loaded("network", *["optimizer", "shaping"] * training)
    parts |= {"learner": own} if (own := algorithm_named(algorithm).own) else {}
    for seat in (seat for seat in task.seats if seat.algorithm):
        theirs = seat.parts.loaded("network", *["optimizer"] * training)
        theirs["learner"] = algorithm_named(str(seat.algorithm)).own
        parts |= {f"{role} of {seat.pattern}": part for role, part in theirs.items() if part}
    if not parts:
        return None
    if training:
        forget_programs()  # which would hide a change to a constant that a part reads
    learner = task.make_learner(algorithm, game)

    key = abstract_key()
    params, state = jax.eval_shape(lambda key: (learner.init(key).params, game.start(key)), key)
    calls: dict[str, Call] = {POLICY: (learner.act, (params, state, key))}
    if training:
        calls[TRAINING] = (lambda key: learner.update(learner.init(key))), (key,)
    return Fingerprint.of_parts(parts, calls)


def is_finished(folder: Path) -> bool:
    return (folder / REPORT).is_file()


@dataclass(frozen=True, repr=False, eq=False)
class RunPlan:
    """What a run is to be. The manifest in its folder holds that."""

    path: Path
    task: Task
    algorithm: str
    seeds: tuple[int, ...]
    game: Game
    env_version: int
    env_steps: int  # per seed
    batch_growth: int = 1  # by which an accelerator enlarged the task's batch
    rules: Fingerprint | None = None  # format 1 has none
    parts: Fingerprint | None = None  # if any is the user's
    format: int = FORMAT  # of the folder that it was read from
    earlier_steps: tuple[int, ...] = ()  # its budgets before it was given more steps
    not_carried_over: tuple[str, ...] = ()  # from the run that it started from
    warm_start: Callable[[PyTree, Sequence[int]], PyTree] | None = None  # of its seeds' states

    @property
    def identity(self) -> dict[str, Any]:
        own = identity(self.task, self.algorithm, self.seeds, self.env_version)
        return own | ({"extended_from": self.earlier_steps} if self.earlier_steps else {})

    @cached_property
    def learner(self) -> Learner:
        first = (*self.earlier_steps, self.env_steps)[0]
        task = self.task.with_settings("training", steps=first)
        learner = task.make_learner(self.algorithm, self.game)
        if not self.earlier_steps:
            return learner
        budget = learner.budget.extended_to(self.env_steps)
        return dataclasses.replace(learner, steps=self.env_steps, given_budget=budget)

    def policy(self, params: PyTree | Strategy, agent: int) -> Policy:
        """An agent's policy from one seed's parameters. It keeps this run's observation."""
        if isinstance(params, Strategy):
            return params.policy(self.game, agent)
        policy = self.learner.policy(params, agent)
        return policy if agent in self.task.frozen else dataclasses.replace(policy, game=self.game)

    @property
    def results(self) -> Path:
        """The folder with its results, which move if the run is given more steps."""
        earlier = self.path / EARLIER / str(self.env_steps)
        return earlier if earlier.is_dir() and not self.is_latest else self.path

    @property
    def is_latest(self) -> bool:
        return storage.read_json(self.path / MANIFEST)["env_steps"] == self.env_steps

    def continued_by(self, task: Task) -> Task:
        """That task with the settings that this run keeps, and with the defaults that guidance
        brings if this run is guided."""
        kept = task.continuing(self.task)
        if learner_in(self.algorithm) and kept.learner_settings(self.algorithm).is_guided:
            guided = task.with_learner_settings(self.algorithm, guidance="on")
            return guided.settled(self.algorithm, self.game).continuing(self.task)
        return kept

    def with_growth(self, growth: int) -> "RunPlan":
        task = self.task.with_batch_times(growth / self.batch_growth, self.algorithm)
        return dataclasses.replace(self, task=task, batch_growth=growth)

    @property
    def shield(self) -> Shield | None:
        return self.game.shield if isinstance(self.game.shield, Shield) else None

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def steps_saved(self) -> int:
        return max(self.checkpoints.steps(), default=0)

    @property
    def is_trained(self) -> bool:
        return self.env_steps in self.checkpoints.steps() or (self.path / STRATEGY).is_file()

    @property
    def is_finished(self) -> bool:
        return is_finished(self.results) and (not self.earlier_steps or self.is_trained)

    @property
    def has_its_policy_code(self) -> bool:
        now = parts_fingerprint(self.task, self.algorithm, self.game, training=False)
        return now is None or now.matches(self.parts)


def read_plan(folder: Path, name: str = MANIFEST) -> RunPlan:
    """A manifest with another `name` is a copy, which lies among some run's frozen policies."""
    if name == MANIFEST and not (folder / MANIFEST).is_file():
        inside = sorted(folder.glob(f"*/{MANIFEST}")) if folder.is_dir() else []
        hint = f" Did you mean '{inside[0].parent}'?" if inside else ""
        raise UserError(f"'{folder}' is not a run folder: it has no {MANIFEST}.{hint}")
    manifest = storage.read_json(folder / name)
    with storage.reading(folder / name), as_stored():
        check_format(manifest["format"], FORMAT)
        if manifest["format"] < FORMAT:
            manifest = _migrated(manifest)
        if manifest["task"]["env_name"] == MODEL_ENV:  # the original file may be gone or changed
            manifest["task"]["parameters"]["model"] = str(folder / MODEL)
        read_tables(manifest)
        task = Task.from_json(manifest["task"], learner_in(manifest["algorithm"]))
        task = _with_frozen(task, folder / FROZEN if name == MANIFEST else folder.parent)
        # The policies know the stored numbering of monitor states, so nothing is recompiled.
        stored: dict[str, Any] = {
            name: tuple(map(automaton_from_json, manifest.get(name, ()))) for name in _AUTOMATA
        }
        if task.shield.kind not in (None, "backup"):
            with storage.reading(folder / SHIELD):
                fields = storage.read_json(folder / SHIELD)
                stored["shield"] = _own_shield(Shield.from_json(fields, task.parameters), task)
        return RunPlan(
            folder,
            task,
            manifest["algorithm"],
            tuple(manifest["seeds"]),
            task.make_game(**stored),
            manifest["env_version"],
            manifest["env_steps"],
            manifest["batch_growth"],
            Fingerprint.from_json(manifest.get("rules"), task.parameters),
            Fingerprint.from_json(manifest.get("parts"), task.parameters),
            manifest["format"],
            tuple(manifest.get("earlier_steps", ())),
            tuple(manifest.get("not_carried_over", ())),
        )


def _with_frozen(task: Task, root: Path) -> Task:
    seats = (
        dataclasses.replace(seat, pool=tuple(read_frozen(x, root, read_plan) for x in seat.pool))
        for seat in task.seats
    )
    backup = tuple(own and read_frozen(own, root, read_plan) for own in task.shield.backup)
    return dataclasses.replace(task, seats=tuple(seats)).with_settings("shield", backup=backup)


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest of an earlier format, with what it lacks. Those do not say what was chosen."""
    task = {"chosen": [], "own_automata": None, **manifest["task"]}
    for title, table in task.items():
        if isinstance(table, dict):
            task[title] = in_section(title, ADDED_SETTINGS) | table
    # An environment whose parameters have changed since then says what the stored ones mean now.
    if migrated := getattr(kind := environment_class(task["env_name"]), "_migrated", None):
        task["parameters"] |= migrated(from_mapping(kind, task["parameters"]))
    return {"batch_growth": 1, **manifest, "task": task}


def _own_shield(shield: Shield, task: Task) -> Shield:
    shield.check_fits(task.parameters, safety_formulas(task.objective.safety, task.parameters))
    if shield.kind != task.shield.kind:
        raise UserError(f"it is a {shield.kind} shield, and the run's is {task.shield.kind}.")
    if shield.risk > task.shield.risk:
        raise UserError(
            f"it allows a risk of {shield.risk:g}, and the run's is {task.shield.risk:g}."
        )
    return shield


def write_plan(plan: RunPlan, name: str = MANIFEST) -> None:
    packages = ("jaxmarl-ltl", "jax", "flax", "optax", "orbax-checkpoint")
    device, objective = devices()[0], plan.task.objective
    manifest = {
        "format": FORMAT,
        "task": plan.task.to_json(),
        "algorithm": plan.algorithm,
        "seeds": plan.seeds,
        "env_version": plan.env_version,
        "rules": plan.rules and dataclasses.asdict(plan.rules),
        "parts": plan.parts and dataclasses.asdict(plan.parts),
        "env_steps": plan.env_steps,
        "batch_growth": plan.batch_growth,
        "earlier_steps": plan.earlier_steps,
        "not_carried_over": plan.not_carried_over,
        **{name: list(map(dataclasses.asdict, getattr(plan.game, name))) for name in _AUTOMATA},
        **tables_to_json([*objective.formula, *objective.safety, *objective.constraints]),
        "versions": {"python": platform.python_version()}
        | {package: importlib.metadata.version(package) for package in packages},
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": len(devices()),
        },
    }
    if isinstance(plan.game.env, ModelEnv):
        storage.write_bytes(plan.path / MODEL, archive.as_bytes(plan.game.env.explicit))
    if shield := plan.shield:
        storage.write_json(plan.path / SHIELD, shield.to_json(), indent=None)
    for seat in plan.task.seats if name == MANIFEST else ():
        for member in seat.pool:
            write_frozen(member, seat.agents, plan.path / FROZEN, write_plan)
    root = plan.path / FROZEN if name == MANIFEST else plan.path.parent
    for own in filter(None, plan.task.shield.backup):  # even a copy needs them to make its game
        write_frozen(own, range(plan.game.num_agents), root, write_plan)
    storage.write_json(plan.path / name, manifest)
