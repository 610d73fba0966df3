"""Unshielded, Lagrangian, Shielded and Contract learners side by side, as a Markdown table.

python scripts/bench_safe_learning.py --out exports/safe_learning

Every cell has the same seeds, budget and evaluation episodes. Runs are kept in `--out`, so an
interrupted benchmark goes on where it stopped.
"""

import itertools
import statistics
from pathlib import Path

import tyro

import jaxmarl_ltl as jl

TASKS = (
    "flatland",
    "foraging",
    "car_platoon",
    "pressure_plate",
    "connector",
    "rware",
    "cooking_zoo/no_bad_delivery",
)
FORMS = ("{}", "lagrangian_{}", "shielded_{}", "contract_{}")
ALGORITHMS = tuple(form.format(family) for family in ("ippo", "iql") for form in FORMS)
TARGETS = {"flatland": 10.5}  # team returns whose steps are reported
CHECKS = 8


def cells(run: jl.Run, target: float | None) -> list[str]:
    evaluation = run.evaluation
    results = list(evaluation.seeds.values())
    returns = [result.team_return for result in results]
    possible = run.shield and run.shield.best_return
    return [
        f"{statistics.fmean(returns):.2f} ({min(returns):.2f} to {max(returns):.2f})",
        "" if possible is None else f"{possible:.2f}",
        f"{statistics.fmean(evaluation.training_violations.values()):,.0f}",
        f"{statistics.fmean(r.violations / r.episodes for r in results):.1%}",
        f"{statistics.fmean(r.masked_share for r in results):.0%}" if run.shield else "",
        "" if target is None else steps_to(run, target),
    ]


def steps_to(run: jl.Run, target: float) -> str:
    """For each seed, in thousands, the first checkpoint from which it stays at the target."""
    rows = jl.evaluate_runs([run], all_checkpoints=True, episodes=run.task.evaluation.episodes)
    found = []
    for seed in run.seeds:
        latest_first = (row for row in reversed(rows) if row.seed == seed)
        good = list(itertools.takewhile(lambda row: row.result.team_return >= target, latest_first))
        found.append(f"{good[-1].env_steps / 1000:.0f}" if good else "never")
    return ", ".join(found)


def main(
    out: Path = Path("exports/safe_learning"),
    tasks: tuple[str, ...] = TASKS,
    algorithms: tuple[str, ...] = ALGORITHMS,
    seeds: int = 5,
    steps: int = 2**17,
    episodes: int = 256,
) -> None:
    """Apart from the budget, each run has its task's defaults."""
    columns = ["Task", "Algorithm", "Team return", "Best possible", "Violations in training"]
    columns += ["Unsafe at the end", "Masked", "Thousands of steps to the target"]
    print(row(columns), row(["---"] * len(columns)), sep="\n")
    for task, algorithm in itertools.product(tasks, algorithms):
        target = TARGETS.get(task)
        saving = {"checkpoint_steps": max(1, steps // CHECKS), "keep": CHECKS + 1} if target else {}
        budget = {"seeds": seeds, "steps": steps, "episodes": episodes}
        try:
            run = jl.train(
                task, algorithm, out=out / task / algorithm, resume=True, **budget, **saving
            )
            print(row([task, algorithm, *cells(run, target)]), flush=True)
        except jl.UnrealizableError:
            print(row([task, algorithm, "unrealizable", *[""] * (len(columns) - 3)]), flush=True)


def row(cells) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    tyro.cli(main)
