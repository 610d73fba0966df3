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
from jaxmarl_ltl.experiments.peers import jumanji_workload

# Territory's default task has two players, but its peers are measured with four.
_DEFAULT_TASKS = [{"territory": "territory/claim_4"}.get(name, name) for name in ENVIRONMENTS]
# Jumanji has no fixed boards, so by default these are measured too, as the like of its own.
_LIKE_JUMANJI: dict[str, dict[str, Any]] = {
    "foraging": {"layout": "random", "field_size": 8},
    "connector": {"generator": "uniform"},
    "rware": {"benchmark": "none"},
}
_COLUMNS = {  # title and format, by JSON key
    "name": ("name", ""),
    "agents": ("agents", ""),
    "observation": ("observation", ""),
    "steps_per_second": ("steps/s", ",.0f"),
    "steps_per_cpu_second": ("steps/CPU-s", ",.0f"),
    "compile_seconds": ("compile s", ".1f"),
    "yardsticks": ("yardsticks", ".2f"),
    "times_peer": ("× Jumanji", ".1f"),
}


@dataclass(frozen=True)
class Bench(TaskOptions):
    """Measure steps per second, with monitors, auto-reset and observations.

    Speeds are also given in yardsticks: multiples of JaxMARL's coin_game in the same run.
    Foraging, Connector and RWARE stand beside Jumanji's, with the same grid and team.
    """

    tasks: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="TASK")] = ()
    """The tasks to measure. By default, one for each environment."""

    _: KW_ONLY

    envs: Number = 1024
    """Parallel environments."""

    steps: Number = 256
    """Steps of each environment in one timing."""

    repeats: Number = 15
    """Timings to take the median of."""

    def __call__(self) -> None:
        sizes = {k: convert(k, getattr(self, k), Count) for k in ("envs", "steps", "repeats")}
        tasks = {task.name: task for task in map(self.load, self.tasks or _DEFAULT_TASKS)}
        for name, changes in () if self.tasks else _LIKE_JUMANJI.items():
            title = f"{name} {' '.join(f'{key}={value}' for key, value in changes.items())}"
            tasks[title] = self.load(name, **changes)
        workloads = {name: game_workload(task.make_game()) for name, task in tasks.items()}
        peers = {}
        for name, task in tasks.items():
            if peer := jumanji_workload(task.env_name, task.parameters):
                peers[name] = f"Jumanji as {name}"
                workloads[peers[name]] = peer
        if yardstick := yardstick_workload():
            workloads[YARDSTICK] = yardstick
        else:
            print("No yardstick: `pip install jaxmarl==0.2.0` to get one.", file=sys.stderr)
        print(f"Compiling and timing {', '.join(workloads)}", file=sys.stderr)
        speeds = measure(workloads, **sizes)

        device = jax.devices()[0]
        # CPU-seconds resist a busy machine, but say nothing about work done on an accelerator.
        basis = "steps_per_cpu_second" if device.platform == "cpu" else "steps_per_second"
        rows = {
            name: {
                "name": name,
                "agents": workloads[name].num_agents,
                "observation": None,
                **dataclasses.asdict(speed),
                "yardsticks": None,
                "times_peer": None,
            }
            for name, speed in speeds.items()
        }
        for name, row in rows.items():
            if name in tasks:
                row["observation"] = tasks[name].observation
            if name in peers:
                row["times_peer"] = row[basis] / rows[peers[name]][basis]
            if yardstick:
                row["yardsticks"] = row[basis] / rows[YARDSTICK][basis]

        if self.json:
            setup = {"device": device.device_kind, "jax": jax.__version__, "basis": basis}
            display.print_json(setup | sizes | {"results": list(rows.values())})
        else:
            print(
                f"{sizes['envs']:,} environments on {device.device_kind}, JAX {jax.__version__}\n"
            )
            display.print_table(
                [title for title, _ in _COLUMNS.values()], map(_cells, rows.values())
            )


def _cells(row: dict[str, Any]) -> list[str]:
    return ["-" if row[k] is None else format(row[k], style) for k, (_, style) in _COLUMNS.items()]
