"""Whether a finite trace already violates a formula on infinite words, with no automaton involved.

The evaluation is three-valued: at each position a subformula must hold, may hold or cannot hold.
A set of positions is the bits of an integer, so that a long trace costs little more than a short
one. Bit 1 is the newest letter, higher bits are older, and bit 0 stands for every step to come.
If the formula looks ahead to a past operator, the next few steps get bits of their own, below the
letters'.
"""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from jaxmarl_ltl.errors import FormulaError
from jaxmarl_ltl.logic.formula import BOUNDED, LAST_IN_SAFETY, PAST, Formula, Op
from jaxmarl_ltl.logic.infinite_words import safety_monitor
from jaxmarl_ltl.logic.letters import Letter, true_atoms
from jaxmarl_ltl.logic.parser import parse_formula
from jaxmarl_ltl.logic.semantics import advanced, past_by_position

_FUTURE = 1


class _Truth(NamedTuple):
    """The positions where a subformula holds whatever follows, and those where it might."""

    must: int
    may: int


class PrefixCheck:
    """Reads one trace, letter by letter, and says when it has violated a safety formula.

    It raises no false alarm. It does not reason about steps to come, so it is later than the
    monitor where demands on them contradict each other: `X a & X !a` fails on the second letter.
    In the syntactic safety fragment it notices every violation in the end; outside it may not.
    """

    def __init__(self, formula: Formula | str) -> None:
        self.formula = formula if isinstance(formula, Formula) else parse_formula(formula)
        if any(part.op is Op.LAST for part in self.formula.subformulas()):
            raise FormulaError(LAST_IN_SAFETY)
        self._ahead = self._length = max(self.formula.fold(_steps_to_the_past), 0)
        self._history = dict.fromkeys(self.formula.atoms, 0)
        self._monitors = {
            part: safety_monitor(part.automaton)
            for part in self.formula.subformulas()
            if part.automaton
        }
        self._runs: dict[Formula, dict[int, int]] = {part: {} for part in self._monitors}

    @property
    def violated(self) -> bool:
        """Whether the letters so far show that the formula fails."""
        return not self.formula.fold(self._evaluate).may >> self._length

    def read(self, letter: Letter) -> bool:
        """Add a letter and return `violated`. Atoms that the formula lacks are ignored."""
        self._append(letter)
        return self.violated

    def _append(self, letter: Letter) -> None:
        present = true_atoms(letter)
        self._length += 1
        for atom, positions in self._history.items():
            self._history[atom] = (positions | (atom in present)) << 1
        for part, monitor in self._monitors.items():  # a run begins at every position
            runs = self._runs[part] | {0: self._runs[part].get(0, 0) | 1}
            pairs = zip(monitor.atoms, part.operands, strict=True)
            own = {atom: operand.name in present for atom, operand in pairs}
            self._runs[part] = {q: bits << 1 for q, bits in advanced(monitor, runs, own).items()}

    def _evaluate(self, formula: Formula, operands: list[_Truth]) -> _Truth:
        everywhere, unknown = (2 << self._length) - 1, (2 << self._ahead) - 1
        true, false = _Truth(everywhere, everywhere), _Truth(0, 0)

        def negate(p: _Truth) -> _Truth:
            return _Truth(everywhere ^ p.may, everywhere ^ p.must)

        def following(p: _Truth) -> _Truth:
            return _Truth(*((bits << 1 | bits & _FUTURE) & everywhere for bits in p))

        def until_within(keep: _Truth, goal: _Truth) -> _Truth:
            (first, last), result = formula.bounds, goal
            for offset in reversed(range(last)):
                result = _any(goal if offset >= first else false, _all(keep, following(result)))
            return result

        if formula.op in PAST:
            must, may = (self._past(formula, bits) for bits in zip(*operands, strict=True))
            return _Truth(must, may | _FUTURE)
        if monitor := self._monitors.get(formula):
            safe = {q: bits for q, bits in self._runs[formula].items() if monitor.accepting[q]}
            must = sum(bits for state, bits in safe.items() if monitor.sinks[state])
            may = sum(safe.values()) << self._ahead | unknown * monitor.accepting[0]
            return _Truth(must << self._ahead, may)
        match formula.op, operands:
            case Op.ATOM, _:
                known = self._history[formula.name] << self._ahead
                return _Truth(known, known | unknown)
            case Op.TRUE | Op.FALSE, _:
                return true if formula.op is Op.TRUE else false
            case Op.NOT, [p]:
                return negate(p)
            case Op.AND, _:
                return _all(*operands)
            case Op.OR, _:
                return _any(*operands)
            case Op.IMPLIES, [p, q]:
                return _any(negate(p), q)
            case Op.IFF, [p, q]:
                return _any(_all(p, q), _all(negate(p), negate(q)))
            case Op.NEXT | Op.WEAK_NEXT, [p]:
                return following(p)
            case Op.EVENTUALLY, [p]:
                return _until(true, p)
            case Op.ALWAYS, [p]:
                return negate(_until(true, negate(p)))
            case Op.UNTIL, [p, q]:
                return _until(p, q)
            case Op.WEAK_UNTIL, [p, q]:
                return negate(_until(negate(q), negate(_any(p, q))))
            case Op.RELEASE, [p, q]:
                return negate(_until(negate(p), negate(q)))
            case Op.BOUNDED_EVENTUALLY, [p]:
                return until_within(true, p)
            case Op.BOUNDED_ALWAYS, [p]:
                return negate(until_within(true, negate(p)))
            case Op.BOUNDED_UNTIL, [p, q]:
                return until_within(p, q)
        raise AssertionError(f"malformed formula {formula}")

    def _past(self, formula: Formula, operands: Iterable[int]) -> int:
        """On all but bit 0. No past operator holds less often if its operands hold more."""
        places = range(self._length, 0, -1)
        values = past_by_position(formula, [[bool(p >> i & 1) for i in places] for p in operands])
        return sum(value << i for i, value in zip(places, values, strict=True))


def is_bad_prefix(formula: Formula | str, trace: Iterable[Letter]) -> bool:
    """Whether the trace shows that no continuation satisfies the formula. See `PrefixCheck`."""
    check = PrefixCheck(formula)
    for letter in trace:
        check._append(letter)
    return check.violated


def _steps_to_the_past(formula: Formula, operands: list[int]) -> int:
    """How far ahead it reads a past operator, unbounded waits aside. -1 if it has none."""
    farthest = max(operands, default=-1)
    if formula.op in PAST:
        return max(farthest, 0)
    step = formula.bounds[1] if formula.op in BOUNDED else formula.op in (Op.NEXT, Op.WEAK_NEXT)
    return farthest + step * (farthest >= 0)


def _all(*operands: _Truth) -> _Truth:
    return _Truth(*(functools.reduce(operator.and_, bits) for bits in zip(*operands, strict=True)))


def _any(*operands: _Truth) -> _Truth:
    return _Truth(*(functools.reduce(operator.or_, bits) for bits in zip(*operands, strict=True)))


def _until(keep: _Truth, goal: _Truth) -> _Truth:
    def spread(kept: int, reached: int) -> int:
        # Truth starts at a goal and runs back through kept positions, as a sum's carries do.
        either = kept | reached
        return ((either + reached) ^ either ^ reached) >> 1

    return _Truth(spread(keep.must, goal.must), spread(keep.may, goal.may))
