"""Whatever a user may give as a formula, as text."""

import os
from pathlib import Path
from typing import Any

from jaxmarl_ltl.logic.automaton import Automaton
from jaxmarl_ltl.logic.formula import Formula
from jaxmarl_ltl.logic.given import formula_of
from jaxmarl_ltl.logic.hoa import load_automaton

FormulaLike = str | Formula | Automaton | os.PathLike[str]
"""Text that ends in `.hoa` is a path."""


def as_text(given: Any, folder: Path = Path()) -> Any:
    """Of one or a list of them. Anything else stays, for the caller to refuse."""
    if isinstance(given, list | tuple):
        return tuple(as_text(item, folder) for item in given)
    if isinstance(given, os.PathLike) or (
        isinstance(given, str) and given.lower().endswith(".hoa")
    ):
        given = load_automaton(folder / Path(given).expanduser())
    if isinstance(given, Automaton):
        given = formula_of(given)
    return given.text if isinstance(given, Formula) else given
