"""Shared file systems, schedulers, full disks and interrupted writes."""

import os
import resource
import signal
import subprocess
import sys

import jax
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core import machine, storage
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.runs import saving
from jaxmarl_ltl.runs.saving import deferred_signals
from jaxmarl_ltl.tasks.task import Task
from jaxmarl_ltl.training import memory

HOLDER = """
import pathlib, socket, sys
socket.gethostname = lambda: sys.argv[2]
from jaxmarl_ltl._core import storage
storage._LEASE_SECONDS, storage._HEARTBEAT_SECONDS = 1.5, 0.1
with storage.sole_writer(folder := pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
    storage.write_text(folder / "late", "")
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """A process that holds the folder, as if on another host."""
    monkeypatch.setattr(storage, "_LEASE_SECONDS", 1.5)
    command = [sys.executable, "-c", HOLDER, tmp_path, "elsewhere"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.long
def test_a_second_writer_is_refused_until_the_first_is_killed(holder, tmp_path):
    with pytest.raises(jl.UserError, match="Another process"):
        jl.train("stag_hunt", out=tmp_path)
    holder.kill()
    holder.wait()
    assert "elsewhere" in (tmp_path / ".locks/lease").read_text()

    with storage.sole_writer(tmp_path):
        assert "elsewhere" not in (tmp_path / ".locks/lease").read_text()


@pytest.mark.long
def test_a_lease_that_a_kill_left_empty_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_SECONDS_TO_SIGN", 0.1)
    (lease := tmp_path / ".locks/lease").parent.mkdir()
    lease.touch()
    with storage.sole_writer(tmp_path):
        assert str(os.getpid()) in lease.read_text()


def test_a_suspended_writer_that_lost_its_folder_writes_no_more(holder, tmp_path):
    holder.send_signal(signal.SIGSTOP)
    with storage.sole_writer(tmp_path):
        holder.send_signal(signal.SIGCONT)
        assert "has taken over" in holder.communicate("\n")[1]
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize(
    ("line", "limits"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/step_0": "max", "slurm/job_7": 4096, "": 8192}),
        ("5:cpu,memory:/slurm/job_7", {"memory/slurm/job_7": 2**62, "memory/slurm": 4096}),
        ("0::/", {"": 4096}),
    ],
)
def test_the_least_limit_of_the_nested_groups_counts(line, limits, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"2:pids:/other\n{line}\n")
    for folder, limit in limits.items():
        name = "memory.max" if line.startswith("0") else "memory.limit_in_bytes"
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / name).write_text(f"{limit}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)

    assert memory.device_bytes() == 4096


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 500, "cpu/cpu.cfs_period_us": 1000}, 1),
    ],
)
def test_a_containers_quota_limits_the_cores(line, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": f"2:cpuset:/other\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)

    assert machine.usable_cores() == cores


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_seeds_past_a_ulimit_are_refused_before_compiling(limit, tmp_path, monkeypatch):
    limits = {limit: (2**31, 2**31)}
    monkeypatch.setattr(resource, "getrlimit", lambda x: limits.get(x, [resource.RLIM_INFINITY]))
    monkeypatch.setattr(Task, "settled", lambda *_: pytest.fail("a game was compiled"))
    many, message = {"seeds": 10_000, "out": tmp_path}, "and the device has 2.0. Use fewer seeds"

    with pytest.raises(jl.UserError, match=message):
        jl.train("stag_hunt", **many)
    with pytest.raises(jl.UserError, match=message):
        jl.sweep("stag_hunt", vary={"gamma": [0.9, 1]}, **many)
    cells = jl.run_study("quick", tasks=["stag_hunt"], algorithms=["ippo"], **many).cells
    assert message in cells[0].error


def test_running_out_of_memory_is_explained(tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(saving, "Trainer", exhausted)
    with pytest.raises(jl.UserError, match=r"ran out of memory\. Use fewer seeds"):
        jl.train("stag_hunt", out=tmp_path, guidance="off")


@pytest.mark.long
def test_a_very_large_training_logs_its_progress_in_python(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(saving, "_LARGE_UPDATE", 16)
    small = {"steps": 16, "num_envs": 2, "rollout_steps": 4, "hidden": [2], "episodes": 4}
    jl.train("stag_hunt", seeds=2, out=tmp_path, guidance="off", **small)
    for text in "Compiling", "Starting 2 seeds", "Training: 8 of 16 steps", "Evaluating":
        assert text in caplog.text


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"])
def test_a_schedulers_signal_waits_for_the_save(name, monkeypatch):
    number, raised = signal.Signals[name], []
    monkeypatch.setattr(signal, "raise_signal", raised.append)
    usual = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(KeyboardInterrupt), deferred_signals():
        os.kill(os.getpid(), number)
    assert (raised, signal.signal(number, usual)) == ([number], signal.SIG_DFL)


def test_a_signal_that_the_program_handles_stops_nothing():
    heard = []
    usual = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    with deferred_signals() as received:
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, usual)
    assert (heard, received) == ([1], [])


def command(setup, *arguments, **how):
    program = f"{setup}\nfrom jaxmarl_ltl.cli import main\nraise SystemExit(main())"
    arguments = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, **how)


ON_IMPORT = """
import os, signal, sys
def hear(event, arguments):
    if event == "import" and arguments[0] == "jax":
        try:
            {}
        except BaseException:
            pass
sys.addaudithook(hear)
"""
IN_A_CALLBACK = """
import gc, signal, sys
def interrupt(*_):
    if hasattr(sys.modules.get("jaxmarl_ltl.tasks.files"), "load_task") and (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
    ):
        gc.callbacks.remove(interrupt)
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.callbacks.append(interrupt)
sys.addaudithook(lambda event, _: event == "open" and gc.collect(0))  # the command seldom collects
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "setup",
    [
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        + ON_IMPORT.format("signal.raise_signal(signal.SIGINT)"),
        IN_A_CALLBACK,
    ],
    ids=["in-an-import", "in-the-collector"],
)
def test_ctrl_c_is_never_swallowed_and_prints_no_traceback(setup, tmp_path):
    ended = command(setup, "run", "coins", cwd=tmp_path)
    assert (ended.returncode, ended.stderr.splitlines()[-1]) == (130, "Interrupted.")
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize(("name", "platforms"), [("report", "cpu"), ("run", "None")])
def test_commands_leave_the_gpu_to_others(name, platforms):
    read = "*map(os.environ.get, ['XLA_PYTHON_CLIENT_PREALLOCATE', 'JAX_PLATFORMS'])"
    setup = ON_IMPORT.format(f"print({read}, flush=True); os._exit(0)")
    assert command(setup, name, env={}).stdout.split() == ["false", platforms]


def test_a_study_takes_a_number_of_devices(cli):
    assert "JAX finds" in cli("study", "quick", "--devices", "99", status=2).err


def test_an_interrupted_write_does_not_stop_the_cache_from_growing(tmp_path):
    (folder := tmp_path / "jaxmarl-ltl").mkdir()
    (folder / "cut-cache").write_bytes(b"half")
    program = "import jax, jaxmarl_ltl as jl; jl.cache_compilations(); jax.jit(jax.numpy.sin)(1.)"
    env = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], env=env, check=True)

    assert [path.name[:7] for path in folder.glob("*-cache")] == ["jit_sin"]


def test_a_failed_write_names_its_file(tmp_path):
    (tmp_path / "report.json.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left.*report\.json'"):
        storage.write_json(tmp_path / "report.json", [])
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_checkpoint_that_does_not_fit_gets_one_message(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000))"
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    ended = command(limit, "run", "stag_hunt", "--steps", 100, "--out", tmp_path, env=env)

    assert ended.stderr.splitlines()[-1].startswith(f"error: Cannot save {tmp_path}")
    assert (ended.returncode, len(ended.stderr.splitlines()) < 6) == (2, True), ended.stderr


X64 = [
    *(("ippo", env) for env in ENVIRONMENTS),
    *((name, "stag_hunt") for name in ("pr2_ippo_cer", "pr2_iql_cer", "nashq_cer")),
    *((name, "flatland") for name in ("contract_iql", "pqn_vdn", "icpo", "lagrangian_ippo")),
    ("nashq", "coins"),
    ("nashq", "pursuit/capture_3"),
]


@pytest.mark.long
@pytest.mark.parametrize(("algorithm", "task"), X64)
def test_training_keeps_its_types_under_x64(algorithm, task):
    settings = {"representation": "network"} if algorithm == "nashq" else {}
    with jax.enable_x64():
        learner = jl.make_learner(task, algorithm, steps=64, **settings)
        state = jax.eval_shape(learner.init, jax.random.key(0))
        after = jax.eval_shape(learner.update, state)[0]
    assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, state)
