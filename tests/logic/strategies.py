"""Random formulas, as text that flloat can read too, and random traces."""

import itertools

import pytest
from hypothesis import strategies as st

ATOMS = ("a", "b", "c")
BACKENDS = ["builtin", pytest.param("spot", marks=pytest.mark.spot)]


def formulas(*, weak_until=True):
    infixes = ["U", "R", "&", "|", "->", "<->"] + ["W"] * weak_until

    def extend(inner):
        prefixed = st.builds("{}({})".format, st.sampled_from(["!", "X", "WX", "F", "G"]), inner)
        joined = st.builds("({}) {} ({})".format, inner, st.sampled_from(infixes), inner)
        return prefixed | joined

    leaves = st.sampled_from(ATOMS * 3 + ("true", "false", "last"))
    return extend(st.recursive(leaves, extend, max_leaves=6))


def traces(min_size=0):
    return st.lists(st.sets(st.sampled_from(ATOMS)), min_size=min_size, max_size=7)


def letters(atoms):
    return [set(c) for n in range(len(atoms) + 1) for c in itertools.combinations(atoms, n)]


def all_traces(atoms, max_length):
    for length in range(max_length + 1):
        yield from itertools.product(letters(atoms), repeat=length)
