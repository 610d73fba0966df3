"""What a formula means on a finite trace, with no automaton involved."""

from collections.abc import Collection, Iterable, Mapping

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.logic.formula import Formula, Op
from jaxmarl_ltl.logic.parser import parse_formula

Letter = Collection[str] | Mapping[str, bool]
"""One step of a trace: the atoms that are true, or a truth value for each atom."""


def true_atoms(letter: Letter) -> frozenset[str]:
    """The atoms that a letter makes true."""
    if isinstance(letter, Mapping):
        return frozenset(atom for atom, value in letter.items() if value)
    if isinstance(letter, str) or not all(isinstance(atom, str) for atom in letter):
        raise UserError(
            f"A step of a trace is a set of atom names such as {{'a'}}, not {letter!r}."
        )
    return frozenset(letter)


def holds(formula: Formula | str, trace: Iterable[Letter]) -> bool:
    """Whether the finite trace satisfies the formula."""
    if not isinstance(formula, Formula):
        formula = parse_formula(formula)
    letters = [true_atoms(letter) for letter in trace]
    if not letters:
        return holds_on_empty_trace(formula)
    return formula.fold(lambda f, operands: _truth_by_position(f, operands, letters))[0]


def _truth_by_position(
    formula: Formula, operands: list[list[bool]], letters: list[frozenset[str]]
) -> list[bool]:
    length = len(letters)
    match formula.op, operands:
        case Op.ATOM, _:
            return [formula.name in letter for letter in letters]
        case Op.TRUE | Op.FALSE, _:
            return [formula.op is Op.TRUE] * length
        case Op.LAST, _:
            return [False] * (length - 1) + [True]
        case Op.NOT, [p]:
            return [not value for value in p]
        case Op.AND, _:
            return [all(values) for values in zip(*operands, strict=True)]
        case Op.OR, _:
            return [any(values) for values in zip(*operands, strict=True)]
        case Op.IMPLIES, [p, q]:
            return [not a or b for a, b in zip(p, q, strict=True)]
        case Op.IFF, [p, q]:
            return [a == b for a, b in zip(p, q, strict=True)]
        case Op.NEXT | Op.WEAK_NEXT, [p]:
            return [*p[1:], formula.op is Op.WEAK_NEXT]
        case Op.EVENTUALLY, [p]:
            return _until([True] * length, p, at_end=False)
        case Op.ALWAYS, [p]:
            return _until(p, [False] * length, at_end=True)
        case Op.UNTIL | Op.WEAK_UNTIL, [p, q]:
            return _until(p, q, at_end=formula.op is Op.WEAK_UNTIL)
        case Op.RELEASE, [p, q]:
            return _until(q, [a and b for a, b in zip(p, q, strict=True)], at_end=True)
    raise AssertionError(f"malformed formula {formula}")


def _until(keep: list[bool], goal: list[bool], *, at_end: bool) -> list[bool]:
    """`keep` holds until `goal` does. If the trace ends first, the answer is `at_end`."""
    values, later = [], at_end
    for kept, reached in zip(reversed(keep), reversed(goal), strict=True):
        later = reached or (kept and later)
        values.append(later)
    return values[::-1]


def holds_on_empty_trace(formula: Formula) -> bool:
    """The verdict before any step, which follows flloat's convention.

    With negations pushed inwards, `G`, `R`, `W`, `WX` and `!last` hold; `F`, `U`, `X`, `last`,
    `true`, atoms and negated atoms do not.
    """
    return formula.fold(_empty_verdicts)[0]


def _empty_verdicts(formula: Formula, operands: list[tuple[bool, bool]]) -> tuple[bool, bool]:
    """The verdicts of a formula and of its negation. Both can be false."""
    plain, negated = [p for p, _ in operands], [n for _, n in operands]
    match formula.op:
        case Op.ATOM | Op.TRUE | Op.FALSE:
            return False, False
        case Op.NOT:
            return negated[0], plain[0]
        case Op.AND:
            return all(plain), any(negated)
        case Op.OR:
            return any(plain), all(negated)
        case Op.IMPLIES:
            return negated[0] or plain[1], plain[0] and negated[1]
        case Op.IFF:
            return all(plain) or all(negated), any(plain) and any(negated)
    strong = formula.op in (Op.NEXT, Op.EVENTUALLY, Op.UNTIL, Op.LAST)
    return not strong, strong
