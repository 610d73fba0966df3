"""Starting a run from the networks of another, which `init_from` names."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxmarl_ltl._core.executables import compiled_for_one_use
from jaxmarl_ltl.envs.fingerprints import abstract_key
from jaxmarl_ltl.errors import UserError, located
from jaxmarl_ltl.evaluation import EvaluationSettings
from jaxmarl_ltl.evaluation.play import measure
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.learners.guidance.guide import ENOUGH_WINS, PROBE_EPISODES
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.learners.ppo.learner import TorsoSharing
from jaxmarl_ltl.learners.settings import read_by
from jaxmarl_ltl.learners.transfer import Transfer
from jaxmarl_ltl.networks.network import Architecture
from jaxmarl_ltl.networks.torsos import MLP
from jaxmarl_ltl.runs.folders import MANIFEST, RunPlan, learner_in
from jaxmarl_ltl.runs.frozen import digest_of
from jaxmarl_ltl.runs.run import Run, load_run, origin_in
from jaxmarl_ltl.tasks.parts import algorithm_named
from jaxmarl_ltl.tasks.task import Task

_log = logging.getLogger(__name__)
_TORSO = read_by(MLP)
_NETWORK = _TORSO | read_by(Architecture, TorsoSharing)


def with_source(task: Task, algorithm: str, begun: RunPlan | None) -> Task:
    """The task with the identity of its source, and with any network of a user's that that has.

    A run that has a checkpoint no longer needs its source, which may be gone.
    """
    path = task.training.init_from
    is_gone = not Path(str(path), MANIFEST).exists()
    if is_gone and begun and begun.task.training.init_from == path and begun.steps_saved:
        source, identity = begun, begun.task.source_identity
    else:
        source = (run := _source(task)).plan
        identity = f"{run.algorithm}#{digest_of(source, _stacked(run, run.seeds))}"

    def inherit(own: Task, name: str, theirs: Task, _: str) -> Task:
        has_torso = any(key.partition(".")[2] in _TORSO for key in own.chosen)
        if has_torso or own.parts.network or algorithm_named(name).own:
            return own
        return own.with_settings("parts", network=theirs.parts.network)

    task = _with_each_pair(task, algorithm, source, inherit)
    return dataclasses.replace(task, source_identity=identity)


def settled_for_source(task: Task, cold: Task, algorithm: str, game: Game) -> Task:
    """Settle a task that starts warm. `cold` is how it would be settled without its source.

    Guidance is for agents that seldom win at the start. So here "auto" asks that of the policies
    that are carried over too, and not only of random play.
    """
    if task.learner_settings(algorithm).guidance == "auto":
        plain = task.with_learner_settings(algorithm, guidance="off").settled(algorithm, game)
        plain = _with_architecture(plain, algorithm)
        if not cold.learner_settings(algorithm).is_guided or _wins_often(plain, algorithm, game):
            return plain
    return _with_architecture(cold, algorithm)


def _wins_often(task: Task, algorithm: str, game: Game) -> bool:
    learner = task.make_learner(algorithm, game)
    start = WarmStart.of(task, learner).of_first_seed()
    params = compiled_for_one_use(lambda: start(learner.init(jax.random.key(0))).params)()
    profile = [learner.policy(params, agent) for agent in range(game.num_agents)]
    result = measure(game, profile, EvaluationSettings(episodes=PROBE_EPISODES), 0, returns=False)
    wins = (
        spec.success(x) * PROBE_EPISODES
        for spec, x in zip(game.specs, result.satisfaction, strict=True)
    )
    return all(own >= ENOUGH_WINS for agent, own in enumerate(wins) if agent not in task.frozen)


def _with_architecture(task: Task, algorithm: str) -> Task:
    """The task with the source's value of each setting of the networks that the user left open."""

    def inherit(own: Task, name: str, theirs: Task, their_name: str) -> Task:
        row, settings = algorithm_named(name), theirs.learner_settings(their_name)
        known = {*settings.names()} & {*own.learner_settings(name).names()}
        names = _NETWORK & known - row.ignores() - algorithm_named(their_name).ignores()
        left_open = (x for x in names if f"{row.sections[0]}.{x}" not in own.chosen)
        return own.with_learner_settings(name, **{x: getattr(settings, x) for x in left_open})

    return _with_each_pair(task, algorithm, _source(task).plan, inherit)


@dataclass(frozen=True)
class WarmStart:
    """Puts the source's parameters into a learner's fresh states.

    A seed starts from the same seed of the source. The seeds that the source lacks take its seeds
    in turn, so that a seed's start does not depend on which others train beside it.
    """

    learner: Learner
    source: Run
    transfer: Transfer

    @classmethod
    def of(cls, task: Task, learner: Learner) -> "WarmStart":
        """A source that has nothing to give is refused."""
        source = _source(task)
        start = cls(learner, source, Transfer(source.plan.learner, learner))
        with located(f"'init_from' is {source.path}"):
            jax.eval_shape(start.of_first_seed(), jax.eval_shape(learner.init, abstract_key()))
            start.transfer.check()
        return start

    def announced(self) -> "WarmStart":
        """Warn of whatever cannot be carried over."""
        if notes := "\n  ".join(self.transfer.notes):
            _log.warning("Not carried over from %s:\n  %s", self.source.path, notes)
        return self

    def of_first_seed(self) -> Callable[[Any], Any]:
        """Maps a fresh state to the one that starts from the source's first seed."""
        params = origin_in(self.source, None).params
        return lambda state: self._started(state, params)

    def of_seeds(self, states: Any, seeds: Sequence[int]) -> Any:
        """Start the stacked states of those seeds."""
        return compiled_for_one_use(jax.vmap(self._started))(states, _stacked(self.source, seeds))

    def _started(self, state: Any, params: PyTree) -> Any:
        return self.learner.started_from(state, partial(self.transfer, params))


def _source(task: Task) -> Run:
    with located("'init_from'"):
        run = load_run(str(task.training.init_from))
        if not learner_in(run.algorithm):
            raise UserError(f"the run in {run.path} was solved, so it has no networks.")
    return run


def _stacked(run: Run, seeds: Sequence[int]) -> PyTree:
    own = (seed if seed in run.seeds else run.seeds[seed % len(run.seeds)] for seed in seeds)
    return jax.tree.map(
        lambda *each: np.stack(each), *(origin_in(run, seed).params for seed in own)
    )


def _with_each_pair(
    task: Task, algorithm: str, source: RunPlan, change: Callable[[Task, str, Task, str], Task]
) -> Task:
    """Change each learner's task, given that of the source's learner for the same agents."""
    theirs = source.task.learners(source.algorithm)

    def changed(own: Task, name: str, agents: Sequence[int]) -> Task:
        names = {task.parameters.agents[i] for i in agents}
        for other, their_name, their_agents in theirs:
            if names & {source.game.agents[i] for i in their_agents}:
                return change(own, name, other, their_name)
        return own

    return task.with_each_learner(algorithm, changed)
