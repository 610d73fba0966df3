"""What the defaults learn on tasks that nobody tuned for, with guidance and without.

python scripts/bench_guidance.py [--file tasks.py] [--algorithms ippo iql] [--guidance auto off]

The file has `TASKS`, which gives each name an environment and a formula. Runs are kept in `--out`,
so an interrupted benchmark goes on where it stopped.
"""

import importlib
import sys
import time
from pathlib import Path

import jax
import tyro

import jaxmarl_ltl as jl
from jaxmarl_ltl.tasks.defaults import GUIDED_DEFAULTS

HELD_OUT = Path(__file__).with_name("held_out_tasks.py")


def main(
    file: Path = HELD_OUT,
    tasks: tuple[str, ...] = (),
    algorithms: tuple[str, ...] = ("ippo", "iql"),
    guidance: tuple[str, ...] = ("auto", "off"),
    seed: int = 0,
    steps: int | None = None,
    episodes: int = 300,
    out: Path = Path("exports/guidance"),
) -> None:
    """Print each agent's satisfaction. Runs without guidance keep the budget that `auto` gives, and
    PPO keeps its settings too. An unguided Q-learner explores for longer, as it needs to."""
    sys.path.insert(0, str(file.parent))
    known = importlib.import_module(file.stem).TASKS
    for algorithm in algorithms:
        for name in tasks or known:
            (env, formula), start = known[name], time.process_time()
            learner = jl.make_learner(env, algorithm, formula=formula)
            tuned = GUIDED_DEFAULTS["ppo"] if isinstance(learner, jl.IPPO) else ()
            alike = {key: getattr(learner.settings, key) for key in tuned}
            alike |= {"steps": steps or learner.steps, "episodes": episodes, "seed": seed}
            for mode in guidance:
                settings = {"guidance": mode, **alike}
                folder = out / name / algorithm / f"{mode}_{seed}"
                run = jl.train(env, algorithm, formula=formula, out=folder, resume=True, **settings)
                result, chance = run.evaluation.seeds[seed], run.evaluation.random_play
                print(
                    f"{name}, {algorithm}, guidance {'on' if run.facts()['guidance'] else 'off'}, "
                    f"{run.env_steps / 1e6:.2g}M steps: "
                    f"{', '.join(f'{x:.2f}' for x in result.satisfaction)}; "
                    f"random play {min(chance.satisfaction):.2f}; "
                    f"{time.process_time() - start:.0f} CPU-s",
                    flush=True,
                )
                start = time.process_time()
            jax.clear_caches()  # no two tasks share a program


if __name__ == "__main__":
    tyro.cli(main)
