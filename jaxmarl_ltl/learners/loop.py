"""The training loop: all seeds in one compiled program, with the host waking between chunks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl._random import Stream, stream_key
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.learners.learner import Learner, Metrics

_CHUNKS = 100
_MAX_STEPS_PER_CHUNK = 2**22  # keeps the progress bar and Ctrl-C responsive in long runs


@dataclass(frozen=True)
class CurvePoint:
    """Means over one chunk of updates, shaped [seeds, agents]. NaN where no episode ended."""

    env_steps: int
    values: dict[str, np.ndarray]


@dataclass(frozen=True)
class Trained:
    state: Any  # with a leading seed axis
    curve: list[CurvePoint]
    compile_seconds: float
    train_seconds: float


def train_seeds(
    learner: Learner, seeds: Sequence[int], on_point: Callable[[CurvePoint], None] = lambda _: None
) -> Trained:
    """Spend the learner's budget once for each seed."""
    budget = learner.budget
    chunk = max(1, min(budget.updates // _CHUNKS, _MAX_STEPS_PER_CHUNK // budget.steps_per_update))

    start = time.perf_counter()
    init = jax.vmap(lambda seed: learner.init(stream_key(seed, Stream.TRAINING)))
    state = jax.block_until_ready(jax.jit(init)(jnp.array(seeds)))
    run_chunk = _compile_chunk(learner, state)
    compiled = time.perf_counter()

    curve = []
    for done in range(0, budget.updates, chunk):
        count = min(chunk, budget.updates - done)
        state, sums = run_chunk(state, count)
        env_steps = (done + count) * budget.steps_per_update
        curve.append(CurvePoint(env_steps, _means(jax.device_get(sums), count)))
        if not np.isfinite(curve[-1].values["loss"]).all():
            raise UserError(
                f"Training diverged within {env_steps:,} steps: the loss is not finite. "
                "Try a lower learning_rate or smaller rewards."
            )
        on_point(curve[-1])
    return Trained(state, curve, compiled - start, time.perf_counter() - compiled)


def _compile_chunk(learner: Learner, state: Any) -> Callable[[Any, int], tuple[Any, Metrics]]:
    """The number of updates is an argument, so that a short last chunk needs no new program."""
    update = jax.jit(jax.vmap(learner.update))  # jitted, so that it is traced once for both uses

    def run(state: Any, count: Array) -> tuple[Any, Metrics]:
        def body(_: Array, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
            state, metrics = update(carry[0])
            return state, jax.tree.map(jnp.add, carry[1], metrics)

        zeros = jax.tree.map(jnp.zeros_like, update.eval_shape(state)[1])
        return jax.lax.fori_loop(0, count, body, (state, zeros))

    return jax.jit(run, donate_argnums=0).lower(state, 0).compile()


def _means(sums: Metrics, updates: int) -> dict[str, np.ndarray]:
    totals = sums.totals
    episodes = np.broadcast_to(totals.episodes[:, None], totals.returns.shape)
    divisor = np.where(episodes > 0, episodes, np.nan)
    return {
        "episodes": episodes,
        "episode_length": np.asarray(totals.length)[:, None] / divisor,
        "return": np.asarray(totals.returns) / divisor,
        "satisfaction": np.asarray(totals.satisfied) / divisor,
        **{name: np.asarray(total) / updates for name, total in sums.losses.items()},
    }
