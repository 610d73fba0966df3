"""How much the deviation search finds, and how near to an equilibrium the learners come.

python scripts/bench_equilibria.py search role_claim convergence

Runs are kept in `--out`, so an interrupted benchmark trains nothing twice.
"""

import itertools
from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import tyro

import jaxmarl_ltl as jl

CAPTURE, CLASSIC, ROLE_CLAIM = "pursuit/capture_2", "pursuit/classic_2", "territory/role_claim_2"
UNIFORM = [jl.uniform_policy()] * 2
LEARNERS = ("ippo_reg", "ippo")
PURSUITS = (CAPTURE, CLASSIC, "pursuit/gap_strategy_2", "pursuit/intruder_coordination_2")
FORWARD = 1
SHORT_RACE = {"steps": 65_536, "episodes": 2000, "selection_episodes": 256}  # for its searches

Part = Literal["search", "role_claim", "convergence"]


def search(out: Path) -> None:
    """The learned figure beside the exact one."""
    trained = jl.train(CAPTURE, out=out / "search", resume=True)
    cases = {
        "stag_hunt, uniform": ("stag_hunt", UNIFORM),
        f"{CAPTURE}, uniform": (CAPTURE, UNIFORM),
        f"{CAPTURE}, ippo": (trained,),
    }
    for name, case in cases.items():
        exact, learned = (jl.nash_conv(*case, method=m).seeds[0] for m in ("exact", "learned"))
        share = learned.nashconv / exact.nashconv
        print(f"{name}: exact {exact.nashconv:.6f}, learned {bounded(learned)}, {share:.0%}")


def role_claim(out: Path, seeds: int) -> None:
    """Walking straight ahead claims a block on the second step, and nothing is faster."""
    fastest = [jl.Policy(lambda params, carry, *_: (jnp.int32(FORWARD), carry))] * 2
    for name, profile in {"uniform": UNIFORM, "fastest claimants": fastest}.items():
        result = jl.nash_conv(ROLE_CLAIM, profile, **SHORT_RACE).seeds[0]
        print(f"{name}: wins {rounded(result.satisfaction)}, NashConv {bounded(result)}")

    run = jl.train(ROLE_CLAIM, seeds=seeds, out=out / "role_claim", resume=True, episodes=1)
    first, second = (f"player_{i}_resource_claimed" for i in range(2))
    endings = [f"!({first} | {second}) U ({first} & {second})", f"G !({first} | {second})"]
    report = jl.nash_conv(run, **SHORT_RACE)
    for row in jl.evaluate_runs([run], formula=endings, episodes=SHORT_RACE["episodes"]):
        result, (ties, no_claim) = report.seeds[row.seed], row.result.satisfaction
        print(
            f"ippo, seed {row.seed}: wins {rounded(result.satisfaction)}, ties {ties:.4f}, "
            f"no claim {no_claim:.4f}, NashConv {bounded(result)}"
        )


def convergence(
    out: Path, seeds: int, tasks: tuple[str, ...], learners: tuple[str, ...], steps: int | None
) -> None:
    """Every learner gets `ippo_reg`'s budget, starts and observation. Every seed trains alone."""
    for task, algorithm in itertools.product(tasks, learners):
        usual = jl.make_learner(task, "ippo_reg")
        budget, share = steps or usual.steps, usual.game.exploring_starts
        for seed in range(seeds):
            folder = out / task / algorithm / f"{budget}_{share}_{seed}"
            how = {"steps": budget, "exploring_starts": share, "resume": True}
            how["all_monitors"] = usual.game.options.all_monitors
            run = jl.train(task, algorithm, seeds=[seed], out=folder, **how)
            result = jl.nash_conv(run, method="exact").seeds[seed]
            print(
                f"{task}, {algorithm}, seed {seed}: NashConv {result.nashconv:.4f}, "
                f"satisfaction {rounded(result.satisfaction)}, {run.env_steps:,} steps, "
                f"exploring starts {share}, {sum(run.seconds.values()):.0f} s",
                flush=True,
            )


def bounded(result: jl.NashConv) -> str:
    return f"{result.nashconv:.4f} (true value in [{result.lower:.4f}, {result.upper:.4f}])"


def rounded(shares) -> str:
    return ", ".join(f"{share:.4f}" for share in shares)


def main(
    parts: tyro.conf.Positional[tuple[Part, ...]] = ("search", "role_claim", "convergence"),
    seeds: int = 5,
    out: Path = Path("exports/equilibria"),
    tasks: tuple[str, ...] = PURSUITS,
    steps: int | None = None,
    learners: tuple[str, ...] = LEARNERS,
) -> None:
    """Trainings otherwise use their task's defaults, and so do searches, except on RoleClaim.

    `tasks`, `learners` and `steps` are those of the part "convergence".
    """
    if "search" in parts:
        search(out)
    if "role_claim" in parts:
        role_claim(out, seeds)
    if "convergence" in parts:
        convergence(out, seeds, tasks, learners, steps)


if __name__ == "__main__":
    tyro.cli(main)
