"""`jaxmarl-ltl compare`."""

import dataclasses
import sys
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import tyro

from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions
from jaxmarl_ltl.experiments.benchmark import game_workload, measure
from jaxmarl_ltl.reference import compare

_BATCH = 256


@dataclass(frozen=True)
class Compare(TaskOptions):
    """Step a game beside its plain-Python reference, and report the first difference.

    Both get the same start, actions and noise. The exit status is 1 if they differ.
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
        print(f"Compared. Timing the fast game in {_BATCH} environments.", file=sys.stderr)
        [speed] = measure({"": game_workload(game)}, envs=_BATCH, steps=64, repeats=3).values()
        fast, slow = speed.steps_per_second, result.reference_steps_per_second
        ratio = fast / slow if slow else None

        if self.json:
            summary: dict[str, Any] = {"task": task.name, "observation": task.observation}
            summary |= {"mismatches": len(result.differences), **dataclasses.asdict(result)}
            display.print_json(summary | {"fast_steps_per_second": fast, "speed_ratio": ratio})
            return int(bool(result.differences))

        print(
            f"{task.name}, {task.observation} observation: compared {result.steps:,} steps in "
            f"{result.episodes:,} episodes."
        )
        for difference in result.differences:
            print(f"Difference in {difference}.")
        if not result.differences:
            print("No difference in state, observation, label, reward, ending or verdict.")
            unseen = [atom for atom, count in result.atom_counts.items() if not count]
            print(f"Atoms that were never true: {', '.join(unseen) or 'none'}.")
        if ratio:
            print(f"Steps a second: {fast:,.0f} against {slow:,.0f}, a ratio of {ratio:,.0f}.")
        return int(bool(result.differences))
