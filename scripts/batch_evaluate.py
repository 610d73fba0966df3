"""Many frozen policies on the same episodes, with one row for each profile.

python scripts/batch_evaluate.py runs/a runs/b --formula 'F {agent}_coin_collected'

Without runs, it first trains a short one on Stag Hunt.
"""

from pathlib import Path

import jax.numpy as jnp
import tyro

import jaxmarl_ltl as jl


def first_allowed(params, carry, obs, mask, key):
    """A policy of one's own. It ignores `obs`, but `game=` could choose its encoding."""
    return jnp.argmax(mask), carry


def main(
    runs: tyro.conf.Positional[tuple[Path, ...]] = (),
    formula: str | None = None,
    episodes: int = 2000,
) -> None:
    """Measure every kept checkpoint of every seed, then each seed beside a scripted partner."""
    runs = runs or (
        jl.train("stag_hunt", seeds=2, steps=60_000, checkpoint_steps=20_000, keep=3).path,
    )

    rows = jl.evaluate_runs(runs, all_checkpoints=True, formula=formula, episodes=episodes)
    for row in rows:
        show(f"{row.run.algorithm}, seed {row.seed}, {row.env_steps:,} steps", row.result)

    run = rows[0].run
    partnered = [[jl.Policy(first_allowed), *run.profile(seed)[1:]] for seed in run.seeds]
    results = jl.evaluate_policies(run.game, partnered, episodes=episodes)
    for seed, result in zip(run.seeds, results, strict=True):
        show(f"seed {seed}, with the scripted policy in seat 0", result)


def show(title: str, result) -> None:
    if result.error:
        print(f"{title}: failed: {result.error}")
    elif isinstance(result, jl.Performance):
        print(f"{title}: team return {result.team_return:.3f}, {result.violations} violations")
    else:
        print(f"{title}: satisfaction {result.satisfaction}")


if __name__ == "__main__":
    tyro.cli(main)
