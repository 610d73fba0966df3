"""Automata that users give in place of formulas.

Each gets a short text, `automaton#digest(atoms)`, so that it goes wherever a formula's text does.
The digest is of its tables. A stored file that has such a text has the tables too.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxmarl_ltl.errors import FormulaError
from jaxmarl_ltl.logic.automaton import Automaton, automaton_from_json
from jaxmarl_ltl.logic.formula import Formula, Op

NAME = r"automaton#(?P<digest>[0-9a-f]+)"
_BY_DIGEST: dict[str, Automaton] = {}


def formula_of(automaton: Automaton) -> Formula:
    """From now on its text can be read."""
    _BY_DIGEST.setdefault(automaton.digest, automaton)
    atoms = tuple(Formula(Op.ATOM, name=atom) for atom in automaton.atoms)
    return Formula(Op.AUTOMATON, atoms, automaton=automaton)


def named(digest: str) -> Automaton:
    if digest not in _BY_DIGEST:
        raise FormulaError(
            f"automaton#{digest} stands for an automaton that has not been given here. Give that, "
            "or its HOA file."
        )
    return _BY_DIGEST[digest]


def tables_to_json(texts: Iterable[str]) -> dict[str, Any]:
    """What a stored file needs beside these formulas. For most, nothing."""
    digests = sorted({digest for text in texts for digest in re.findall(NAME, text)})
    tables = [dataclasses.asdict(named(digest)) for digest in digests]
    return {"given_automata": tables} if tables else {}


def read_tables(stored: Mapping[str, Any]) -> None:
    for fields in stored.get("given_automata", ()):
        formula_of(automaton_from_json(fields))
