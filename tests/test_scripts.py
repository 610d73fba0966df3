import re
import runpy
from pathlib import Path

import pytest

import jaxmarl_ltl as jl

ROOT = Path(__file__).parents[1]
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in p.read_text()]


def test_the_training_script_learns(capsys):
    runpy.run_path(ROOT / "scripts/train.py")["main"](seeds=2, steps=100_000)
    output = capsys.readouterr().out
    scores = [float(score) for score in re.findall(r"satisfaction \(([\d.]+)", output)]
    assert len(scores) == 2
    assert min(scores) > 0.9


def test_the_comparison_script_counts_atoms(capsys):
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(ROOT / "scripts/compare.py")["main"]("stag_hunt", steps=40)
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("40 steps in 2 episodes", "no difference")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_documented_python_runs_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))

    exec(code, {})

    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


def test_the_algorithm_benchmark_prints_a_row_per_run(capsys, tmp_path):
    main = runpy.run_path(ROOT / "scripts/bench_algorithms.py")["main"]
    main(tmp_path, tasks=("stag_hunt",), seeds=(2,), algorithms=("hc_ippo",), steps=64)
    *_, row = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\| stag_hunt \| hc_ippo \| 0\.\d+, 0\.\d+ \| 0 of 2 \| 64 \|.*", row)


def test_the_counterfactual_benchmark_finds_when_a_target_is_met():
    script = runpy.run_path(ROOT / "scripts/bench_counterfactual.py")
    formula = script["sequence_formula"]("SH")
    assert formula == "F (both_stag & X (both_hare))"
    learner = jl.make_learner("stag_hunt", formula=formula, steps=128, num_envs=2, hidden=[])
    assert script["steps_to_reach"](learner, range(2), target=0.5, checks=2) == [64, 64]


def test_the_shield_benchmark_counts_violations_with_and_without_a_shield():
    failures = runpy.run_path(ROOT / "scripts/bench_shields.py")["failures"]
    unshielded, shielded = (jl.make("flatland", shield=kind) for kind in (None, "contract"))
    assert failures(unshielded, 20_000)[0] > 0
    assert failures(shielded, 20_000) == [0, 0]


def test_the_safe_learning_benchmark_marks_an_unrealizable_shield(capsys, tmp_path):
    main = runpy.run_path(ROOT / "scripts/bench_safe_learning.py")["main"]
    main(tmp_path, tasks=("connector",), algorithms=("shielded_iql",))
    assert "| connector | shielded_iql | unrealizable |" in capsys.readouterr().out
