import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmarl_ltl.errors import FormulaError
from jaxmarl_ltl.logic import parse_formula
from tests.logic.strategies import formulas


@pytest.mark.parametrize(
    ("text", "grouped"),
    [
        ("!a R b", "(!a) R b"),
        ("F a U G b", "(F a) U (G b)"),
        ("a U b R c", "a U (b R c)"),
        ("a U b U c", "a U (b U c)"),
        ("a W b U c", "a W (b U c)"),
        ("a R b R c", "a R (b R c)"),
        ("a & b U c", "a & (b U c)"),
        ("a | b & c | d", "a | (b & c) | d"),
        ("a | b -> c", "(a | b) -> c"),
        ("a -> b -> c", "a -> (b -> c)"),
        ("a <-> b -> c", "a <-> (b -> c)"),
        ("a <-> b <-> c", "a <-> (b <-> c)"),
    ],
)
def test_precedence_and_grouping(text, grouped):
    assert parse_formula(text) == parse_formula(grouped)


def test_grouping_matters_to_equality():
    assert parse_formula("(a U b) U c") != parse_formula("a U b U c")


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("a && b || ~c", "(a & b) | !c"),
        ("[]<>a => b", "G F a -> b"),
        ("□(¬a ∨ ◇b) ∧ (a → b)", "G (!a | F b) & (a -> b)"),
        ("a <=> b", "a <-> b"),
        ("X[!] a", "X a"),
        ("X[!]a & X[!]X[!]b", "X a & X X b"),
        ("GF a & WXX(b)", "G F a & WX X b"),
        ("TRUE U False", "true U false"),
        ("\ta\r\n&\nb ", "a & b"),
    ],
)
def test_other_spellings(typed, printed):
    assert str(parse_formula(typed)) == printed


def test_words_are_read_whole():
    formula = parse_formula("ending & last_one & true_love & last & true & ending")
    assert formula.atoms == ("ending", "last_one", "true_love")


@given(formulas())
def test_printing_then_parsing_is_the_identity(text):
    def tree(formula):
        return formula.fold(lambda f, operands: (f.op, f.name, operands))

    formula = parse_formula(text)
    assert tree(parse_formula(str(formula))) == tree(formula)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends where an operand should be at position 1"),
        ("a &", "ends where an operand should be at position 4"),
        ("F (a & b", r"Unclosed '\(' at position 3"),
        ("a)", r"Unmatched '\)' at position 2"),
        ("a & ()", r"operand but found '\)' at position 6"),
        ("U a", "operand but found 'U' at position 1"),
        ("a b", "operator but found 'b' at position 3"),
        ("a and b", "position 3. Did you mean '&'"),
        ("a u b", "position 3. Did you mean 'U'"),
        ("eventually a", "Did you mean 'F'"),
        ("f(a)", "Did you mean 'F'"),
        ("F GOAL", "position 3. Atoms are in lower case. Did you mean 'goal'"),
        ("Fa", "'F a'"),
        ("a & $", r"Cannot read '\$' at position 5"),
        (None, "must be text"),
    ],
)
def test_errors_give_cause_and_position(text, message):
    with pytest.raises(FormulaError, match=message):
        parse_formula(text)


def test_unknown_atom_gets_the_nearest_and_a_caret():
    with pytest.raises(FormulaError) as error:
        parse_formula("F gaol", atoms=["key", "goal"])
    headline, excerpt, caret = str(error.value).splitlines()
    assert headline.startswith("Unknown atom 'gaol' at position 3. Did you mean 'goal'?")
    assert excerpt[caret.index("^") :] == "gaol"


@settings(max_examples=500)
@given(st.lists(st.sampled_from([*"ab()!&|UXFGW-> [<é1_", "->", "X[!]"])).map("".join))
def test_any_text_is_refused_plainly_or_round_trips(text):
    with contextlib.suppress(FormulaError):
        formula = parse_formula(text)
        assert str(parse_formula(str(formula))) == str(formula)


@pytest.mark.parametrize(
    ("make", "limit", "message"),
    [
        pytest.param(lambda n: "a" + " " * (n - 1), 100_000, "100,000", id="text"),
        pytest.param(lambda n: "X " * n + "a", 200, "nesting limit of 200", id="prefixes"),
        pytest.param(lambda n: "(" * n + "a" + ")" * n, 200, "nesting limit", id="parentheses"),
        pytest.param(lambda n: "a U " * n + "a", 200, "nesting limit", id="until-chain"),
        pytest.param(lambda n: "&".join(f"a{i}" for i in range(n)), 64, "64 atoms", id="atoms"),
    ],
)
def test_limits_are_exact(make, limit, message):
    parse_formula(make(limit))
    with pytest.raises(FormulaError, match=message):
        parse_formula(make(limit + 1))


def test_a_flat_chain_is_not_nesting():
    assert parse_formula(" & ".join(["a", "b"] * 5000)).depth == 1
