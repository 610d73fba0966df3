"""Run folders of format 1, which has no fingerprint. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.experiments import runs

FOLDER = Path(__file__).parent / "format_1_learners"


@pytest.mark.parametrize("name", ["ppo", "q", "nashq", "shielded", "lagrangian"])
def test_it_opens_and_evaluates_as_it_did(name):
    stored = json.loads((FOLDER / name / "satisfaction_report.json").read_text())["seeds"][0]
    run = jl.load_run(FOLDER / name)

    for evaluation in run.evaluation, jl.evaluate(run):
        found = evaluation.to_json()["seeds"][0]
        for key in {"satisfaction", "team_return"} & stored.keys():
            assert found[key] == pytest.approx(stored[key], abs=0.05)
        assert found.get("training_violations") == stored.get("training_violations")
    assert run.rules is None
    assert (run.shield is not None) == (name == "shielded")


def test_repeating_its_command_finds_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = jl.load_run(FOLDER / "ppo")
    shutil.copytree(run.path, usual := runs.default_folder(run.task, "ippo", [0]))
    again = jl.train("stag_hunt", steps=20_000, hidden=[8], episodes=500)
    assert (again.path, again.rules) == (usual.absolute(), None)


def test_violations_are_not_counted_from_shortened_curves(tmp_path):
    path = shutil.copytree(FOLDER / "lagrangian", tmp_path / "[run]")
    whole = jl.load_run(path).training_violations()
    lines = (path / "curves.csv").read_text().splitlines(keepends=True)
    (path / "curves.csv").write_text("".join(lines[:3]))

    run = jl.load_run(path)

    assert run.training_violations() == {}
    assert run.evaluation.training_violations == whole != {0: 0}
    assert len(run.profile()) == 2
