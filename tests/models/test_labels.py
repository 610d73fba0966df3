import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.models import AbstractStateLabeler, StateLabel, StateLabeler

SQUARE = [[0, 0], [1, 1]]


@pytest.fixture
def z3():
    return pytest.importorskip("z3", reason="needs the z3 extra")


def abstract(regions, **predicates):
    labeler = StateLabeler({StateLabel(name, predicate) for name, predicate in predicates.items()})
    return AbstractStateLabeler(
        labeler, SimpleNamespace(abstract_to_original_state=regions.__getitem__)
    )


def decide(predicate, box=SQUARE):
    labeler = abstract([box], x=predicate)
    return labeler.get_labels_of_abstract_state_exist(
        0
    ), labeler.get_labels_of_abstract_state_forall(0)


MIXED, ALWAYS, NEVER = ({"x", "not_x"}, set()), ({"x"}, {"x"}), ({"not_x"}, {"not_x"})


def test_labels_of_states_and_of_sets():
    labeler = abstract([{0, 2}, {1, 4}], even=lambda s: s % 2 == 0, big=lambda s: s > 9)
    plain = labeler.original_labeler

    assert (plain.get_labels_of_state(10), plain.get_labels_of_state(3)) == ({"even", "big"}, set())
    assert plain.tabulate([1, 2])["even"].tolist() == [False, True]
    assert labeler.get_labels() == {"even", "big", "not_even", "not_big"}
    assert labeler.get_labels_of_abstract_state_forall(0) == {"even", "not_big"}
    assert labeler.get_labels_of_abstract_state_exist(1) == {"even", "not_even", "not_big"}
    assert labeler.get_labels_of_abstract_state_forall(1) == {"not_big"}


def test_a_box_that_meets_a_label_at_none_of_its_corners(z3):
    def speck(s):
        return (s[0] - 0.3) ** 2 + (s[1] - 0.6) ** 2 < 1e-12

    assert not any(speck([x, y]) for x in (0, 0.5, 1) for y in (0, 0.5, 1))
    assert decide(speck) == MIXED
    assert decide(speck, [[0.31, 0], [1, 1]]) == NEVER


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (lambda s: 0.4 < s[0] < 0.41 and s[1] > 0.99, MIXED),
        (lambda s: s[0] > 0.6 and s[0] + s[1] < 0.5, NEVER),
        (lambda s: s[0] <= 0.5 or not s[0] <= 0.5, ALWAYS),
        (lambda s: s[0] == 0.123, MIXED),
        (lambda s: s[0] != 0.123 or s[1] != 0.5, MIXED),
        (lambda s: s[0] in (2, 3), NEVER),
        (lambda s: s[0] >= 1, MIXED),
        (lambda s: s[0] > 1, NEVER),
        (lambda s: abs(s[0] - s[1]) <= 1 and max(s) >= min(s), ALWAYS),
        (lambda s: (s[0] > 0.5) & ~(s[0] > 0.25), NEVER),
        (lambda s: np.all(s * np.array([2.0, 3.0]) <= 3) and np.sum(s) <= 2, ALWAYS),
        (lambda s: True, ALWAYS),
    ],
)
def test_ordinary_python_predicates_on_boxes(z3, predicate, expected):
    assert decide(predicate) == expected


def test_other_boxes_and_predicates_in_z3(z3):
    assert decide(lambda s: z3.And(s[0] > 0.2, z3.Not(s[1] > 0.7))) == MIXED
    assert decide(lambda x: x > 1e30, [0, math.inf]) == MIXED
    assert decide(lambda s: s[0] == 2, np.array([[2], [2]])) == ALWAYS


def test_what_cannot_be_decided_is_refused(z3, monkeypatch):
    with pytest.raises(jl.UserError, match=r"Label 'x' on abstract state 0: .*cannot be decided"):
        decide(lambda s: math.sin(s[0]) > 0)
    with pytest.raises(jl.UserError, match="inverted"):
        decide(lambda s: True, [[1], [0]])
    monkeypatch.setitem(sys.modules, "z3", None)
    with pytest.raises(jl.UserError, match=r"\.\[z3\]"):
        decide(lambda s: True)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('Pmax=? [F !"a"]', 'Pmax=? [F "not_a"]'),
        ('P>=0.5 [ !"a" U<=10 "b" ]', 'P>=0.5 [ "not_a" U<=10 "b" ]'),
        ('!("a" | "b")', '("not_a" & "not_b")'),
        ('!("a" | "b" & !"c")', '("not_a" & ("not_b" | "c"))'),
        ('! !"a" & !"not_b"', '"a" & "b"'),
        ('Pmin=? [G "a" => F[2,5] "b"]', 'Pmin=? [G "not_a" | (F[2,5] "b")]'),
        ('"a" <=> "b"', '("not_a" | "b") & ("not_b" | "a")'),
        ('!(F<=3 "a" & x!=2)', '(G<=3 "not_a" | !(x!=2))'),
        ('!(x>1 U "b")', '(!(x>1) R "not_b")'),
    ],
)
def test_negations_are_pushed_onto_companions(given, expected):
    assert abstract([], a=bool, b=bool, c=bool).parse_property(given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('F !"aa"', "Did you mean 'a'"),
        ('!("a"', "not closed"),
        ('F "a', "not closed"),
        ('"a" &', "ends"),
    ],
)
def test_malformed_properties(given, message):
    with pytest.raises(jl.FormulaError, match=message):
        abstract([], a=bool).parse_property(given)
