"""Random formulas, as text that flloat can read too, and random traces."""

import itertools

import pytest
from hypothesis import strategies as st

ATOMS = ("a", "b", "c")
BACKENDS = ["builtin", pytest.param("spot", marks=pytest.mark.spot)]


def formulas(*, weak_until=True, last=True):
    infixes = ["U", "R", "&", "|", "->", "<->"] + ["W"] * weak_until

    def extend(inner):
        prefixed = st.builds("{}({})".format, st.sampled_from(["!", "X", "WX", "F", "G"]), inner)
        joined = st.builds("({}) {} ({})".format, inner, st.sampled_from(infixes), inner)
        return prefixed | joined

    leaves = st.sampled_from(ATOMS * 3 + ("true", "false") + ("last",) * last)
    return extend(st.recursive(leaves, extend, max_leaves=6))


def safety_formulas():
    """The syntactic safety fragment, with negations anywhere."""

    def extend(inner):
        unary = st.sampled_from(["X({})", "WX({})", "G({})", "!F!({})", "!X!({})"])
        binary = st.sampled_from(
            [f"({{}}) {op} ({{}})" for op in "&&|WR"] + ["!({}) -> ({})", "!(!({}) U !({}))"]
        )
        return st.builds(str.format, unary, inner) | st.builds(str.format, binary, inner, inner)

    literals = [*ATOMS, *(f"!{atom}" for atom in ATOMS)]
    leaves = st.sampled_from([*literals * 2, "true", "false", "a <-> X b", "X a", "X !a"])
    return extend(st.recursive(leaves, extend, max_leaves=6))


def traces(min_size=0):
    return st.lists(st.sets(st.sampled_from(ATOMS)), min_size=min_size, max_size=7)


def letters(atoms):
    return [set(c) for n in range(len(atoms) + 1) for c in itertools.combinations(atoms, n)]


def all_traces(atoms, max_length):
    for length in range(max_length + 1):
        yield from itertools.product(letters(atoms), repeat=length)
