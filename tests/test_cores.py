"""On a CPU, seeds and shares of the episodes run side by side, and that changes no result."""

import dataclasses
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core import executables, platforms
from jaxmarl_ltl._core.executables import Executable
from jaxmarl_ltl._core.platforms import fetch
from jaxmarl_ltl.evaluation import play
from jaxmarl_ltl.training.loop import Seeds, Trainer
from tests.learners.test_ppo import SMALL, stag_hunt
from tests.learners.tiny import train_seeds


@pytest.fixture
def cores(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(executables, "CORES", count)
        monkeypatch.setattr(executables, "_CALLERS", [ThreadPoolExecutor(1) for _ in range(count)])

    return pretend


def program_of(function, *arguments, **how):
    return Executable(jax.jit(function).trace(*arguments), **how)


def test_calls_overlap_and_their_results_keep_their_order(cores, monkeypatch):
    def once_all_have_come(program, *arguments):
        meeting.wait()
        return call(program, *arguments)

    cores(3)
    meeting, call = threading.Barrier(3, timeout=60), Executable.__call__
    monkeypatch.setattr(Executable, "__call__", once_all_have_come)

    row = np.arange(128, dtype=np.float32)
    largest = program_of(lambda x: jax.lax.top_k(x, 2)[0][0], row)

    assert largest.side_by_side([(3 * row,), (row,), (2 * row,)]) == [381, 127, 254]


def test_an_error_in_one_call_reaches_the_caller(cores):
    cores(2)
    with pytest.raises(TypeError, match="Argument types differ"):
        program_of(jnp.square, 0).side_by_side([(1,), (np.zeros(3),), (2,)])


INTERRUPTED = """
import atexit, gc, os, signal, threading
import jax
from jaxmarl_ltl._core import executables

atexit.register(gc.freeze)  # as in a command. Otherwise JAX itself waits at the exit.
endless = jax.jit(lambda x: jax.lax.while_loop(lambda y: (y == y).all(), lambda y: y @ x, x))
eye = jax.numpy.eye(64)
program = executables.Executable(endless.trace(eye))
program.compiled
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    program.side_by_side([(eye,)] * 2)
except KeyboardInterrupt:
    raise SystemExit(130)
"""


@pytest.mark.long
def test_an_interrupted_command_exits_while_its_calls_still_run():
    assert subprocess.run([sys.executable, "-c", INTERRUPTED], timeout=120).returncode == 130


def test_a_users_callback_is_never_entered_twice_at_once(cores):
    def on_host(x):
        assert lock.acquire(blocking=False)
        time.sleep(0.02)
        lock.release()
        return x + 1

    cores(4)
    lock, zero = threading.Lock(), np.float32(0)
    program = program_of(lambda x: jax.pure_callback(on_host, zero, x), zero)

    assert program.side_by_side([(zero + i,) for i in range(4)]) == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["linalg.inv", "linalg.cholesky", "fft.fft2"])
def test_programs_that_could_deadlock_take_turns(cores, monkeypatch, name):
    cores(2)
    monkeypatch.setattr(executables, "_CALLERS", None)
    matrices, named = np.float32([[[2, 1], [1, 4]], [[5, 2], [2, 3]]]), attrgetter(name)

    found = program_of(named(jnp), matrices[0]).side_by_side([(x,) for x in matrices])

    np.testing.assert_allclose(found, named(np)(matrices), rtol=1e-5)


def test_calls_keep_the_callers_precision(cores):
    cores(2)
    with jax.enable_x64():
        assert program_of(jnp.negative, 0).side_by_side([(2**40,), (1,)]) == [-(2**40), -1]


def test_rows_can_be_donated_again_and_again_and_leave_their_source_alone(cores):
    cores(2)
    source = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)
    add = program_of(lambda x, step: {"x": x["x"] + step}, {"x": source[:1]}, 0, donate_argnums=0)

    result = add.row_by_row((add.row_by_row(({"x": source},), 1),), 10)

    np.testing.assert_array_equal(source.ravel(), np.arange(3 * 64))
    np.testing.assert_array_equal(fetch(result)["x"], source + 11)


@pytest.mark.parametrize("episodes", [15, 16, 203, 1000])
def test_every_episode_is_recorded_alike_on_any_number_of_cores(cores, monkeypatch, episodes):
    """Only the first 100 episodes are played whole, which not every number of cores divides."""

    def records(count):
        cores(count)
        return list(play.play(game, [jl.uniform_policy()] * 2, jax.random.key(0), episodes))

    game = jl.make("stag_hunt", max_moves=5)
    monkeypatch.setattr(play, "_LANES", 8)
    monkeypatch.setattr(play, "_WHOLE_STEPS", 100 * game.env.horizon)

    alone = records(1)

    assert sum(len(part.returns) for part in alone) == min(episodes, 100)
    for count in 2, 3, 5:
        jax.tree.map(np.testing.assert_array_equal, records(count), alone)


def test_a_mistake_on_any_core_is_reported(cores, monkeypatch):
    def seldom_wrong(params, carry, obs, mask, key):
        return jnp.where(jax.random.uniform(key) < 0.002, 7, 0), carry

    def is_refused(count, seed):
        cores(count)
        try:
            list(play.play(game, [jl.Policy(seldom_wrong)] * 2, jax.random.key(seed), 40))
        except jl.UserError:
            return True
        return False

    game = jl.make("stag_hunt", max_moves=5)
    monkeypatch.setattr(play, "_LANES", 8)

    alone = [is_refused(1, seed) for seed in range(12)]

    assert {*alone} == {False, True}
    assert [is_refused(5, seed) for seed in range(12)] == alone


@pytest.mark.long
def test_seeds_train_alike_one_by_one_and_as_an_accelerators_batch(cores, monkeypatch):
    cores(2)
    learner = jl.IPPO(stag_hunt(), SMALL, 3 * 256)
    apart, curve = train_seeds(learner, [5, 6, 7])

    monkeypatch.setattr(platforms, "on_accelerator", lambda: True)
    batch, other_curve = train_seeds(learner, [5, 6, 7])

    close = partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(close, apart.params, batch.params)
    jax.tree.map(close, [x.values for x in curve], [x.values for x in other_curve])


@pytest.mark.long
def test_each_seed_needs_room_for_its_state_and_each_core_for_its_work(cores):
    def needs(seeds, count):
        cores(count)
        return Trainer(Seeds(learner, range(seeds))).peak_bytes

    learner = jl.IPPO(stag_hunt(), dataclasses.replace(SMALL, hidden=()), 256)
    one = needs(1, 4)

    assert one < needs(3, 1) < needs(3, 2) < needs(3, 4) == 3 * one
