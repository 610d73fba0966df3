import json
import shutil
import time
from pathlib import Path

import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.runs import driver, folders
from jaxmarl_ltl.runs.saving import Recording
from jaxmarl_ltl.tasks.defaults import FORMULA_DEFAULTS, GUIDED_STEPS
from jaxmarl_ltl.tasks.files import load_task
from jaxmarl_ltl.training.loop import Trainer

QUICK = {"seeds": 2, "seed": 3, "steps": 50_000, "max_moves": 4, "episodes": 500, "hidden": [16]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "première run"
    return jl.train("stag_hunt", out=folder, learning_rate=0.02, **QUICK)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "moved")


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(driver, "train_runs", lambda *_: pytest.fail("it trained again"))


def repeat(folder, **changes):
    return jl.train("stag_hunt", out=folder, **QUICK | {"learning_rate": 0.02} | changes)


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit_manifest(folder, **changes):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_run_learns_and_records(original):
    evaluation, curves = original.evaluation, original.curves

    assert (original.seeds, original.env_steps) == ((3, 4), 13 * 4096)
    assert all(result.certificate().certified for result in evaluation.seeds.values())
    assert evaluation.random_play.satisfaction[0] == pytest.approx(11 / 128, abs=0.05)
    assert set(original.seconds) == {"compile", "train", "evaluate"}
    assert len(curves) == 13 * 2 * 2
    assert curves["satisfaction"][0] < 0.2 < 0.9 < curves["satisfaction"][-1]
    assert curves[-1].tolist()[:3] == (original.env_steps, 4, "player_1")


def test_a_moved_folder_reopens_and_evaluates_as_stored(original, copy):
    before = contents(copy)
    assert jl.evaluate(copy) == original.evaluation
    assert jl.evaluate(copy, seed=1).random_play != original.evaluation.random_play
    assert contents(copy) == before


def test_a_policy_takes_a_seat_beside_a_strangers(original):
    hare = jl.Policy(lambda params, carry, obs, mask, key: (0, carry))
    profile = [hare, original.policy(seed=4, agent="player_1")]
    assert jl.evaluate_policies(original.game, [profile], episodes=50)[0].successes == (0, 0)
    with pytest.raises(jl.UserError, match=r"its seeds are \[3, 4\]"):
        original.policy(seed=0)
    with pytest.raises(jl.UserError, match="no agent 2"):
        original.policy(agent=2)


def test_repeating_a_finished_run_changes_nothing(original, copy, no_training, caplog):
    before = contents(copy)
    assert repeat(copy).evaluation == original.evaluation
    assert contents(copy) == before
    assert "already holds this run" in caplog.text


def test_other_settings_never_overwrite(copy):
    before = contents(copy)
    with pytest.raises(jl.UserError, match="epochs is 1 there and 3 here"):
        repeat(copy, epochs=3)
    assert contents(copy) == before


def test_a_run_keeps_a_default_that_has_changed_but_not_a_choice_that_is_dropped(
    original, copy, no_training, monkeypatch
):
    monkeypatch.setitem(FORMULA_DEFAULTS["ppo"], "gamma", 0.5)
    assert repeat(copy).task == original.task
    with pytest.raises(jl.UserError, match=r"learning_rate is 0\.02 there"):
        jl.train("stag_hunt", out=copy, **QUICK)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jl.UserError, match="not empty"):
        repeat(tmp_path)
    with pytest.raises(jl.UserError, match="Cannot write"):
        repeat(tmp_path / "notes.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_run_stopped_during_evaluation_keeps_its_training(original, copy, no_training):
    (copy / "satisfaction_report.json").unlink()
    assert repeat(copy).evaluation == original.evaluation


@pytest.mark.long
def test_a_run_stopped_during_its_save_starts_again(original, copy):
    (copy / "satisfaction_report.json").unlink()
    [checkpoint] = (copy / "checkpoints").iterdir()
    checkpoint.rename(f"{checkpoint}.partial")

    with pytest.raises(jl.UserError, match="no final checkpoint"):
        jl.load_run(copy)
    assert repeat(copy).evaluation == original.evaluation


def test_default_folders_follow_the_resolved_settings():
    def folder(task="coins", seeds=(0,), **overrides):
        return folders.default_folder(load_task(task, overrides=overrides), "ippo", seeds)

    assert folder().parent == Path("exports/coins/own_coin_first_2/ippo")
    assert folder() == folder("CoinsClassicConstraint", regrow_rate=5e-3, epochs=1.0)
    assert len({folder(), folder(seeds=(1,)), folder(epochs=3), folder(max_cycles=9)}) == 4


@pytest.mark.long
@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_a_choice_that_equals_a_default_is_not_confused_with_an_open_one(
    order, tmp_path, monkeypatch
):
    """Guidance raises a budget that is left open, but not the same budget when it is chosen."""
    monkeypatch.chdir(tmp_path)

    def begin(chooses, out=None):
        given = {"formula": "F mirrored", "guidance": "on"} | (
            {"steps": 200_000} if chooses else {}
        )
        task = load_task("stag_hunt", None, given, "ippo")
        plan = driver.settle(driver.draft_run(task, "ippo", [0], out, Recording()))
        plan.path.mkdir(parents=True, exist_ok=True)
        folders.write_plan(plan)
        return plan.path, plan.task.training.steps

    first, second = begun = [begin(chooses) for chooses in order]

    assert first[0] != second[0]
    assert {first[1], second[1]} == {200_000, GUIDED_STEPS}
    assert [begin(chooses) for chooses in order] == begun
    refusal = "holds this run with 200,704 steps" if order[0] else r"training\.steps is"
    with pytest.raises(jl.UserError, match=refusal):
        begin(order[1], out=first[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_manifest(f, format=4), "format 4.*Upgrade"),
        (lambda f: edit_manifest(f, env_version=0), "trained on version 0"),
        (lambda f: edit_manifest(f, automata=None), "damaged"),
        (lambda f: (f / "run.json").write_text('{"format": 1'), "damaged"),
        (lambda f: (f / "run.json").unlink(), "not a run folder"),
        (lambda f: [p.write_bytes(b"") for p in contents(f / "checkpoints")], "damaged"),
    ],
)
def test_unusable_folders_are_explained_and_untouched(copy, damage, message):
    damage(copy)
    before = contents(copy)
    with pytest.raises(jl.UserError, match=message):
        jl.evaluate(copy)
    assert contents(copy) == before


@pytest.mark.parametrize("seeds", [0, [], [1, 1], [-1], 1.5])
def test_bad_seeds(seeds, tmp_path):
    with pytest.raises(jl.UserError, match="seed"):
        jl.train("stag_hunt", seeds=seeds, out=tmp_path)


@pytest.mark.parametrize(
    ("owner", "slow", "stage"),
    [
        (Trainer, "__init__", "compile"),
        (Trainer, "start", "train"),  # where any search for guidance runs
        (Trainer, "advance", "train"),
        (jl.Run, "measure", "evaluate"),
    ],
)
def test_time_is_counted_under_the_stage_that_spent_it(owner, slow, stage, tmp_path, monkeypatch):
    day, days, clock, work = 86_400, [], time.perf_counter, getattr(owner, slow)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + day * len(days))
    monkeypatch.setattr(owner, slow, lambda *given: days.append(1) or work(*given))

    seconds = repeat(tmp_path / "run", steps=1000).seconds

    assert {name: x // day for name, x in seconds.items() if x > day} == {stage: len(days)}


def test_a_folder_of_format_1_opens_whole():
    run = jl.load_run(Path(__file__).parent / "format_1")

    assert (run.task.name, run.algorithm, run.seeds) == ("stag_hunt/sustained_stag", "ippo", (0, 1))
    assert run.curves["env_steps"][-1] == run.env_steps
    assert run.seconds["train"] > 0
    assert run.evaluation.summary()["certified"] == 2
    assert min(jl.evaluate(run, 1000).summary()["worst"]) > 0.97
