import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.learners.algorithms import ALGORITHMS

SMALL = {"max_moves": 4, "num_envs": 4, "rollout_steps": 8, "hidden": [8], "episodes": 50}


def compilations(caplog):
    """XLA compiles on another thread, which logs nothing, so this counts what it is handed."""
    return caplog.text.count("Finished jaxpr to MLIR module conversion jit(_advance)")


@pytest.mark.long
def test_numbers_and_seeds_compile_once_and_train_as_they_would_alone(tmp_path, caplog):
    vary, common = {"learning_rate": [0.0, 0.01], "gamma": [0.5, 1]}, SMALL | {"steps": 96}
    with jax.log_compiles():
        trials = jl.sweep("stag_hunt", vary=vary, seeds=5, out=tmp_path, **common)
    assert compilations(caplog) == 1

    third = trials[2]
    alone = jl.train("stag_hunt", seeds=5, out=tmp_path / "alone", **common, **third.settings)

    def weights(run):
        return np.concatenate([x.ravel() for x in jax.tree.leaves(run.plan.checkpoints.params(96))])

    assert third.run.path.name == "learning_rate=0.01,gamma=0.5"
    np.testing.assert_allclose(weights(third.run), weights(alone), atol=1e-5)
    np.testing.assert_allclose(third.run.curves["loss"], alone.curves["loss"], atol=1e-5)
    assert (weights(trials[0].run) == weights(trials[1].run)).all()  # neither learns
    assert abs(weights(third.run) - weights(trials[3].run)).max() > 1e-3


@pytest.mark.long
def test_a_sweep_survives_divergence_and_repeats_nothing(cli, caplog):
    settings = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]
    vary = ["--vary", "learning_rate=1e38,0.01", "--steps", "96", "--set", "activation=relu"]

    wild, tame = json.loads(cli("sweep", "stag_hunt", *settings, *vary, "--json").out)["trials"]
    vary[1] = "learning_rate=0.01"
    with jax.log_compiles():
        table = cli("sweep", "stag_hunt", *settings, *vary).out

    assert "diverged" in wild["error"]
    assert (tame["error"], tame["env_steps"]) == (None, 96)
    assert table.splitlines()[1].endswith(tame["path"])
    assert not compilations(caplog)


@pytest.mark.parametrize("name", ["pr2_ippo_cer", "pr2_iql_cer", "nashq", "icpo", "lagrangian_iql"])
def test_every_number_may_be_traced(name):
    ppo = ALGORITHMS[name].sections == ("ppo",)
    settings = (
        {"final_entropy_weight": 0.001, "cost_gae_lambda": 0.5, "final_gae_lambda": 0.99}
        if ppo
        else {}
    )
    safe = name in ("icpo", "lagrangian_iql")
    task, shield = ("flatland", "contract") if safe else ("stag_hunt", None)
    learner = jl.make_learner(task, name, shield=shield)
    learner = dataclasses.replace(
        learner, settings=dataclasses.replace(learner.settings, **settings)
    )
    numbers = learner.settings.numbers()

    def update(numbers, key):
        traced = dataclasses.replace(learner, settings=learner.settings.with_numbers(numbers))
        return traced.update(learner.init(key))[0]

    assert jax.eval_shape(update, numbers, jax.random.key(0)).updates.shape == ()
    assert numbers.keys() == set(learner.settings.traced)


@pytest.mark.long
def test_a_repeated_command_with_another_rate_compiles_no_training(tmp_path):
    settings = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]
    command = [sys.executable, "-m", "jaxmarl_ltl", "run", "stag_hunt", "--steps", "64", *settings]
    variables = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}

    def programs(*more):
        where = {"env": variables | {"XDG_CACHE_HOME": str(tmp_path)}, "cwd": tmp_path}
        subprocess.run([*command, *more], check=True, capture_output=True, **where)
        return {path.name: path.stat().st_mtime for path in tmp_path.glob("*/jit__advance*cache")}

    first = programs()

    assert len(first) == 1
    assert programs("--set", "learning_rate=0.1", "--seed", "3", "--profile") == first
    assert len(list(tmp_path.glob("exports/**/trace/**/perfetto_trace.json.gz"))) == 1
