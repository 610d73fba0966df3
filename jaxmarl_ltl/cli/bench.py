"""`jaxmarl-ltl bench`."""

import dataclasses
import sys
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import jax
import tyro

from jaxmarl_ltl._settings import Count, convert
from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.experiments.benchmark import YARDSTICK, game_workload, measure, yardstick_workload


@dataclass(frozen=True)
class Bench(TaskOptions):
    """Measure steps per second, with monitors, auto-reset and observations.

    Speeds are also given in yardsticks: multiples of JaxMARL's coin_game in the same run.
    """

    tasks: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="TASK")] = ()
    """The tasks to measure. By default, each environment's default task."""

    _: KW_ONLY

    envs: Number = 1024
    """Parallel environments."""

    steps: Number = 256
    """Steps of each environment in one timing."""

    repeats: Number = 15
    """Timings to take the median of."""

    def __call__(self) -> None:
        sizes = {k: convert(k, getattr(self, k), Count) for k in ("envs", "steps", "repeats")}
        tasks = {task.name: task for task in map(self.load, self.tasks or ENVIRONMENTS)}
        workloads = {name: game_workload(task.make_game()) for name, task in tasks.items()}
        if yardstick := yardstick_workload():
            workloads[YARDSTICK] = yardstick
        else:
            print("No yardstick: `pip install jaxmarl==0.2.0` to get one.", file=sys.stderr)
        print(f"Compiling and timing {', '.join(workloads)}", file=sys.stderr)
        speeds = measure(workloads, **sizes)

        device = jax.devices()[0]
        # CPU-seconds resist a busy machine, but say nothing about work done on an accelerator.
        basis = "steps_per_cpu_second" if device.platform == "cpu" else "steps_per_second"
        rows: list[dict[str, Any]] = [
            {
                "name": name,
                "observation": display.task_json(tasks[name])["observation"]
                if name in tasks
                else None,
                **dataclasses.asdict(speed),
                "yardsticks": getattr(speed, basis) / getattr(speeds[YARDSTICK], basis)
                if yardstick
                else None,
            }
            for name, speed in speeds.items()
        ]
        if self.json:
            setup = {"device": device.device_kind, "jax": jax.__version__, "basis": basis}
            display.print_json(setup | sizes | {"results": rows})
            return
        print(f"{sizes['envs']:,} environments on {device.device_kind}, JAX {jax.__version__}\n")
        header = ["name", "observation", "steps/s", "steps/CPU-s", "compile s", "yardsticks"]
        styles = ["", "", ",.0f", ",.0f", ".1f", ".2f"]
        display.print_table(
            header,
            [
                [
                    "-" if v is None else format(v, s)
                    for v, s in zip(row.values(), styles, strict=True)
                ]
                for row in rows
            ],
        )
