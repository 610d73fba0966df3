"""Simulated devices and processes on loopback, against this process's single device."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core import platforms
from jaxmarl_ltl.runs import checkpoints, driver
from jaxmarl_ltl.runs.folders import write_plan
from jaxmarl_ltl.runs.saving import Recording
from jaxmarl_ltl.tasks.files import load_task

ROOT = Path(__file__).parents[2]
PROGRAM = """
import json, sys
import tests.conftest
from jaxmarl_ltl.cli import main

for command in json.loads(sys.argv[1]):
    if status := main(command):
        sys.exit(status)
"""
UPDATE = 8 * 6  # steps
SMALL = ["num_envs=8", "rollout_steps=6", "hidden=[8]", "max_moves=4"]
REPLAY = ["learning_starts=0", "window_steps=2", "batch_windows=8", "replay_steps=200"]


def command(folder, algorithm="ippo", seeds=1, updates=3, *more):
    settings = SMALL + (REPLAY if algorithm == "iql" else ["restarts=0.5"])
    return [
        *("run", "stag_hunt", "--algorithm", algorithm, "--seeds", seeds, "--out", folder),
        *("--steps", updates * UPDATE, "--episodes", 1009, "--resume"),
        *(word for setting in settings for word in ("--set", setting)),
        *more,
    ]


def every_update(folder, algorithm="ippo", seeds=1):
    return command(folder, algorithm, seeds, 3, "--checkpoint-steps", UPDATE, "--keep", 3)


def search(folder):
    return ["nashconv", folder, "--method", "learned", "--attacker", "ippo", "--steps", UPDATE]


def start(commands, devices):
    text = json.dumps([list(map(str, words)) for words in commands])
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    # XLA can log at length for each cached program, which would fill a pipe that nobody reads yet.
    variables["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    return subprocess.Popen([sys.executable, "-c", PROGRAM, text], env=variables, **pipes)


def finish(process, status=0):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return out, errors


@pytest.fixture
def start_two():
    started = []

    def start_two(*commands):
        """One command for both processes, or one for each. Each has two devices."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            joining = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2]
        pair = [start([[*commands[-i], *joining, "--process", i]], devices=2) for i in (0, 1)]
        started.extend(pair)
        return pair

    yield start_two
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    ppo, q = every_update(folder / "ippo", seeds=2), every_update(folder / "iql", "iql")
    finish(start([ppo, q, search(folder / "ippo")], devices=1))
    return folder


def saved(folder, updates):
    path = folder / "checkpoints" / str(updates * UPDATE)
    return [checkpoints._load_arrays(path / part) for part in ("training", "params")]


def assert_same_training(folder, other, updates=1):
    (training, params), (other_training, other_params) = (
        saved(f, updates) for f in (folder, other)
    )
    for part in {"episodes", "replay"} & training["state"].keys():
        states = training["state"][part], other_training["state"][part]
        jax.tree.map(np.testing.assert_array_equal, *states)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), params, other_params)


def assert_same_run(folder, other):
    assert_same_training(folder, other, updates=1)
    assert_same_training(folder, other, updates=3)
    ours, theirs = jl.load_run(folder), jl.load_run(other)
    for column in ("episodes", "satisfaction", "return"):
        np.testing.assert_array_equal(ours.curves[column], theirs.curves[column])
    assert ours.evaluation == theirs.evaluation


def interrupted(source, folder):
    """A copy as it was after its first update."""
    late = shutil.ignore_patterns(str(2 * UPDATE), str(3 * UPDATE), "*report*")
    return shutil.copytree(source, folder, ignore=late)


@pytest.mark.long
def test_four_devices_train_evaluate_search_and_resume_as_one_does(alone, tmp_path):
    resumed = interrupted(alone / "iql", tmp_path / "resumed")
    ppo, q = every_update(tmp_path / "ippo", seeds=2), every_update(tmp_path / "iql", "iql")

    commands = [ppo, q, search(tmp_path / "ippo"), every_update(resumed, "iql")]
    _, errors = finish(start(commands, devices=4))

    assert "4 of 4 devices: seeds in 2 equal parts, and environments in 2" in errors
    assert "4 of 4 devices: seeds in 1 equal parts, and environments in 4" in errors
    for folder, single in {"ippo": "ippo", "iql": "iql", "resumed": "iql"}.items():
        assert_same_run(tmp_path / folder, alone / single)
    ours, theirs = (next(f.glob("ippo/nash_report*")).read_text() for f in (tmp_path, alone))
    assert json.loads(ours)["seeds"] == json.loads(theirs)["seeds"]


@pytest.mark.long
@pytest.mark.parametrize(("algorithm", "seeds"), [("ippo", 2), ("iql", 1)])
def test_two_processes_write_the_run_that_one_does(alone, start_two, tmp_path, algorithm, seeds):
    pair = start_two([*every_update(tmp_path, algorithm, seeds), "--json"])

    (leader, _), (follower, _) = map(finish, pair)

    assert (json.loads(leader)["algorithm"], follower) == (algorithm, "")
    assert_same_run(tmp_path, alone / algorithm)


@pytest.mark.long
def test_processes_with_different_commands_are_refused(start_two, tmp_path):
    pair = start_two(command(tmp_path / "run"), command(tmp_path / "run", updates=4))

    (_, errors), _ = (finish(process, status=2) for process in pair)

    assert "Give each the same command" in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_is_killed_the_other_says_so_and_the_run_resumes(
    start_two, cli, tmp_path, victim
):
    arguments = command(tmp_path / "run", "ippo", 1, 2000)
    pair = start_two([*arguments, "--checkpoint-steps", UPDATE])
    stored = checkpoints.Checkpoints(tmp_path / "run/checkpoints")
    while not stored.steps():
        assert pair[0].poll() is None, pair[0].communicate()
        time.sleep(0.05)

    pair[victim].send_signal(signal.SIGKILL)

    _, errors = pair[1 - victim].communicate(timeout=600)
    assert pair[1 - victim].returncode not in (0, None)
    assert "another one has failed" in errors or "another task died" in errors
    assert "Resuming from" in cli(*map(str, arguments)).err
    assert stored.steps()[-1] == 2000 * UPDATE


def planned(task="stag_hunt", algorithm="ippo", preset=None, out=None, **settings):
    resolved = load_task(task, preset, settings, algorithm)
    return driver.settle(driver.draft_run(resolved, algorithm, [0], out, Recording()))


@pytest.fixture
def accelerator(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platforms, "on_accelerator", lambda: True)


@pytest.mark.usefixtures("accelerator")
def test_an_accelerator_gets_a_larger_batch_unless_one_was_chosen(tmp_path):
    (tmp_path / "own.toml").write_text('extends = "stag_hunt"\nppo.num_envs = 16')
    usual = jl.make_learner("stag_hunt").budget

    long = 32_000 * usual.steps_per_update
    grown = planned(steps=long).learner.budget

    assert (grown.num_envs, grown.steps) == (2048, long)
    assert planned(learning_rate=0.01).learner.budget == usual
    assert planned(steps=4500 * usual.steps_per_update).batch_growth == 4
    assert planned(steps=usual.steps).batch_growth == 1
    for own in planned(num_envs=16, steps=long), planned("own.toml", steps=long):
        assert own.task.learning["ppo"].num_envs == 16
    assert planned(preset="published", steps=long).batch_growth == 1


@pytest.mark.usefixtures("accelerator")
def test_an_accelerator_takes_the_large_batch_only_of_an_unchanged_task_under_ippo():
    def shape(*task, **settings):
        budget = planned(*task, **settings).learner.budget
        return budget.num_envs, budget.rollout_steps

    assert shape() == shape(episodes=5) == shape(preset="large_batch") == (512, 8)
    assert shape("foraging", "contract_ippo") == (512, 8)
    assert planned().env_steps == jl.make_learner("stag_hunt").budget.steps
    for changed in {"formula": "F both_stag"}, {"max_moves": 9}, {"recurrent": True}:
        assert shape(**changed) == (128, 32)
    for algorithm in "mappo", "ippo_reg", "hc_ippo":
        assert shape(algorithm=algorithm)[0] == 128


@pytest.mark.parametrize("begun_on_accelerator", [False, True])
def test_a_run_keeps_or_lacks_the_large_batch_on_another_kind_of_device(
    monkeypatch, tmp_path, begun_on_accelerator
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platforms, "on_accelerator", lambda: begun_on_accelerator)
    (begun := planned()).path.mkdir(parents=True)
    write_plan(begun)

    monkeypatch.setattr(platforms, "on_accelerator", lambda: not begun_on_accelerator)

    assert (planned().path, planned().task) == (begun.path, begun.task)
    assert (begun.learner.budget.num_envs == 512) == begun_on_accelerator


@pytest.mark.parametrize("begun_on_accelerator", [False, True])
def test_a_run_keeps_its_folder_and_batch_on_another_kind_of_device(
    monkeypatch, tmp_path, begun_on_accelerator
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(platforms, "on_accelerator", lambda: begun_on_accelerator)
    begun = planned(algorithm="iql", steps=10**7)
    begun.path.mkdir(parents=True)
    write_plan(begun)

    monkeypatch.setattr(platforms, "on_accelerator", lambda: not begun_on_accelerator)
    again = planned(algorithm="iql", steps=10**7)

    assert (again.path, again.task, again.env_steps) == (begun.path, begun.task, begun.env_steps)
    assert (again.batch_growth > 1) == begun_on_accelerator


TABLE = r"""
import json, re
import numpy as np
import tests.conftest
import jaxmarl_ltl as jl
from jaxmarl_ltl.training.loop import Seeds, Trainer

learner = jl.make_learner("stag_hunt", "nashq", num_envs=4, rollout_steps=2, guidance="off")
tables = []
for count in (2, 1):
    with jl.using_devices(count):
        trainer = Trainer(Seeds(learner, [0]))
        tables.append(trainer.advance(trainer.start(), 20)[0].state.params["q"])
    if count == 2:
        text = trainer._chunk.compiled.as_text()
        sent = re.findall(r"= (.*) (?:all-|collective-)[a-z-]+\(", text)
        sizes = [np.prod(json.loads(x)) for shapes in sent for x in re.findall(r"\[.*?\]", shapes)]
assert 0 < max(sizes) < tables[0].shape[1] / 10, sent
assert tables[0].any()
np.testing.assert_allclose(*tables, atol=1e-6)
"""


@pytest.mark.long
def test_two_devices_learn_the_same_table_of_nash_q_and_send_nothing_of_its_size():
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", TABLE], env=variables, cwd=ROOT, check=True)


@pytest.mark.long
def test_a_guided_run_is_the_same_on_two_devices(tmp_path):
    def guided(name):
        more = "--set", "guidance=on", "--checkpoint-steps", UPDATE, "--keep", 16
        words = command(tmp_path / name, "ippo", 1, 16, *more)
        return ["restarts=0" if word == "restarts=0.5" else word for word in words]

    _, errors = finish(start([guided("two"), [*guided("one"), "--devices", 1]], devices=2))

    assert "Using 2 of 2 devices" in errors
    (one, params), (two, other_params) = (saved(tmp_path / name, 3) for name in ("one", "two"))
    assert one["state"]["episodes"]["aids"]["guide"]["visits"].any()
    for ours, theirs in (
        (one["state"]["episodes"], two["state"]["episodes"]),
        (params, other_params),
    ):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), ours, theirs)
