"""Every algorithm on two games that can be solved, as a Markdown table.

python scripts/bench_algorithms.py --out exports/algorithms

Runs are kept in `--out`, so an interrupted benchmark goes on where it stopped.
"""

import statistics
from pathlib import Path

import tyro

import jaxmarl_ltl as jl

FAMILIES = ("ippo", "pr2_ippo", "iql", "pr2_iql", "nashq")
ALGORITHMS = tuple(form.format(f) for f in FAMILIES for form in ("{}", "{}_cer", "hc_{}"))


def main(
    out: Path = Path("exports/algorithms"),
    tasks: tuple[str, ...] = ("stag_hunt", "coins"),
    seeds: tuple[int, ...] = (3, 3),
    algorithms: tuple[str, ...] = ALGORITHMS,
    steps: int | None = None,
) -> None:
    """Train with each task's defaults. `seeds` has a count per task."""
    budget = {} if steps is None else {"steps": steps}
    columns = "Task", "Algorithm", "Satisfaction", "Seeds at 0.95", "Steps", "Compile s", "Train s"
    print(row(columns), row(["---"] * len(columns)), sep="\n")
    for task, count in zip(tasks, seeds, strict=True):
        for algorithm in algorithms:
            folder = out / task / algorithm
            run = jl.train(task, algorithm, seeds=count, out=folder, resume=True, **budget)
            results = [result.satisfaction for result in run.evaluation.seeds.values()]
            means = ", ".join(f"{statistics.fmean(x):.3f}" for x in zip(*results, strict=True))
            solved = f"{sum(min(result) >= 0.95 for result in results)} of {count}"
            seconds = [f"{run.seconds[stage]:.0f}" for stage in ("compile", "train")]
            print(row([task, algorithm, means, solved, f"{run.env_steps:,}", *seconds]), flush=True)


def row(cells) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    tyro.cli(main)
