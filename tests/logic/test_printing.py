import pytest
from hypothesis import given

from jaxmarl_ltl.errors import FormulaError
from jaxmarl_ltl.logic import compile_formula, holds
from jaxmarl_ltl.logic.printing import edges, to_hoa
from tests.logic.strategies import formulas, letters


def test_guards_of_until():
    automaton = compile_formula("!a U b")
    shown = [(e.source, e.target, e.guard(automaton.atoms)) for e in edges(automaton)]
    assert shown == [
        (0, 0, "!a & !b"),
        (0, 1, "b"),
        (0, 2, "a & !b"),
        (1, 1, "true"),
        (2, 2, "true"),
    ]


@given(formulas())
def test_exactly_the_right_guard_holds_for_each_letter(text):
    automaton = compile_formula(text)
    for letter in letters(automaton.atoms):
        taken = [e[:2] for e in edges(automaton) if holds(e.guard(automaton.atoms), [letter])]
        assert taken == [(q, automaton.step(q, letter)) for q in range(automaton.num_states)]


@pytest.mark.spot
@given(formulas())
def test_spot_reads_our_hoa(text):
    import spot

    ours = compile_formula(text)
    theirs = spot.automaton(to_hoa(ours, text) + "\n")

    assert spot.is_deterministic(theirs)
    assert spot.is_complete(theirs)
    assert tuple(map(theirs.state_is_accepting, range(theirs.num_states()))) == ours.accepting
    assert {(e.src, e.dst) for e in theirs.edges()} == {e[:2] for e in edges(ours)}


def test_a_guard_with_billions_of_terms_is_refused():
    automaton = compile_formula(" & ".join(f"(a{i} | b{i})" for i in range(32)), "builtin")
    with pytest.raises(FormulaError, match="too large to print"):
        edges(automaton)
