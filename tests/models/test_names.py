"""Labels and other names stay what they are, in formulas and through DRN."""

import dataclasses
import json

import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl import models
from tests.models.oracles import build

TWINS = [("x<1", "x>1"), ("goal", "Goal"), ("成功", "失败"), ("a b", "a_b"), ("true", "TRUE")]
AWKWARD = [
    'say "hi"',
    "car[0]",
    "a // b",
    "//",
    "50%22",
    "two\nlines",
    " padded ",
    "@x",
    "[",
    "é\u00a0",
]


def fork(first, second):
    model = build({0: {0: {1: 0.25, 2: 0.75}}}, [])
    return dataclasses.replace(model, labels={first: np.arange(3) == 1, second: np.arange(3) == 2})


@pytest.mark.parametrize("names", TWINS, ids=str)
def test_a_quoted_label_is_looked_up_whole(cli, stormpy, tmp_path, names):
    models.write_drn(fork(*names), tmp_path / "m.drn")
    for name, value in zip(names, (0.25, 0.75), strict=True):
        for question in ["--formula", f'F "{name}"'], ["--property", f'P=? [F "{name}"]']:
            found = json.loads(cli("check", "m.drn", *question, "--json").out)
            assert found["value"] == pytest.approx(value)
            assert name in found["question"]


def test_a_bare_name_that_two_labels_share_is_refused():
    with pytest.raises(jl.FormulaError, match=r'could be "x[<>]1" or "x[<>]1"'):
        models.check(fork("x<1", "x>1"), "F x_1")
    with pytest.raises(jl.FormulaError, match='Unknown label "GOAL"'):
        models.check(fork("goal", "hole"), 'F "GOAL"')


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ('F "a" & "b"', ("F (a & b)", "(F a) & b")),
        ('"a" | "b" U "a"', ("(a | b) U a", "a | (b U a)")),
        ('!X "a" | "b"', ("!X (a | b)", "(!X a) | b")),
        ('F ("a" => "b" <=> "a")', ("(a -> (b <-> a))", "((a -> b) <-> a)")),
    ],
)
def test_quoted_labels_that_prism_would_group_otherwise_are_refused(text, readings):
    model = fork("a", "b")
    with pytest.raises(jl.FormulaError) as refusal:
        models.check(model, text, horizon=2)
    for reading in readings:
        assert reading in str(refusal.value)
        quoted = reading.replace("a", '"a"').replace("b", '"b"')
        assert 0 <= models.check(model, quoted, horizon=2).value <= 1


@pytest.mark.parametrize("name", AWKWARD)
def test_any_name_survives_drn(tmp_path, name):
    model = build({0: {0: {1: 1}, 1: {2: 1}}}, [2], rewards={0: {1: 5}})
    renamed = {
        "labels": {name: model.labels["goal"]},
        "rewards": {name: model.rewards["cost"], "z": model.rewards["cost"]},
    }
    models.write_drn(
        dataclasses.replace(model, action_names=(name, "\uffff"), **renamed), tmp_path / "m.drn"
    )

    read = models.load_model(tmp_path / "m.drn")

    assert set(read.labels) == {name, "init"}
    assert (list(read.rewards), read.action_names) == ([name, "z"], (name, "\uffff"))
    assert models.expected_reward(read, name, horizon=1).value == pytest.approx(5)


DRN = """@type: DTMC // a chain
@parameters

@reward_models
{rewards}
@nr_states
3 // in all
@model
state 0 [{paid}] init //[1] goal
	action 0 [{paid}] // 1 : 0.5
		1 : 0.25 // towards the goal
		2 : 0.75
state 1 goal "a // b"
	action 0
		1 : 1
state 2 hole // not the goal
	action 0
		2 : 1
"""


@pytest.mark.parametrize(
    ("rewards", "paid", "names"),
    [
        (" ", "2", [""]),
        ("", "2", [""]),
        ("a  b ", "0, 2, 0", ["a", "", "b"]),
        (" a ", "2, 0", ["", "a"]),
    ],
)
def test_comments_are_no_labels_and_a_reward_needs_no_name(tmp_path, rewards, paid, names):
    (tmp_path / "m.drn").write_text(DRN.format(rewards=rewards, paid=paid))
    model = models.load_model(tmp_path / "m.drn")

    assert (sorted(model.labels), list(model.rewards)) == (
        ["a // b", "goal", "hole", "init"],
        names,
    )
    assert models.check(model, "F goal").value == pytest.approx(0.25)
    assert models.expected_reward(model, "", horizon=3).value == pytest.approx(4)
