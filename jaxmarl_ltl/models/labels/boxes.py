"""Whether a Python predicate holds anywhere in a box, decided by running it on Z3's terms.

`and`, `or`, `if` and chained comparisons ask a term for its truth value. The predicate is then run
again for each answer that is possible, so it may be ordinary Python.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from jaxmarl_ltl._core.optional import import_extra
from jaxmarl_ltl.errors import UserError

_MAX_BRANCHES = 10_000
_MILLISECONDS = 10_000
_ARITHMETIC = "add radd sub rsub mul rmul truediv rtruediv pow neg pos abs"
_OPERATORS = f"{_ARITHMETIC} lt le gt ge eq ne and or xor invert"

_branch: ContextVar[Callable[[Any], bool]] = ContextVar("branch")


def possible_values(predicate: Callable[[Any], Any], box: Any) -> tuple[bool, bool]:
    """Whether it may be true, and whether it may be false. What Z3 cannot settle may be both."""
    z3 = import_extra("z3", "z3", "labelling boxes")
    lower, upper = _corners(box)
    solver, point = z3.Solver(), np.empty(lower.shape, object)
    solver.set(timeout=_MILLISECONDS)
    for index in np.ndindex(lower.shape):
        x = point[index] = _watched(z3.Real(f"x{index}"))
        solver.add([x >= float(lower[index])] if np.isfinite(lower[index]) else [])
        solver.add([x <= float(upper[index])] if np.isfinite(upper[index]) else [])

    values: set[bool] = set()
    pending: list[list[bool]] = [[]]
    budget = iter(range(_MAX_BRANCHES))
    while pending and len(values) < 2:
        answers, path = pending.pop(), list[Any]()

        def branch(condition: Any, answers: list[bool] = answers, path: list[Any] = path) -> bool:
            if next(budget, None) is None:
                raise UserError(f"its predicate takes over {_MAX_BRANCHES:,} branches.")
            sides = {True: condition, False: z3.Not(condition)}
            if len(path) == len(answers):
                possible = [side for side in sides if solver.check(*path, sides[side]) != z3.unsat]
                pending.extend([*answers, side] for side in possible[1:])
                answers.append(possible[0] if possible else False)
            path.append(sides[answers[len(path)]])
            return answers[len(path) - 1]

        token = _branch.set(branch)
        try:
            values.add(bool(_watched(predicate(point.copy() if point.ndim else point[()]))))
        except (TypeError, AttributeError, z3.Z3Exception) as error:
            raise UserError(
                f"its predicate cannot be decided ({error}). Use only arithmetic, comparisons and "
                "logic."
            ) from None
        finally:
            _branch.reset(token)
    return True in values, False in values


def _corners(box: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        lower, upper = np.asarray(box, float)
    except (TypeError, ValueError):
        raise UserError(f"expected a set, or [lower bounds, upper bounds], not {box!r}.") from None
    if not (lower <= upper).all():
        raise UserError(f"the box {box!r} is inverted, or has a bound that is NaN.")
    return lower, upper


def _watched(term: Any) -> Any:
    """The same term, as one whose results stay watched and whose truth value branches."""
    for base, kind in _kinds().items():
        if isinstance(term, base):
            return kind(term.as_ast(), term.ctx)
    return term


@functools.cache
def _kinds() -> dict[Any, type]:
    z3 = import_extra("z3", "z3", "labelling boxes")

    def watching(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            return _watched(
                method(*(x.item() if isinstance(x, np.generic) else x for x in operands))
            )

        return call

    def subclass(base: type, truth: Callable[[Any], bool]) -> type:
        names = [f"__{name}__" for name in _OPERATORS.split() if hasattr(base, f"__{name}__")]
        methods = {name: watching(getattr(base, name)) for name in names}
        return type(base.__name__, (base,), methods | {"__bool__": truth, "__hash__": None})

    return {
        z3.BoolRef: subclass(z3.BoolRef, lambda term: _branch.get()(term)),
        z3.ArithRef: subclass(z3.ArithRef, lambda term: bool(term != 0)),
    }
