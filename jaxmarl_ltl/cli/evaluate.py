"""`jaxmarl-ltl evaluate`."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import tyro

from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.evaluation import evaluate_policies
from jaxmarl_ltl.experiments import evaluate, load_run
from jaxmarl_ltl.games import uniform_policy


@dataclass(frozen=True)
class Evaluate(TaskOptions):
    """Measure saved runs again, or measure random play on a task."""

    runs: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="RUN")] = ()
    """Run folders, or with --policy, tasks."""

    _: KW_ONLY

    policy: Annotated[str | None, tyro.conf.arg(metavar="uniform")] = None
    """Measure uniform random play. Only then do --preset, --formula and --set apply."""

    episodes: Number = None
    """How many episodes, in place of the task's number."""

    seed: Number = 0
    """Chooses the episodes. A run's stored result used 0."""

    bound: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """clopper_pearson or hoeffding, in place of the task's."""

    def __call__(self) -> None:
        if not self.runs:
            raise UserError("Name a run folder, or a task together with `--policy uniform`.")
        results = self._saved_runs() if self.policy is None else self._uniform_play(self.policy)
        if self.json:
            display.print_json({"runs": results})

    def _saved_runs(self) -> list[dict[str, Any]]:
        if self.preset or self.formula or self.set:
            raise UserError(
                "A saved run keeps its own task, so --preset, --formula and --set need --policy."
            )
        given: dict[str, Any] = {"seed": self.seed, "bound": self.bound}
        results = []
        for run in [load_run(path) for path in self.runs]:  # a bad path fails before any work
            evaluation = evaluate(run, self.episodes, **given)
            results.append(display.run_json(run, evaluation))
            if not self.json:
                print(f"{run.path}\n{display.describe_run(run)}")
                display.print_evaluation(evaluation)
                print()
        return results

    def _uniform_play(self, policy: str) -> list[dict[str, Any]]:
        resolve_name("policy", policy, ["uniform"])
        tasks = [self.load(name, episodes=self.episodes, bound=self.bound) for name in self.runs]
        results = []
        for task, game in [(task, task.make_game()) for task in tasks]:
            settings = dataclasses.asdict(task.evaluation)
            profile = [uniform_policy()] * game.num_agents
            [result] = evaluate_policies(game, [profile], seed=self.seed, **settings)
            results.append(
                {"task": task.name, "policy": "uniform", **settings, "seeds": [result.to_json()]}
            )
            if not self.json:
                print(f"{task.name}: uniform random play")
                display.print_objectives(result)
                header = ["agent", "satisfaction", "interval", "threshold", "certified"]
                display.print_table(header, display.agent_rows(result))
                print()
        return results
