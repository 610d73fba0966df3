"""Stepping speed, measured beside a fixed peer so that noisy machines still give a fair ratio."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxmarl_ltl._optional import import_jaxmarl
from jaxmarl_ltl.games import Game

YARDSTICK = "JaxMARL coin_game"


@dataclass(frozen=True)
class Workload:
    """One auto-resetting episode: `reset(key)` and `step(key, state, actions)` both return the
    state and whatever a learner would read."""

    reset: Callable[..., tuple[Any, Any]]
    step: Callable[..., tuple[Any, Any]]
    num_agents: int
    num_actions: int


@dataclass(frozen=True)
class Speed:
    """Joint environment steps, as the median over repeats."""

    steps_per_second: float
    steps_per_cpu_second: float
    compile_seconds: float


def game_workload(game: Game) -> Workload:
    """Dynamics, labels, monitors, rewards, auto-reset and observations."""

    def read(state: Any, timestep: Any) -> tuple[Any, Any]:
        verdicts = timestep.satisfied, timestep.violation if game.safety else None
        return state, (timestep.obs, timestep.rewards, timestep.done, verdicts)

    return Workload(
        reset=lambda key: read(*game.reset(key)),
        step=lambda key, state, actions: read(*game.step(key, state, actions)),
        num_agents=game.num_agents,
        num_actions=game.num_actions,
    )


def yardstick_workload() -> Workload | None:
    """JaxMARL's 3×3 coin game, or None if JaxMARL is not installed."""
    if (jaxmarl := import_jaxmarl()) is None:
        return None
    env = jaxmarl.make("coin_game")

    def reset(key: PRNGKeyArray) -> tuple[Any, Any]:
        obs, state = env.reset(key)
        return state, obs

    def step(key: PRNGKeyArray, state: Any, actions: Array) -> tuple[Any, Any]:
        by_agent = dict(zip(env.agents, actions, strict=True))
        obs, state, rewards, done, _ = env.step(key, state, by_agent)
        return state, (obs, rewards, done["__all__"])

    return Workload(reset, step, env.num_agents, env.action_space(env.agents[0]).n)


def measure(
    workloads: Mapping[str, Workload], *, envs: int, steps: int, repeats: int
) -> dict[str, Speed]:
    """Time random play. Repeats are interleaved, so that a slow spell hits every workload."""
    rollouts = {name: _Rollout(workload, envs, steps) for name, workload in workloads.items()}
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in workloads}
    for repeat in range(repeats):
        for name, rollout in rollouts.items():
            timings[name].append(rollout.time(jax.random.key(repeat + 1)))

    def speed(name: str) -> Speed:
        wall, cpu = (statistics.median(seconds) for seconds in zip(*timings[name], strict=True))
        return Speed(envs * steps / wall, envs * steps / cpu, rollouts[name].compile_seconds)

    return {name: speed(name) for name in workloads}


class _Rollout:
    """A compiled batch of episodes that carry on from one timing to the next."""

    def __init__(self, workload: Workload, envs: int, steps: int) -> None:
        self.workload, self.envs, self.steps = workload, envs, steps
        key = jax.random.key(0)
        started = jax.jit(jax.vmap(workload.reset))(jax.random.split(key, envs))
        self.carry = jax.jit(self._step)(started, key)  # now with the types that steps return
        start = time.perf_counter()
        self.compiled = jax.jit(self._run).lower(self.carry, key).compile()
        self.compile_seconds = time.perf_counter() - start
        self.time(key)

    def time(self, key: PRNGKeyArray) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        self.carry = jax.block_until_ready(self.compiled(self.carry, key))
        return time.perf_counter() - wall, time.process_time() - cpu

    def _run(self, carry: tuple[Any, Any], key: PRNGKeyArray) -> tuple[Any, Any]:
        keys = jax.random.split(key, self.steps)
        return jax.lax.scan(lambda carry, key: (self._step(carry, key), None), carry, keys)[0]

    def _step(self, carry: tuple[Any, Any], key: PRNGKeyArray) -> tuple[Any, Any]:
        state, output = carry
        action_key, step_key = jax.random.split(key)
        draws = jax.random.bits(action_key, (self.envs, self.workload.num_agents), jnp.uint32) >> 8
        # Actions stay uniform, but shift by one entry of each output. As the entry is chosen at
        # run time, the compiler must produce every output in full on every step.
        entries = [x.reshape(self.envs, -1) for x in jax.tree.leaves(output) if x.size]
        shift = sum(x[:, draws[0, 0] // 256 % x.shape[1]] != 0 for x in entries)
        actions = (
            draws.astype(jnp.int32) + jnp.reshape(shift, (-1, 1))
        ) % self.workload.num_actions
        return jax.vmap(self.workload.step)(jax.random.split(step_key, self.envs), state, actions)
