"""`jaxmarl-ltl bench`."""

import functools
import sys
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import tyro

from jaxmarl_ltl._core.devices import on_accelerator, using_devices
from jaxmarl_ltl._core.settings import Between, Count, convert
from jaxmarl_ltl.bench import speeds
from jaxmarl_ltl.bench.programs import Program
from jaxmarl_ltl.bench.speeds import DEFAULT_TASKS, LIKE_JUMANJI, Measurement, Stopwatch, TaskFor
from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions, destination
from jaxmarl_ltl.errors import UserError

_COLUMNS = {  # title and format, by JSON key
    "name": ("task", ""),
    "agents": ("agents", ""),
    "observation": ("observation", ""),
    "stage": ("stage", ""),
    "envs": ("envs", ","),
    "steps_per_second": ("steps/s", ",.0f"),
    "steps_per_cpu_second": ("steps/CPU-s", ",.0f"),
    "yardsticks": ("yardsticks", "#.3g"),
    "compile_seconds": ("compile s", ".1f"),
    "peak_bytes": ("peak bytes", ","),
}


@dataclass(frozen=True)
class Bench(TaskOptions):
    """Measure steps per second, compile time and memory, from dynamics alone to whole training.

    Speeds are also given in yardsticks: multiples of JaxMARL's coin_game in the same run.
    An environment that Jumanji has too stands beside it, with the same grid and team.
    """

    tasks: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="TASK")] = ()
    """The tasks to measure. By default, one for each environment."""

    _: KW_ONLY

    stages: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = speeds.STAGES
    """dynamics, monitored, shielded, jumanji, or any algorithm for its whole training."""

    envs: tuple[Number, ...] = ()
    """Numbers of parallel environments. By default 1,024, and for training the task's own."""

    scaling: bool = False
    """Every power of 4 from 1 to 16,384 environments, or to 262,144 on an accelerator."""

    seconds: Number = 0.2
    """How long one timing lasts."""

    repeats: Number = 9
    """Timings to take the median of."""

    devices: Number = 1
    """How many devices share a training. The other stages use one."""

    plot: Annotated[Path | None, tyro.conf.arg(metavar="FILE.png")] = None
    """Draw speed against the number of environments."""

    profile: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Write a trace of each stage into this folder, for Perfetto or XProf."""

    def __call__(self) -> None:
        seconds = convert("seconds", self.seconds, Annotated[float, Between(1e-4, 600)])
        watch = Stopwatch(seconds, convert("repeats", self.repeats, Count))
        stages, sizes = list(dict.fromkeys(map(speeds.stage_name, self.stages))), self._sizes()
        plot, jobs = self.plot and destination(self.plot, "", ".png"), self._jobs(stages)

        results: list[Measurement] = []
        with using_devices(self.devices):
            if watch.yardstick is None:
                print("No yardstick: `pip install jaxmarl==0.2.0` to get one.", file=sys.stderr)
            for name, (task_for, own_stages) in jobs.items():
                for envs in sizes:
                    print(
                        f"Timing {name}" + f" in {envs} environments" * bool(envs), file=sys.stderr
                    )
                    programs = watch.programs(task_for, own_stages, envs)
                    results += watch.measure(name, task_for(None), programs)
                    self._trace(name, programs)
        self._show(results, watch, plot)

    def _sizes(self) -> list[int | None]:
        if self.scaling and self.envs:
            raise UserError("Give either --scaling or --envs.")
        if self.scaling:
            return [4**power for power in range(10 if on_accelerator() else 8)]
        return [convert("envs", envs, Count) for envs in self.envs] or [None]

    def _jobs(self, stages: list[str]) -> dict[str, tuple[TaskFor, list[str]]]:
        """Each task, by name, with its stages. Mistakes in the settings show now."""
        jobs: dict[str, tuple[TaskFor, list[str]]] = {}
        for task in self.tasks or DEFAULT_TASKS:
            for algorithm in set(stages) - set(speeds.STEPPING):
                self.load(task, algorithm)
            jobs[self.load(task).name] = functools.partial(self.load, task), stages
        for task, changes in LIKE_JUMANJI.items() if "jumanji" in stages and not self.tasks else ():
            title = " ".join([task, *(f"{key}={value}" for key, value in changes.items())])
            jobs[title] = functools.partial(self.load, task, **changes), ["monitored", "jumanji"]
        return jobs

    def _trace(self, name: str, programs: dict[str, Program | str]) -> None:
        for stage, program in programs.items():
            if self.profile and isinstance(program, Program):
                folder = self.profile.expanduser() / name / f"{stage}_{program.envs}"
                with jax.profiler.trace(folder, create_perfetto_trace=True):
                    program.run(rounds=3)

    def _show(self, results: list[Measurement], watch: Stopwatch, plot: Path | None) -> None:
        setup = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
        title, rows = "On {device}, with JAX {jax}".format(**setup), [r.to_json() for r in results]
        if self.json:
            timing = {"basis": speeds.basis(), "seconds": watch.seconds, "repeats": watch.repeats}
            display.print_json(setup | timing | {"results": rows})
        else:
            print(f"{title}\n")
            timed = [_cells(row) for row in rows if not row["refusal"]]
            display.print_table([heading for heading, _ in _COLUMNS.values()], timed)
            for line in {f"{r.name}, {r.stage}: {r.refusal}": 0 for r in results if r.refusal}:
                print(line)
        if plot:
            from jaxmarl_ltl.viz.scaling import scaling_figure  # Matplotlib is slow to import

            scaling_figure(results, speeds.basis(), title).savefig(plot, dpi=110)


def _cells(row: dict[str, Any]) -> list[str]:
    return ["-" if row[k] is None else format(row[k], style) for k, (_, style) in _COLUMNS.items()]
