"""The training loop: all seeds in one compiled program, with the host waking between chunks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl._random import Stream, stream_key
from jaxmarl_ltl.errors import TrainingError
from jaxmarl_ltl.games.masks import FAULT
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.learner import PROFILE, Learner, Metrics

_CURVE_POINTS = 100
_SECONDS_PER_CHUNK = 1.0  # how long a progress bar or a request to stop waits


@dataclass(frozen=True)
class CurvePoint:
    """Means since the point before, shaped [seeds, agents]. NaN where no episode ended."""

    env_steps: int
    values: dict[str, np.ndarray]


class Progress(NamedTuple):
    """All that training carries, with a leading seed axis. Chunks can end anywhere, unnoticed."""

    state: Any
    sums: Metrics  # since the last point of the curve


class Trainer:
    """A learner's compiled program for some seeds. Building it allocates nothing."""

    def __init__(self, learner: Learner, seeds: Sequence[int]) -> None:
        self.budget, self._seeds = learner.budget, np.array(seeds, np.int32)
        self._init = jax.jit(jax.vmap(lambda s: learner.init(stream_key(s, Stream.TRAINING))))
        self._update = jax.jit(jax.vmap(learner.update))  # jitted, so that it is traced only once
        self.shapes = Progress(*self._update.eval_shape(self._init.eval_shape(self._seeds)))
        self._chunk = jax.jit(self._advance, donate_argnums=0).lower(self.shapes, 0).compile()

    @property
    def peak_bytes(self) -> int | None:
        return memory.peak_bytes(self._chunk)

    def start(self) -> Progress:
        return jax.block_until_ready(Progress(self._init(self._seeds), self._no_sums()))

    def run(
        self, progress: Progress, pause_every: int | None = None
    ) -> Iterator[tuple[Progress, int, CurvePoint | None]]:
        """Spend the rest of the budget. Each chunk gives the progress, its steps and any point.

        A progress is valid until the next is asked for. A chunk ends at each multiple of
        `pause_every` steps, rounded up to a whole update.
        """
        budget, done, size = self.budget, int(progress.state.updates[0]), 1
        spacing = max(1, budget.updates // _CURVE_POINTS)
        while done < budget.updates:
            last_point = done - done % spacing
            next_point = min(last_point + spacing, budget.updates)
            end = min(done + size, next_point, self._next_pause(done, pause_every))
            start = time.perf_counter()
            progress, finite = self._chunk(progress, end - done)
            sums, env_steps = jax.device_get(progress.sums), end * budget.steps_per_update
            size = max(1, int((end - done) * _SECONDS_PER_CHUNK / (time.perf_counter() - start)))
            self._check(sums, np.asarray(finite), env_steps)

            done, point = end, None
            if done == next_point:
                profile = jax.device_get(progress.state.params.get(PROFILE))
                point = CurvePoint(env_steps, _means(sums, done - last_point, profile))
                progress = Progress(progress.state, self._no_sums())
            yield progress, env_steps, point

    def _advance(self, progress: Progress, updates: Array) -> tuple[Progress, Array]:
        """The number of updates is an argument, so that no length of chunk needs a new program."""

        def body(_: Array, progress: Progress) -> Progress:
            state, metrics = self._update(progress.state)
            return Progress(state, jax.tree.map(jnp.add, progress.sums, metrics))

        progress = jax.lax.fori_loop(0, updates, body, progress)
        watched = jax.tree.leaves((progress.state.params, progress.sums.losses))
        finite = [jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in watched]
        return progress, jnp.stack(finite).all(axis=0)

    def _no_sums(self) -> Metrics:
        return jax.device_put(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.shapes.sums))

    def _next_pause(self, done: int, every: int | None) -> int:
        if every is None:
            return self.budget.updates
        per_update = self.budget.steps_per_update
        return -(-(done * per_update // every + 1) * every // per_update)

    def _check(self, sums: Metrics, finite: np.ndarray, env_steps: int) -> None:
        if sums.totals.shield and sums.totals.shield.faults.any():
            raise TrainingError(f"Training stopped within {env_steps:,} steps. {FAULT}")
        if sums.totals.stuck.any():
            raise TrainingError(
                f"Within {env_steps:,} steps, an agent's mask allowed no action. Every state "
                "needs one."
            )
        if not finite.all():
            raise TrainingError(
                f"Training diverged within {env_steps:,} steps, on seed {self._seeds[~finite][0]}: "
                "a loss or a parameter is not finite. Try a lower learning_rate or smaller rewards."
            )


def _means(sums: Metrics, updates: int, profile: np.ndarray | None) -> dict[str, np.ndarray]:
    """`profile` is each seed's best at this point, if its shield offers a choice."""
    totals = sums.totals
    divisor = np.where(totals.episodes > 0, totals.episodes, np.nan)[:, None]
    columns: dict[str, Any] = {
        "episodes": totals.episodes[:, None],
        "episode_length": totals.length[:, None] / divisor,
        "return": totals.returns / divisor,
        "satisfaction": totals.satisfied / divisor,
    }
    if totals.violations is not None:
        columns["violations"] = totals.violations[:, None]
    if totals.shield is not None:
        columns["masked_share"] = (totals.shield.masked / totals.shield.legal)[:, None]
    if totals.shield is not None and profile is not None:
        under_it = totals.shield.episodes[np.arange(len(profile)), profile, None]
        columns |= {"profile": profile[:, None], "profile_share": under_it / divisor}
    columns |= {name: total / updates for name, total in sums.losses.items()}
    return {name: np.broadcast_to(x, totals.returns.shape) for name, x in columns.items()}
