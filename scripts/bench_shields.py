"""How long shields take to find, whether they ever fail, and what they cost in training.

python scripts/bench_shields.py search random_play throughput
"""

import statistics
import time
from typing import Literal

import jax
import jax.numpy as jnp
import tyro

import jaxmarl_ltl as jl

TASKS = (
    "car_platoon",
    "connector",
    "flatland",
    "foraging",
    "pressure_plate",
    "rware",
    "cooking_zoo/no_bad_delivery",
)
LANES = 1000

Part = Literal["search", "random_play", "throughput"]


def search(task: str) -> str:
    """It must come first: a process enumerates each model only once."""
    start = time.perf_counter()
    shield = jl.make(task, shield="contract").shield
    return (
        f"{time.perf_counter() - start:.1f} s, {shield.states} states, {shield.num_profiles} "
        f"profiles, {len(shield.distinct_profiles)} for the bandit"
    )


def random_play(task: str, steps: int) -> str:
    results = []
    for kind in (None, "factorised", "joint", "contract"):
        try:
            violations, faults = failures(jl.make(task, shield=kind), steps)
            results.append(f"{kind or 'unshielded'} {violations:,} violations, {faults} faults")
        except jl.UnrealizableError:
            results.append(f"{kind} unrealizable")
    return "; ".join(results)


def failures(game: jl.Game, steps: int) -> list[int]:
    """Uniformly among the allowed joint actions. Lanes take turns at the profiles."""

    def step(state, key):
        act_key, step_key = jax.random.split(key)
        choices = game.joint_mask(state).cumsum()
        joint = (choices <= jax.random.uniform(act_key) * choices[-1]).sum()
        actions = jnp.stack(jnp.unravel_index(joint, [game.num_actions] * game.num_agents))
        state, timestep = game.step(step_key, state, actions)
        return state, jnp.stack([timestep.violation, timestep.fault])

    def lane(number):
        reset_key, key = jax.random.split(jax.random.key(number))
        state, _ = game.reset(reset_key, number % game.shield.num_profiles if game.shield else None)
        return jax.lax.scan(step, state, jax.random.split(key, -(-steps // LANES)))[1].sum(axis=0)

    return jax.jit(jax.vmap(lane))(jnp.arange(LANES)).sum(axis=0).tolist()


def throughput(task: str, algorithms: tuple[str, ...], repeats: int) -> str:
    """Each as a share of the first, by the median of interleaved CPU times."""
    timers = {}
    for algorithm in algorithms:
        try:
            timers[algorithm] = update_timer(jl.make_learner(task, algorithm))
        except jl.UnrealizableError:
            continue
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(repeats)]
    first, *others = timers
    shares = {name: statistics.median(r[name] / r[first] for r in rounds) for name in others}
    speed = statistics.median(r[first] for r in rounds)
    return f"{first} {speed:,.0f} steps/s; " + ", ".join(f"{k} {v:.2f}" for k, v in shares.items())


def update_timer(learner):
    """A function that trains a little further, and gives its steps per CPU-second."""
    updates = max(1, 16_384 // learner.budget.steps_per_update)
    train = jax.jit(lambda s: jax.lax.fori_loop(0, updates, lambda _, s: learner.update(s)[0], s))
    quickly = {"xla_backend_optimization_level": 0}  # it runs once
    state = jax.jit(learner.init, compiler_options=quickly)(jax.random.key(0))

    def timer() -> float:
        nonlocal state
        start = time.process_time()
        state = jax.block_until_ready(train(state))
        return updates * learner.budget.steps_per_update / (time.process_time() - start)

    timer()
    return timer


def main(
    parts: tyro.conf.Positional[tuple[Part, ...]] = ("search", "random_play", "throughput"),
    tasks: tuple[str, ...] = TASKS,
    steps: int = 10_000_000,
    algorithms: tuple[str, ...] = ("ippo", "shielded_ippo", "contract_ippo"),
    repeats: int = 9,
) -> None:
    """`steps` is for each shield's random play, and `algorithms` are timed against their first."""
    measures = {
        "search": search,
        "random_play": lambda task: random_play(task, steps),
        "throughput": lambda task: throughput(task, algorithms, repeats),
    }
    for part in (part for part in measures if part in parts):
        for task in tasks:
            print(f"{part}, {task}: {measures[part](task)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
