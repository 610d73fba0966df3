"""Formula to canonical minimal automaton."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, get_args

from jaxmarl_ltl.errors import FormulaError, UserError, resolve_name
from jaxmarl_ltl.logic import builtin, spot_backend
from jaxmarl_ltl.logic.automaton import Automaton
from jaxmarl_ltl.logic.formula import LAST_IN_SAFETY, Formula, Op
from jaxmarl_ltl.logic.limits import MAX_STATES, TooLargeError, check_states
from jaxmarl_ltl.logic.minimise import minimise, reject_early
from jaxmarl_ltl.logic.parser import parse_formula
from jaxmarl_ltl.logic.semantics import holds_on_empty_trace

Backend = Literal["auto", "spot", "builtin"]
Translator = Callable[[Formula], Automaton]


def compile_formula(formula: Formula | str, backend: Backend = "auto") -> Automaton:
    """The minimal automaton of a finite-trace formula. Every backend gives the same one.

    "auto" uses Spot where it is installed, and the built-in compiler where Spot is missing or
    gives up.
    """
    return _checked(_compile, formula, backend)


def compile_safety(formula: Formula | str, backend: Backend = "auto") -> Automaton:
    """The minimal monitor of a safety formula over infinite words. Every backend gives the same.

    It accepts a finite trace while some continuation satisfies the formula, so at most one state
    rejects, and no letter leaves it. `X` and `WX` mean the same, and `last` is refused.

    Spot takes any safety property. The built-in compiler takes the formulas that have no `F` or
    `U` once negations are pushed inwards. Any other raises `FormulaError`.
    """
    return _checked(_compile_safety, formula, backend)


def _checked(
    compile_with: Callable[[Formula, str], Automaton], formula: Formula | str, backend: str
) -> Automaton:
    if not isinstance(formula, Formula):
        formula = parse_formula(formula)
    chosen = resolve_name("backend", backend, get_args(Backend))
    if chosen == "spot" and not spot_backend.available():
        raise UserError(
            "The 'spot' backend needs Spot 2.14 or later: `conda install -c conda-forge spot`. "
            "(The package of that name on PyPI is unrelated.) The 'builtin' backend needs nothing."
        )
    try:
        automaton = compile_with(formula, chosen)
        check_states(automaton.num_states)
    except TooLargeError as cause:
        raise FormulaError(
            f"The formula is too large: its automaton {cause}, and the limit is {MAX_STATES:,} "
            "states. Each independent `F` or `O`, and each step of delay inside an `F` or `G`, can "
            "double the count. Independent deadlines and counts multiply it."
        ) from None
    return automaton


@functools.lru_cache(maxsize=128)
def _compile(formula: Formula, backend: str) -> Automaton:
    draft = _translate(formula, backend, spot_backend.translate, builtin.translate)
    # Simplifications hold for non-empty traces only, so this comes from the formula as written.
    accepting = (holds_on_empty_trace(formula), *draft.accepting[1:])
    return minimise(dataclasses.replace(draft, accepting=accepting))


@functools.lru_cache(maxsize=128)
def _compile_safety(formula: Formula, backend: str) -> Automaton:
    if any(part.op is Op.LAST for part in formula.subformulas()):
        raise FormulaError(LAST_IN_SAFETY)
    draft = _translate(formula, backend, spot_backend.translate_safety, builtin.translate_safety)
    return minimise(reject_early(draft))


def _translate(
    formula: Formula, backend: str, with_spot: Translator, without_spot: Translator
) -> Automaton:
    if backend == "spot":
        return with_spot(formula)
    if backend == "auto" and spot_backend.available():
        with suppress(TooLargeError):
            return with_spot(formula)
    return without_spot(formula)
