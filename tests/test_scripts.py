import re
import runpy
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.platforms import by_platform
from jaxmarl_ltl.cli.dispatch import COMMANDS
from jaxmarl_ltl.runs.folders import identity
from jaxmarl_ltl.tasks.files import load_task
from tests.helpers import true_atoms
from tests.own_games import Ladder

ROOT = Path(__file__).parents[1]


def script(name):
    return runpy.run_path(str(ROOT / "scripts" / name))


def test_every_script_is_run_by_some_test():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert not [path.name for path in ROOT.glob("scripts/*.py") if f'{path.name}"' not in tests]


@pytest.mark.long
def test_the_training_script_learns(capsys):
    script("train.py")["main"](seeds=2, steps=100_000)
    output = capsys.readouterr().out
    scores = [float(score) for score in re.findall(r"satisfaction \(([\d.]+)", output)]
    assert len(scores) == 2
    assert min(scores) > 0.9


@pytest.mark.long
def test_the_comparison_script_counts_atoms(capsys):
    with pytest.raises(SystemExit, match="0"):
        script("compare.py")["main"]("stag_hunt", steps=40)
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("40 steps in 2 episodes", "no difference")


@pytest.mark.long
def test_a_learner_on_public_names_learns_under_a_contract_without_a_violation(capsys):
    source = (ROOT / "scripts/masked_learner.py").read_text()
    assert set(re.findall(r"\bjl\.(\w+)", source)) <= set(jl.__all__)
    assert "from jaxmarl_ltl" not in source

    script("masked_learner.py")["main"](updates=30)
    learning, safety = capsys.readouterr().out.splitlines()
    first, last = map(float, re.findall(r"-?\d+\.\d+", learning))
    assert last > first + 0.1
    assert safety == "0 violations and 0 faults in 122,880 steps."

    script("masked_learner.py")["main"](updates=1, shield=False)
    assert int(capsys.readouterr().out.splitlines()[1].split()[0]) > 0


@pytest.mark.parametrize(
    "name", ["attention_torso.py", "reinforce.py", "own_atom.py", "key_door.py"]
)
def test_an_extension_uses_public_names_alone(name):
    source = (ROOT / "scripts" / name).read_text()
    assert set(re.findall(r"\bjl\.(\w+)", source)) <= set(jl.__all__)
    assert set(re.findall(r"\bgrid\.([A-Z]\w+)", source)) <= set(jl.grid.__all__)
    assert "jaxmarl_ltl." not in source


@pytest.mark.long
def test_the_attention_torso_has_a_gradient_under_both_families():
    torso = script("attention_torso.py")["Attention"]()
    for algorithm in ("ippo", "iql"):
        learner = jl.make_learner("coins", algorithm, network=torso, steps=64)
        state = jax.eval_shape(
            lambda key, own=learner: own.update(own.init(key))[0], jax.random.key(0)
        )
        assert "MultiHeadAttention_0" in str(jax.tree.structure(state.params))


@pytest.mark.long
def test_the_own_atom_is_true_when_the_players_are_adjacent():
    parts = script("own_atom.py")["parts"]
    game = jl.make_learner("coins", formula="F near", **parts).game
    start, columns = game.start(jax.random.key(0)), game.env.grid.columns
    cells, east = jnp.array([2, 4]) + 3 * columns, jnp.ones(2, jnp.int32)
    start = start.replace(env=start.env.replace(cells=cells, facings=east))

    _, outcome = jax.jit(game.advance)(jax.random.key(0), start, jnp.array([1, 0]))

    assert "near" in true_atoms(game.env, outcome.labels)
    assert outcome.rewards.tolist() == pytest.approx([1.05, 1.05])


@pytest.mark.long
def test_reinforce_is_killed_and_resumes_and_gets_a_report(cli, tmp_path):
    file = ROOT / "scripts/reinforce.py"
    command = [sys.executable, file, "--out", tmp_path / "run", "--steps", "200000"]
    with subprocess.Popen(command) as first:
        while first.poll() is None and not list(tmp_path.glob("run/checkpoints/*[0-9]")):
            time.sleep(0.01)
        first.kill()
    assert not (tmp_path / "run/satisfaction_report.json").exists()

    printed = subprocess.check_output(command, text=True)

    assert min(map(float, re.findall(r"\d\.\d+", printed.partition(";")[0]))) > 0.9
    assert "reinforce:Reinforce" in (tmp_path / "run/report/report.html").read_text("utf-8")
    assert "--import reinforce" in cli("nashconv", "run", status=2).err
    assert "Exact best responses" in cli("nashconv", "run", "--import", str(file)).out


@pytest.mark.long
def test_the_gpu_check_refuses_a_cpu_and_reports_a_step_that_differs(monkeypatch, capsys):
    names = script("gpu_check.py")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    with pytest.raises(SystemExit, match="2"):
        names["main"]()

    class Fickle(Ladder):
        def observe(self, state):
            return by_platform(super().observe(state), cpu=jnp.abs, accelerator=jnp.zeros_like)

    for env, passes in (Ladder(), True), (Fickle(), False):
        check = partial(names["steps_as_on_a_cpu"], jl.make(env, formula="F a_top"))
        assert names["passes"]("alike", check) == passes
    assert "obs.view" in capsys.readouterr().out


def test_the_gpu_check_keeps_a_cpu_beside_the_platform_that_is_named(monkeypatch):
    settings = {}
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    with pytest.raises(SystemExit, match="2"):
        script("gpu_check.py")["main"]()
    assert settings["jax_platforms"] == "cuda,cpu"


@pytest.mark.long
def test_the_algorithm_benchmark_prints_a_row_per_run(capsys, tmp_path):
    main = script("bench_algorithms.py")["main"]
    main(tmp_path, tasks=("stag_hunt",), seeds=(2,), algorithms=("hc_ippo",), steps=64)
    *_, row = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\| stag_hunt \| hc_ippo \| 0\.\d+, 0\.\d+ \| 0 of 2 \| 64 \|.*", row)


@pytest.mark.long
def test_the_counterfactual_benchmark_finds_when_a_target_is_met():
    names = script("bench_counterfactual.py")
    formula = names["sequence_formula"]("SH")
    assert formula == "F (both_stag & X (both_hare))"
    learner = jl.make_learner("stag_hunt", formula=formula, steps=128, num_envs=2, hidden=[])
    assert names["steps_to_reach"](learner, range(2), target=0.5, checks=2) == [64, 64]


@pytest.mark.long
def test_the_shield_benchmark_counts_violations_with_and_without_a_shield():
    failures = script("bench_shields.py")["failures"]
    unshielded, shielded = (jl.make("flatland", shield=kind) for kind in (None, "contract"))
    assert failures(unshielded, 20_000)[0] > 0
    assert failures(shielded, 20_000) == [0, 0]


@pytest.mark.long
def test_the_safe_learning_benchmark_marks_an_unrealizable_shield(capsys, tmp_path):
    main = script("bench_safe_learning.py")["main"]
    main(tmp_path, tasks=("connector",), algorithms=("shielded_iql",))
    assert "| connector | shielded_iql | unrealizable |" in capsys.readouterr().out


@pytest.mark.long
def test_the_shield_benchmark_searches_and_times(capsys):
    main = script("bench_shields.py")["main"]
    main(("search", "throughput"), ("flatland",), algorithms=("ippo", "contract_ippo"), repeats=1)
    search, throughput = capsys.readouterr().out.splitlines()
    assert search.endswith("81 states, 4 profiles, 3 for the bandit")
    assert re.search(r"contract_ippo \d\.\d\d$", throughput)


@pytest.mark.long
def test_the_evaluation_benchmark_counts_one_compilation(capsys, tmp_path):
    script("bench_batch_evaluation.py")["main"]("stag_hunt", 3, episodes=10, out=tmp_path)
    assert capsys.readouterr().out.startswith("3 checkpoints compiled the evaluation 1 time(s).")


@pytest.mark.long
def test_the_equilibrium_benchmark_gives_both_learners_exact_figures(capsys, tmp_path):
    script("bench_equilibria.py")["main"](("convergence",), 1, tmp_path, ("pursuit/classic_2",), 64)
    rows = re.findall(r", (\w+), seed 0: NashConv (\d\.\d+)", capsys.readouterr().out)
    assert [algorithm for algorithm, _ in rows] == ["ippo_reg", "ippo"]
    assert all(float(nashconv) > 0.5 for _, nashconv in rows)  # they have hardly trained


@pytest.mark.long
def test_the_statistics_benchmark_counts_intervals_that_hold(capsys):
    script("bench_statistics.py")["main"](trials=5)
    shares = re.findall(r"([\d.]+)%, width", capsys.readouterr().out)
    assert len(shares) == 24
    assert sum(map(float, shares)) / 24 > 90


@pytest.mark.long
def test_the_solver_benchmark_agrees_with_storm(stormpy):
    command = [sys.executable, ROOT / "scripts/bench_models.py", "--states", "300"]
    *_, ours, storms = subprocess.check_output(command, text=True).splitlines()
    assert float(ours.split()[-1]) == pytest.approx(float(storms.split()[-1]))


@pytest.mark.long
def test_no_play_beats_the_shield_of_a_large_team(capsys):
    script("bench_large_teams.py")["main"](("search", "play"), teams=(12,), steps=32_000)
    found = re.findall(
        r"(\d+) violations, (\d+) faults \(unshielded (\d+)", capsys.readouterr().out
    )
    assert [own[:2] for own in found] == [("0", "0")] * 2
    assert all(int(own[2]) > 0 for own in found)


@pytest.mark.long
def test_the_results_table_has_a_learner_where_no_shield_can_be_had():
    tasks = "rware/queue_yield_protocol", "rware/all_agents_avoid_goal"
    found = map(script("results_table.py")["safe_learner"], tasks)
    assert list(found) == ["contract_ippo", "lagrangian_ippo"]


@pytest.mark.long
def test_the_results_table_reads_the_runs_that_it_has(capsys, tmp_path):
    main = partial(script("results_table.py")["main"], tmp_path, ("stag_hunt",), seeds=1, steps=64)
    rows = []
    for train in False, True, False:
        main(train=train)
        rows.append(capsys.readouterr().out.splitlines()[-1])
    assert rows[0].endswith("| 1.000 | `ippo` |  | not run |")
    assert rows[1] == rows[2]
    _, _, random_play, *_, learned, _ = rows[1].split("|")
    assert [float(random_play), float(learned)] == pytest.approx([1 / 11] * 2, abs=0.02)


@pytest.mark.long
def test_the_benchmark_of_parts_changes_one_setting_at_an_equal_budget():
    def settings(task, algorithm="ippo", preset=None, **overrides):
        return identity(load_task(task, preset, overrides, algorithm), algorithm, [0], 1)

    for base, aids in script("bench_parts.py")["CASES"].values():
        for aid in aids:
            without, aided = settings(**base), settings(**base | aid)
            changed = [key for key, value in aided.items() if without.get(key) != value]
            assert [key.partition(".")[2] for key in changed] == list(aid)


@pytest.mark.long
def test_the_guidance_benchmark_gives_both_runs_the_same_budget(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    main = script("bench_guidance.py")["main"]
    main(tasks=("jugs",), algorithms=("ippo",), steps=4096, episodes=10, out=tmp_path)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("jugs")]
    assert [line.partition(":")[0] for line in lines] == [
        "jugs, ippo, guidance on, 0.0041M steps",
        "jugs, ippo, guidance off, 0.0041M steps",
    ]


@pytest.mark.long
@pytest.mark.parametrize("name", ["tuning_tasks.py", "held_out_tasks.py"])
def test_the_tasks_for_guidance_are_games_with_a_formula_for_each_agent(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    for env, formula in script(name)["TASKS"].values():
        assert len(jl.make(env, formula=formula).automata) == env.num_agents


@pytest.mark.long
def test_the_linear_program_of_the_constraints_benchmark_gives_worked_values(monkeypatch):
    """Two miners who may never risk a fall dig at the surface for ten steps, at 0.5 a step. If they
    may, they descend three times and then dig seven times, at 4 a step."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    best_return, mine = (
        script("bench_constraints.py")["best_return"],
        script("constrained_games.py"),
    )
    games = (jl.make(mine["Mine"](), constraints=[("F fall", "<=", limit)]) for limit in (0, 1))
    assert list(map(best_return, games)) == pytest.approx([10, 56])


@pytest.mark.long
@pytest.mark.parametrize(("name", "gain"), [("Reach", 1.0), ("Regulator", 0.618)])
def test_the_optima_of_the_continuous_benchmark_are_what_a_controller_earns(name, gain):
    env = script("bench_continuous.py")[name]()

    def step(state, _):
        space = env.action_space
        after, outcome = env.transition(state, jnp.clip(-gain * state[0], space.low, space.high), 0)
        return after, outcome.rewards.sum()

    def team_return(key):
        return jax.lax.scan(step, env.reset(key), length=env.horizon)[1].sum()

    earned = jax.vmap(team_return)(jax.random.split(jax.random.key(0), 100_000)).mean()
    assert earned == pytest.approx(env.optimum(), rel=0.005)


@pytest.mark.long
def test_the_seats_benchmark_finds_when_a_curve_reaches_a_level(tmp_path):
    steps_to_reach = script("bench_seats.py")["steps_to_reach"]
    run = jl.train(
        Ladder(), formula="F a_top", steps=256, num_envs=8, rollout_steps=8, out=tmp_path
    )
    assert (steps_to_reach(run, 0), steps_to_reach(run, 1.1)) == ([64], [None])


@pytest.mark.long
def test_the_compiling_benchmark_counts_no_program_for_another_budget(tmp_path):
    timed = partial(script("bench_compiling.py")["timed"], sys.executable, ROOT, tmp_path)
    first, second = (timed(["--steps", steps, "--episodes", "100"]) for steps in ("9000", "20000"))
    assert first.compiled > second.compiled == 0


def test_the_commands_benchmark_covers_every_command_and_sees_a_failure(tmp_path):
    bench = script("bench_commands.py")
    assert set(bench["COMMANDS"]) == set(COMMANDS)
    assert bench["timed"](["automaton", "F ("], tmp_path).status == 2
    assert "error:" in (tmp_path / "output.txt").read_text("utf-8")


def test_the_functions_benchmark_covers_every_public_function(monkeypatch, tmp_path):
    bench, public = script("bench_functions.py"), set()
    for prefix in "", "grid.", "models.", "reference.":
        module = getattr(jl, prefix[:-1], jl)
        found = {name: getattr(module, name) for name in module.__all__}
        public |= {prefix + k for k, x in found.items() if callable(x) and not isinstance(x, type)}
    assert bench["ARGUMENTS"].keys() | bench["BY_COMMANDS"] == public

    monkeypatch.chdir(tmp_path)
    assert bench["cpu_seconds"]("load_reward_machine", bench["Inputs"]("large")) > 0


def test_the_hook_for_offline_search_carries_the_workers_text(tmp_path):
    (workers := tmp_path / "assets/javascripts/workers").mkdir(parents=True)
    (workers / "search.abc.js").write_text('find("it")\n')
    (tmp_path / "search").mkdir()
    hook = script("offline_search.py")
    hook["on_post_build"](SimpleNamespace(site_dir=tmp_path))
    assert r'new Blob(["find(\"it\")\n"]' in (tmp_path / hook["SCRIPT"]).read_text()
