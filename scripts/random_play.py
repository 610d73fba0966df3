"""Uniform random play, beside recorded figures of Melting Pot itself.

python scripts/random_play.py --episodes 2000

Melting Pot moves players before it resolves beams and gives a contested cell to one contender, so
the agreement is loose. The exit status is 1 if a figure is over four combined standard errors away.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxmarl_ltl as jl

RUNS = json.loads(Path(__file__).with_name("melting_pot_random_play.json").read_text())["runs"]
STEPS = 256


def play(env: jl.Environment, formulas: list[str], episodes: int) -> tuple[np.ndarray, ...]:
    """Of each episode: the players' returns, how often each atom was true, and the verdicts."""
    monitors = jl.Monitors([jl.compile_formula(formula) for formula in formulas], env.atoms)

    def step(carry, key):
        state, progress, returns, counts = carry
        action_key, step_key = jax.random.split(key)
        actions = jax.random.randint(action_key, (env.num_agents,), 0, env.num_actions)
        state, outcome = env.step(step_key, state, actions)
        progress = monitors.step(progress, outcome.labels)
        return (state, progress, returns + outcome.rewards, counts + outcome.labels), None

    def episode(key):
        keys = jax.random.split(key, STEPS + 1)
        totals = jnp.zeros(env.num_agents), jnp.zeros(len(env.atoms))
        start = env.reset(keys[0]), monitors.reset(), *totals
        _, progress, returns, counts = jax.lax.scan(step, start, keys[1:])[0]
        return returns, counts, monitors.accepting(progress)

    return jax.device_get(jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), episodes)))


def figures(run: dict, episodes: int) -> Iterator[tuple[str, float, float, float]]:
    """Each figure's name, our value, the recorded one, and their distance in standard errors."""
    env = jl.make_env(run["env"], max_cycles=STEPS, **run["parameters"])
    formulas = [
        template.replace("player_i", agent).replace("player_j", env.agents[i - 1])
        for template in run["satisfaction"]
        for i, agent in enumerate(env.agents)
    ]
    returns, counts, verdicts = play(env, formulas, episodes)

    ours = {"return": returns.mean(axis=1)}
    for event in run["events"]:
        ours[event] = sum(counts[:, env.atoms.index(f"{agent}_{event}")] for agent in env.agents)
    by_template = verdicts.reshape(episodes, -1, env.num_agents).mean(axis=2).T
    ours |= dict(zip(run["satisfaction"], by_template, strict=True))

    for name, (mean, error) in (
        {"return": run["return"]} | run["events"] | run["satisfaction"]
    ).items():
        # A recorded error of 0 means only that its few episodes all came out alike.
        error = error or ours[name].std() / np.sqrt(run["episodes"])
        combined = np.hypot(error, ours[name].std() / np.sqrt(episodes))
        gap = ours[name].mean() - mean
        yield name, ours[name].mean(), mean, gap / combined if gap else 0.0


def main(episodes: int = 2000) -> None:
    """Print our figure, Melting Pot's, and the distance between them."""
    distances = []
    for run in RUNS:
        print(run["name"])
        for name, ours, recorded, distance in figures(run, episodes):
            print(f"{ours:9.3f} {recorded:9.3f} {distance:+6.1f}  {name}")
            distances.append(abs(distance))
    print(f"{len(distances)} figures, at most {max(distances):.1f} standard errors apart")
    sys.exit(1 if max(distances) > 4 else 0)


if __name__ == "__main__":
    tyro.cli(main)
