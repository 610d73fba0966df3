"""`jaxmarl-ltl compare`."""

import dataclasses
import sys
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import tyro

from jaxmarl_ltl.bench.programs import Stepping, measure
from jaxmarl_ltl.bench.workloads import game_workload
from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions
from jaxmarl_ltl.reference.comparison import compare, has_twin

_BATCH = 256


@dataclass(frozen=True)
class Compare(TaskOptions):
    """Step a game beside its plain-Python reference, and report the first difference.

    Both get the same start, actions and noise. A safety environment has no such reference, so its
    monitors are checked against the direct semantics. The exit status is 1 if they differ.
    """

    task: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="TASK")]
    """A task id, an environment (for its default task) or a TOML file. See `list`."""

    _: KW_ONLY

    steps: Number = 20_000
    """How many steps to compare."""

    seed: Number = 0
    """Chooses the episodes."""

    def __call__(self) -> int:
        task = self.load(self.task)
        game = task.make_game()
        result = compare(game, self.steps, seed=self.seed)
        fast, ratio, twin = None, None, has_twin(game.env)
        if twin and (slow := result.reference_steps_per_second):
            print(f"Compared. Timing the fast game in {_BATCH} environments.", file=sys.stderr)
            [speed] = measure({"": Stepping(game_workload(game), _BATCH)}, 0.05, 3).values()
            fast, ratio = speed.steps_per_second, speed.steps_per_second / slow

        if self.json:
            summary: dict[str, Any] = {"task": task.name, "observation": task.observation}
            summary["scope"] = "rules and monitors" if twin else "monitors"
            summary |= {"mismatches": len(result.differences), **dataclasses.asdict(result)}
            display.print_json(summary | {"fast_steps_per_second": fast, "speed_ratio": ratio})
            return int(bool(result.differences))

        observation = f", {task.observation} observation" if task.observation else ""
        unsafe = f", {result.violations:,} of them unsafe" if game.safety else ""
        print(
            f"{task.name}{observation}: compared {result.steps:,} steps in {result.episodes:,} "
            f"episodes{unsafe}."
        )
        for difference in result.differences:
            print(f"Difference in {difference}.")
        if not result.differences:
            checked = "state, observation, label, reward, ending or verdict"
            print(f"No difference in {checked if twin else 'the monitors'}.")
            watched = {atom for a in (*game.automata, *game.safety_automata) for atom in a.atoms}
            unseen = [a for a, n in result.atom_counts.items() if not n and (twin or a in watched)]
            print(f"Atoms that were never true: {', '.join(unseen) or 'none'}.")
        if ratio:
            print(f"Steps a second: {fast:,.0f} against {slow:,.0f}, a ratio of {ratio:,.0f}.")
        return int(bool(result.differences))
