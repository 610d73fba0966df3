"""Run folders: what they hold, and reopening them."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxmarl_ltl._batching import take
from jaxmarl_ltl._devices import devices
from jaxmarl_ltl.envs.fingerprints import Fingerprint
from jaxmarl_ltl.errors import UserError, check_format, located
from jaxmarl_ltl.evaluation.satisfaction import EvaluationSettings
from jaxmarl_ltl.experiments import curves, storage
from jaxmarl_ltl.experiments.checkpoints import Checkpoints
from jaxmarl_ltl.experiments.own_envs import MODEL_ENV
from jaxmarl_ltl.experiments.report import Evaluation
from jaxmarl_ltl.experiments.task import Task, unused_sections
from jaxmarl_ltl.games import Game, Policy
from jaxmarl_ltl.games.safety import safety_formulas
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.learners.loop import point_steps
from jaxmarl_ltl.logic.automaton import automaton_from_json
from jaxmarl_ltl.models import ModelEnv
from jaxmarl_ltl.models.formats import archive
from jaxmarl_ltl.shields import Shield

FORMAT = 2
MANIFEST = "run.json"
MODEL = "model.npz"
SHIELD = "shield.json"
CURVES = "curves.csv"
TIMINGS = "timings.json"
TRACE = "trace"
_REPORT = "satisfaction_report.json"
_AUTOMATA = ("automata", "safety_automata")


@dataclass(frozen=True, repr=False, eq=False)
class Run:
    """One algorithm on one task, for several seeds. Results are read from the folder on demand."""

    path: Path
    task: Task
    algorithm: str
    seeds: tuple[int, ...]
    game: Game
    env_version: int
    env_steps: int  # per seed
    batch_growth: int = 1  # by which an accelerator enlarged the task's batch
    rules: Fingerprint | None = None  # format 1 has none

    def __repr__(self) -> str:
        return f"Run({self.task.name}, {self.algorithm}, seeds={self.seeds}, path='{self.path}')"

    def facts(self) -> dict[str, Any]:
        """What every report on the run begins with."""
        return {
            "task": self.task.name,
            "preset": self.task.preset,
            "observation": self.task.observation,
            "reward_mode": self.task.game.reward_mode,
            "exploring_starts": self.task.training.exploring_starts,
            "algorithm": self.algorithm,
            "path": str(self.path),
            "env_steps": self.env_steps,
            "shield": self.shield and self.shield.summary(),
        }

    def policy(
        self, seed: int | None = None, agent: int | str = 0, checkpoint: int | None = None
    ) -> Policy:
        """The policy of an agent, given by number or name. It keeps this run's observation.

        By default it is the first seed's, at the end. `checkpoint` is one of `checkpoint_steps`.
        """
        if seed is not None and seed not in self.seeds:
            raise UserError(f"The run has no seed {seed}; its seeds are {list(self.seeds)}.")
        if checkpoint not in (None, self.env_steps) and checkpoint not in self.checkpoint_steps:
            raise UserError(
                f"The run has checkpoints at {self.checkpoint_steps}, not {checkpoint}."
            )
        stored = _parameters(self, int(checkpoint or self.env_steps))
        params = take(stored, 0 if seed is None else self.seeds.index(seed))
        policy = self.learner.policy(params, self.game.agent_index(agent))
        return dataclasses.replace(policy, game=self.game)

    def profile(self, seed: int | None = None, checkpoint: int | None = None) -> list[Policy]:
        """Every agent's policy from one seed."""
        return [self.policy(seed, agent, checkpoint) for agent in range(self.game.num_agents)]

    def measure(self, settings: EvaluationSettings, seed: int = 0) -> Evaluation:
        profiles, violations = {s: self.profile(s) for s in self.seeds}, self.training_violations()
        evaluation = Evaluation.measure(self.game, profiles, settings, violations, seed)
        return evaluation.with_limit(self.game, self.cost_limit)

    def training_violations(self, env_steps: int | None = None) -> dict[int, int]:
        """By seed, up to the curve's last point at a checkpoint, by default the final one.

        A checkpoint of format 1 lacks them. They then come from the curves, if those are whole.
        """
        steps = env_steps or self.env_steps
        if not self.game.safety:
            return {}
        if (counts := self.checkpoints.violations(steps)) is None:
            points = [own for own in point_steps(self.learner.budget) if own <= steps]
            counts = curves.violations(self.path / CURVES, self.seeds, self.game.agents[0], points)
        return dict(zip(self.seeds, counts, strict=False))

    @property
    def cost_limit(self) -> float | None:
        """A constrained learner's."""
        row = ALGORITHMS[self.algorithm]
        constrained = self.game.safety and "cost_limit" not in row.ignores
        return getattr(self.task, row.sections[0]).cost_limit if constrained else None

    @property
    def shield(self) -> Shield | None:
        return self.game.shield if isinstance(self.game.shield, Shield) else None

    @property
    def checkpoint_steps(self) -> list[int]:
        return self.checkpoints.steps()

    def check_rules(self) -> None:
        """Refuse to present play under changed rules as this run's."""
        if self.env_version != self.game.env.version:
            raise UserError(
                f"The run in {self.path} was trained on version {self.env_version} of "
                f"{self.task.env_name}, and the rules are now at version {self.game.env.version}. "
                "To play its policies under the new rules, use evaluate_policies."
            )
        if self.rules and not self.rules.matches(Fingerprint.of(self.game.env)):
            raise UserError(
                f"The rules of {self.task.env_name} have changed since the run in {self.path} was "
                "trained. Train it again, or to play its policies under the new rules, use "
                "evaluate_policies."
            )
        if self.shield:
            with located(self.path / SHIELD):
                self.shield.verify()

    @property
    def evaluation(self) -> Evaluation:
        """The evaluation that followed training."""
        report = storage.read_json(self.path / _REPORT)
        with storage.reading(self.path / _REPORT):
            stored = Evaluation.from_json(report, self.game.specs)
        if self.rules is None and self.checkpoint_steps:  # format 1 miscounted for some names
            recounted = {**stored.training_violations, **self.training_violations()}
            stored = dataclasses.replace(stored, training_violations=recounted)
        return stored.with_limit(self.game, self.cost_limit)

    @property
    def seconds(self) -> dict[str, float]:
        """Wall-clock time to compile, train and evaluate, for all seeds together."""
        return storage.read_json(self.path / TIMINGS)

    @property
    def curves(self) -> np.ndarray:
        """The learning curves as a structured array, with a row per point, seed and agent."""
        return curves.read(self.path / CURVES)

    @cached_property
    def learner(self) -> Learner:
        budget = dataclasses.replace(self.task.training, steps=self.env_steps)
        return dataclasses.replace(self.task, training=budget).make_learner(
            self.algorithm, self.game
        )

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")


@functools.lru_cache(maxsize=1)
def _parameters(run: Run, env_steps: int) -> Any:
    """Seeds and agents share one reading, and any number of runs hold one checkpoint in all."""
    return run.checkpoints.params(env_steps)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder. It needs no task file, and nothing in it is executed."""
    run = read_manifest(Path(path).expanduser().absolute())
    if not is_trained(run):
        raise UserError(
            f"The run in {path} has no final checkpoint: training is still going on, or was "
            "interrupted and can be resumed."
        )
    return run


def read_manifest(folder: Path) -> Run:
    if not (folder / MANIFEST).is_file():
        inside = sorted(folder.glob(f"*/{MANIFEST}")) if folder.is_dir() else []
        hint = f" Did you mean '{inside[0].parent}'?" if inside else ""
        raise UserError(f"'{folder}' is not a run folder: it has no {MANIFEST}.{hint}")
    manifest = storage.read_json(folder / MANIFEST)
    with storage.reading(folder / MANIFEST):
        check_format(manifest["format"], FORMAT)
        if manifest["task"]["env_name"] == MODEL_ENV:  # the original file may be gone or changed
            manifest["task"]["parameters"]["model"] = str(folder / MODEL)
        task = Task.from_json(manifest["task"])
        # The policies know the stored numbering of monitor states, so nothing is recompiled.
        stored: dict[str, Any] = {
            name: tuple(map(automaton_from_json, manifest.get(name, ()))) for name in _AUTOMATA
        }
        if task.shield.kind:
            with storage.reading(folder / SHIELD):
                fields = storage.read_json(folder / SHIELD)
                stored["shield"] = _own_shield(Shield.from_json(fields, task.parameters), task)
        return Run(
            folder,
            task,
            manifest["algorithm"],
            tuple(manifest["seeds"]),
            task.make_game(**stored),
            manifest["env_version"],
            manifest["env_steps"],
            manifest.get("batch_growth", 1),
            _rules(manifest),
        )


def _rules(manifest: dict[str, Any]) -> Fingerprint | None:
    return Fingerprint(**manifest["rules"]) if manifest["format"] > 1 else None


def _own_shield(shield: Shield, task: Task) -> Shield:
    shield.check_fits(task.parameters, safety_formulas(task.objective.safety, task.parameters))
    if shield.kind != task.shield.kind:
        raise UserError(f"it is a {shield.kind} shield, and the run's is {task.shield.kind}.")
    return shield


def identity(task: Task, algorithm: str, seeds: Sequence[int], env_version: int) -> dict[str, Any]:
    """Everything that determines a result, by dotted name."""
    unused = unused_sections(algorithm) | (set() if task.shield.kind else {"shield"})
    sections = {k: v for k, v in task.to_json().items() if isinstance(v, dict) and k not in unused}
    settings = {f"{title}.{k}": v for title, table in sections.items() for k, v in table.items()}
    settings.pop("parameters.model", None)  # a model counts by its fingerprint, not by its place
    general = {"env": task.env_name, "env_version": env_version, "algorithm": algorithm}
    return general | {"seeds": tuple(seeds)} | settings


def default_folder(
    task: Task, algorithm: str, seeds: Sequence[int], root: Path = Path("exports")
) -> Path:
    """Named after the settings. A run of those under other rules gets the next number."""
    name = storage.fingerprint(identity(task, algorithm, seeds, task.parameters.version))[:12]
    rules = functools.cache(lambda: Fingerprint.of(task.parameters))

    def suits(folder: Path) -> bool:
        if not (folder / MANIFEST).is_file():
            return True
        with contextlib.suppress(UserError), storage.reading(folder / MANIFEST):
            stored = _rules(storage.read_json(folder / MANIFEST))
            return stored is None or stored.matches(rules())
        return True  # whoever opens it will say what is wrong

    names = (f"{name}-{number}" if number > 1 else name for number in itertools.count(1))
    return next(filter(suits, (root / task.name / algorithm / own for own in names)))


def steps_saved(run: Run) -> int:
    return max(run.checkpoints.steps(), default=0)


def is_trained(run: Run) -> bool:
    return run.env_steps in run.checkpoints.steps()


def is_finished(run: Run | Path) -> bool:
    return ((run if isinstance(run, Path) else run.path) / _REPORT).is_file()


def write_manifest(run: Run) -> None:
    packages = ("jaxmarl-ltl", "jax", "flax", "optax", "orbax-checkpoint")
    device = devices()[0]
    manifest = {
        "format": FORMAT,
        "task": run.task.to_json(),
        "algorithm": run.algorithm,
        "seeds": run.seeds,
        "env_version": run.env_version,
        "rules": run.rules and dataclasses.asdict(run.rules),
        "env_steps": run.env_steps,
        "batch_growth": run.batch_growth,
        **{name: list(map(dataclasses.asdict, getattr(run.game, name))) for name in _AUTOMATA},
        "versions": {"python": platform.python_version()}
        | {package: importlib.metadata.version(package) for package in packages},
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": len(devices()),
        },
    }
    if isinstance(run.game.env, ModelEnv):
        storage.write_bytes(run.path / MODEL, archive.as_bytes(run.game.env.explicit))
    if shield := run.shield:
        storage.write_json(run.path / SHIELD, shield.to_json(), indent=None)
    storage.write_json(run.path / MANIFEST, manifest)


def write_evaluation(run: Run, evaluation: Evaluation, seconds: float) -> None:
    """The report goes last, since it marks the run as finished."""
    storage.write_json(run.path / TIMINGS, run.seconds | {"evaluate": seconds})
    storage.write_json(run.path / _REPORT, evaluation.to_json())
