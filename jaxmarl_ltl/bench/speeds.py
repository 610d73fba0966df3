"""A task's speed at each stage, from its dynamics alone to whole training, beside the peers'."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxmarl_ltl._core.platforms import on_accelerator
from jaxmarl_ltl.bench.programs import Products, Program, Speed, Stepping, Training, measure
from jaxmarl_ltl.bench.workloads import (
    Workload,
    env_workload,
    game_workload,
    jaxmarl_workload,
    jumanji_workload,
    yardstick_workload,
)
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.runs.batches import growth_for_device
from jaxmarl_ltl.tasks.layers import overridden
from jaxmarl_ltl.tasks.task import Task

STEPPING = ("dynamics", "monitored", "shielded", "jumanji", "jaxmarl")
SPREAD = "spread"  # a stage with a game of its own
STAGES = (*STEPPING, "ippo", "iql", "nashq")
YARDSTICK = "JaxMARL coin_game"
_PEAK = "dense products"
USUAL_ENVS = 1024  # the yardstick's always, so that it is one unit for every size
# Territory's default task has two players, but its peers are measured with four.
DEFAULT_TASKS = [{"territory": "territory/claim_4"}.get(name, name) for name in ENVIRONMENTS]
# Jumanji has no fixed boards, so by default these are measured too, as the like of its own.
LIKE_JUMANJI: dict[str, dict[str, Any]] = {
    "foraging": {"layout": "random", "field_size": 8},
    "connector": {"generator": "uniform"},
    "rware": {"benchmark": "none"},
}

TaskFor = Callable[[str | None], Task]
"""A task as an algorithm, or none, would have it."""


@dataclass(frozen=True)
class Measurement:
    """`speed` is None if the stage was refused, and `refusal` then says why."""

    name: str
    stage: str
    agents: int
    observation: str | None
    speed: Speed | None
    yardsticks: float | None = None
    share_of_peak: float | None = None  # a training's dense products, of the most that are possible
    refusal: str | None = None

    def to_json(self) -> dict[str, Any]:
        return as_row(self, "speed", Speed)


def as_row(stage: Any, field: str, kind: Any) -> dict[str, Any]:
    """With the fields of its result, a `kind`, beside its own. After a refusal those are None."""
    fields = dataclasses.asdict(stage)
    blank = dict.fromkeys(own.name for own in dataclasses.fields(kind))
    return (fields.pop(field) or blank) | fields


def stage_name(name: str) -> str:
    return resolve_name("stage", name, [*STEPPING, SPREAD, *ALGORITHMS])


def basis() -> str:
    """CPU-seconds resist a busy machine, but say nothing about work done on an accelerator."""
    return "steps_per_second" if on_accelerator() else "steps_per_cpu_second"


@dataclass(frozen=True)
class Stopwatch:
    """Times a task's stages in turns with the yardstick, which is compiled once."""

    seconds: float
    repeats: int

    @cached_property
    def yardstick(self) -> Program | None:
        workload = yardstick_workload()
        return Stepping(workload, USUAL_ENVS) if workload else None

    @cached_property
    def peak(self) -> Program:
        return Products()

    def programs(
        self, task_for: TaskFor, stages: Sequence[str], envs: int | None
    ) -> dict[str, Program | str]:
        """Each stage that applies, compiled, or the reason why it cannot be.

        Without `envs`, training has the batch that `run` would give it.
        """
        found: dict[str, Program | str] = {}
        for stage in stages:
            try:
                if program := _program(task_for, stage, envs):
                    found[stage] = program
            except UserError as error:
                found[stage] = str(error)
        return found

    def measure(
        self, name: str, agents: int, observation: str | None, programs: dict[str, Program | str]
    ) -> Iterator[Measurement]:
        """The stages in order, and then the yardstick as it was beside them."""
        timed = {stage: p for stage, p in programs.items() if isinstance(p, Program)}
        timed |= {_PEAK: self.peak} if any(p.flops_per_step for p in timed.values()) else {}
        timed |= {YARDSTICK: self.yardstick} if self.yardstick and timed else {}
        speeds = measure(timed, self.seconds, self.repeats)
        rates = {stage: getattr(speed, basis()) for stage, speed in speeds.items()}
        flops = {stage: rates[stage] * (p.flops_per_step or 0) for stage, p in timed.items()}
        for stage, program in programs.items():
            about = name, stage, agents, observation
            if isinstance(program, str):
                yield Measurement(*about, speed=None, refusal=program)
                continue
            ratio = rates[stage] / rates[YARDSTICK] if YARDSTICK in rates else None
            share = flops[stage] / flops[_PEAK] if flops[stage] else None
            yield Measurement(*about, speeds[stage], ratio, share)
        if YARDSTICK in speeds:
            yield Measurement(name, YARDSTICK, 2, None, speeds[YARDSTICK], 1.0)


def workload_of(task: Task, stage: str) -> Workload | None:
    """What one of the `STEPPING` stages steps, if it applies."""
    if stage == "dynamics":
        return env_workload(task.parameters)
    if stage == "jaxmarl":
        return jaxmarl_workload(task.parameters)
    if stage == "jumanji":
        return jumanji_workload(task.env_name, task.parameters)
    if stage == "shielded" and not task.objective.safety:
        return None
    kind = (task.shield.kind or "contract") if stage == "shielded" else None
    game = dataclasses.replace(task, shield=dataclasses.replace(task.shield, kind=kind)).make_game()
    return game_workload(game)


def learner_of(task: Task, algorithm: str, envs: int | None) -> Learner:
    game = task.make_game()
    if envs is None:  # the batch that a long run would have
        endless = overridden(task, {"steps": 2**32}, algorithm).make_learner(algorithm, game)
        task = task.with_batch_times(growth_for_device(task, endless, 1)[0], algorithm)
    else:  # with a budget that does not shrink the batch
        task = overridden(task, {"num_envs": envs, "steps": envs * 2**20}, algorithm)
    return task.make_learner(algorithm, game)


def _program(task_for: TaskFor, stage: str, envs: int | None) -> Program | None:
    if stage not in STEPPING:
        return Training(learner_of(task_for(stage), stage, envs))
    workload = workload_of(task_for(None), stage)
    return Stepping(workload, envs or USUAL_ENVS) if workload else None
