"""`jaxmarl-ltl list`."""

from dataclasses import dataclass

from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Output
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.experiments.task_files import read_task_file, shipped_tasks
from jaxmarl_ltl.learners.algorithms import ALGORITHMS


@dataclass(frozen=True)
class ListNames(Output):
    """Show the environments, tasks and algorithms."""

    def __call__(self) -> None:
        files = {name: read_task_file(path) for name, path in shipped_tasks().items()}
        if self.json:
            aliases = {alias: name for name, file in files.items() for alias in file.aliases}
            names = {"envs": [*ENVIRONMENTS], "tasks": [*files], "algorithms": [*ALGORITHMS]}
            display.print_json({**names, "aliases": aliases})
            return
        default = {f.env_name: name for name, f in files.items() if f.env_name in f.aliases}
        display.print_table(
            ["environment", "default task"], [(e, default[e]) for e in ENVIRONMENTS]
        )
        print()
        display.print_table(["task", "objective"], [(k, f.description) for k, f in files.items()])
        print()
        display.print_table(["algorithm", ""], [(k, a.summary) for k, a in ALGORITHMS.items()])
