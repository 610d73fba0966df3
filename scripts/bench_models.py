"""Time and memory of the exact solvers, with Storm's beside them.

python scripts/bench_models.py

Each measurement has a process of its own, so that its peak memory is its own. The larger default
size needs about 1.5 GB of temporary disk and 8 GB of memory.
"""

import concurrent.futures
import importlib.util
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

STEPS = 100


def write_random_mdp(path: Path, states: int) -> None:
    """Two actions with two successors each, anywhere. One state in 10,000 is a goal."""
    from jaxmarl_ltl import models

    rng, choices = np.random.default_rng(0), np.arange(2 * states)
    successors = rng.integers(states, size=(len(choices), 2))
    chances = rng.integers(1, 100, len(choices))
    values = np.column_stack([chances, 100 - chances]).ravel() / 100
    rows = choices // 2, choices % 2, 2 * np.arange(len(choices) + 1), successors.ravel(), values
    function = models.TransitionFunction.from_rows(states, 2, *rows)
    start, goal = models.StateDistribution(states, {0: 1}), np.arange(states) % 10_000 == 99
    models.write_drn(models.ExplicitModel(function, start, {"goal": goal}), path)


def pursuit() -> tuple[float, float, float]:
    import jaxmarl_ltl as jl
    from jaxmarl_ltl import models

    start, game = time.perf_counter(), jl.make("pursuit/classic_2")
    model = models.enumerate_env(game.env)
    built = time.perf_counter()
    value = models.check_game(game, 0, [None, jl.uniform_policy()], model=model).value
    return built - start, time.perf_counter() - built, value


def ours(path: Path) -> tuple[float, float, float]:
    from jaxmarl_ltl import models

    start = time.perf_counter()
    model = models.load_model(path)
    loaded = time.perf_counter()
    value = models.check(model, "F goal", horizon=STEPS).value
    return loaded - start, time.perf_counter() - loaded, value


def storm(path: Path) -> tuple[float, float, float]:
    import stormpy

    start = time.perf_counter()
    model = stormpy.build_model_from_drn(path)
    loaded = time.perf_counter()
    result = stormpy.model_checking(model, stormpy.parse_property(f'Pmax=? [F<={STEPS} "goal"]'))
    return loaded - start, time.perf_counter() - loaded, result.get_value(0)


def _with_peak(function, *arguments):
    result = function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def alone(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def report(name: str, function, *arguments) -> None:
    (build, solve, value), peak = alone(function, *arguments)
    print(f"{name:<28}{build:8.1f}{solve:9.1f}{peak:9.2f}  {value:.10g}", flush=True)


def main(states: tuple[int, ...] = (1_000_000, 10_000_000), storm_up_to: int = 1_000_000) -> None:
    """Solve two-agent Pursuit, and then a random MDP of each size, over 100 steps."""
    print(f"{'':<28}  load s  solve s  peak GB  value")
    report("pursuit/classic_2", pursuit)
    for count in states:
        with tempfile.TemporaryDirectory() as folder:
            alone(write_random_mdp, path := Path(folder, "random.drn"), count)
            report(f"{count:,} states", ours, path)
            if count <= storm_up_to and importlib.util.find_spec("stormpy"):
                report(f"{count:,} states, Storm", storm, path)


if __name__ == "__main__":
    tyro.cli(main)
