"""A formula that was written for another tool has its author's meaning, or is refused."""

import itertools

import pytest

import jaxmarl_ltl as jl
from tests.own_games import Ladder, game_of, variant

LETTERS = [set(), {"a"}, {"b"}, {"a", "b"}]
TRACES = [trace for length in (1, 2, 3) for trace in itertools.product(LETTERS, repeat=length)]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("X[!] a & X X b", "X a & WX WX b"),
        ("XX[!] a", "WX X a"),
        ("tt U a | ff", "F a"),
        ("1 U a | 0", "F a"),
        ("a xor X b", "a & !X b | !a & X b"),
        ("a ^ b | a -> b", "a -> b"),
        ("a M b", "b U (a & b)"),
        ("a <-> b -> a", "a <-> (b -> a)"),
        ("a U b R a", "a U (b R a)"),
    ],
)
def test_spellings(theirs, ours):
    assert [jl.holds(theirs, t) for t in TRACES] == [jl.holds(ours, t) for t in TRACES]


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        ("a R b U c", r"as a R \(b U c\) in Spot, and as \(a R b\) U c here"),
        ("G (a R b W c)", r"a R \(b W c\).*\(a R b\) W c"),
        ("a -> b <-> c", r"as a -> \(b <-> c\) in Spot, and as \(a -> b\) <-> c here"),
        ("F (a & WX end)", "last step in some.*after that in others"),
    ],
)
def test_where_tools_disagree_the_readings_are_named(text, readings):
    with pytest.raises(jl.FormulaError, match=readings):
        jl.compile_formula(text)


@pytest.mark.spot
def test_whatever_is_accepted_is_grouped_as_spot_groups_it():
    import spot

    operators, accepted = ["U", "R", "W", "M", "&", "|", "xor", "->", "<->"], 0
    for first, second in itertools.product(operators, repeat=2):
        try:
            ours = jl.parse_formula(text := f"!a {first} G b {second} c")
        except jl.FormulaError:
            continue
        accepted += 1
        assert spot.are_equivalent(text, str(ours)), text
    assert accepted == len(operators) ** 2 - 4


def test_an_environments_own_atoms_stay_atoms():
    env = variant(Ladder, atoms=("end", "tt", "xor"))()
    game = jl.make(env, formula="F tt xor F xor", safety="G !end", shield="contract")
    assert (game.automata[0].atoms, game.safety_automata[0].atoms) == (("tt", "xor"), ("end",))
    with pytest.raises(jl.FormulaError, match="Tools disagree on 'end'"):
        game_of(Ladder(), "F end")


def test_again_and_again_is_said_to_mean_the_last_step(cli):
    with pytest.raises(
        jl.ObjectiveWarning, match=r"only about the last step, as F \(last & a_top\)"
    ):
        game_of(Ladder(), "GF a_top & GF b_top")
    assert "only about the last step" in cli("automaton", "G F a").err
