"""A task's kernel launches on a GPU at each stage, from a step to an evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxmarl_ltl.bench.kernels import Kernels, card, count_kernels
from jaxmarl_ltl.bench.speeds import STEPPING, TaskFor, as_row, learner_of, workload_of
from jaxmarl_ltl.bench.workloads import Workload
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.evaluation import play
from jaxmarl_ltl.learners.learner import Learner

EVALUATION = "evaluation"
STAGES = ("monitored", "shielded", "ippo", "iql", "nashq", EVALUATION)
_STEPPING_ENVS, _TRAINING_ENVS = 4096, 2048


@dataclass(frozen=True)
class Launches:
    """Of `steps` steps in `envs` environments. `kernels` is None if the stage was refused."""

    name: str
    stage: str
    envs: int | None = None
    steps: int | None = None
    kernels: Kernels | None = None
    refusal: str | None = None

    def to_json(self) -> dict[str, Any]:
        return as_row(self, "kernels", Kernels)


def count_stages(
    name: str, task_for: TaskFor, stages: Sequence[str], envs: int | None
) -> Iterator[Launches]:
    """Each stage that applies."""
    card()  # its absence is no stage's refusal
    for stage in stages:
        try:
            if stage == EVALUATION:
                yield Launches(name, stage, *_evaluation(task_for, envs))
            elif stage not in STEPPING:
                learner = learner_of(task_for(stage), stage, envs or _TRAINING_ENVS)
                yield Launches(name, stage, *_update(learner))
            elif workload := workload_of(task_for(None), stage):
                yield Launches(name, stage, *_step(workload, envs or _STEPPING_ENVS))
        except UserError as error:
            yield Launches(name, stage, refusal=str(error))


def _step(workload: Workload, envs: int) -> tuple[int, int, Kernels]:
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), envs))
    states = jax.eval_shape(jax.vmap(workload.reset), keys)
    actions = jax.ShapeDtypeStruct((envs, workload.num_agents), jnp.int32)
    return envs, 1, count_kernels(jax.vmap(workload.step), keys, states, actions)


def _update(learner: Learner) -> tuple[int, int, Kernels]:
    state, budget = jax.eval_shape(learner.init, jax.random.key(0)), learner.budget
    kernels = count_kernels(learner.update, state, donate_argnums=0)
    return budget.num_envs, budget.rollout_steps, kernels


def _evaluation(task_for: TaskFor, envs: int | None) -> tuple[int, int, Kernels]:
    """Of IPPO's policies, with all that comes before and after one block of steps."""
    task, key = task_for("ippo"), jax.random.key(0)
    learner = task.make_learner("ippo", game := task.make_game())
    params = jax.tree.map(jnp.zeros_like, jax.eval_shape(learner.init, key).params)
    match = play.as_measured(game, [learner.policy(params, i) for i in range(game.num_agents)])
    lanes = envs or play.lanes_on(card().platform)
    return lanes, play.BLOCK, count_kernels(partial(play.play_some, lanes), match, key, 0, 0)
