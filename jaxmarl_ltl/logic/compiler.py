"""Formula to canonical minimal automaton."""

import dataclasses
import functools
from contextlib import suppress
from typing import Literal, get_args

from jaxmarl_ltl.errors import FormulaError, UserError, resolve_name
from jaxmarl_ltl.logic import builtin, spot_backend
from jaxmarl_ltl.logic.automaton import Automaton
from jaxmarl_ltl.logic.formula import Formula
from jaxmarl_ltl.logic.limits import MAX_STATES, TooLargeError
from jaxmarl_ltl.logic.minimise import minimise
from jaxmarl_ltl.logic.parser import parse_formula
from jaxmarl_ltl.logic.semantics import holds_on_empty_trace

Backend = Literal["auto", "spot", "builtin"]


def compile_formula(formula: Formula | str, backend: Backend = "auto") -> Automaton:
    """The minimal automaton of a finite-trace formula. Every backend gives the same one.

    "auto" uses Spot where it is installed, and the built-in compiler where Spot is missing or
    gives up.
    """
    if not isinstance(formula, Formula):
        formula = parse_formula(formula)
    chosen = resolve_name("backend", backend, get_args(Backend))
    if chosen == "spot" and not spot_backend.available():
        raise UserError(
            "The 'spot' backend needs Spot 2.14 or later: `conda install -c conda-forge spot`. "
            "(The package of that name on PyPI is unrelated.) The 'builtin' backend needs nothing."
        )
    try:
        return _compile(formula, chosen)
    except TooLargeError as cause:
        raise FormulaError(
            f"The formula is too large: its automaton {cause}, and the limit is {MAX_STATES:,} "
            "states. Each independent `F` and each `X` inside an `F` or `G` can double the count."
        ) from None


@functools.lru_cache(maxsize=128)
def _compile(formula: Formula, backend: str) -> Automaton:
    draft = _translate(formula, backend)
    # Simplifications hold for non-empty traces only, so this comes from the formula as written.
    accepting = (holds_on_empty_trace(formula), *draft.accepting[1:])
    automaton = minimise(dataclasses.replace(draft, accepting=accepting))
    if automaton.num_states > MAX_STATES:
        raise TooLargeError(f"has {automaton.num_states:,} states")
    return automaton


def _translate(formula: Formula, backend: str) -> Automaton:
    if backend == "spot":
        return spot_backend.translate(formula)
    if backend == "auto" and spot_backend.available():
        with suppress(TooLargeError):
            return spot_backend.translate(formula)
    return builtin.translate(formula)
