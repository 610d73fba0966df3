"""Syntax trees of temporal formulas."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

T = TypeVar("T")


class Op(enum.StrEnum):
    """Node kinds. Each value is the printed spelling."""

    ATOM = "atom"
    TRUE = "true"
    FALSE = "false"
    LAST = "last"
    NOT = "!"
    NEXT = "X"
    WEAK_NEXT = "WX"
    EVENTUALLY = "F"
    ALWAYS = "G"
    RELEASE = "R"
    UNTIL = "U"
    WEAK_UNTIL = "W"
    AND = "&"
    OR = "|"
    IMPLIES = "->"
    IFF = "<->"


FIXED_POINTS = frozenset({Op.EVENTUALLY, Op.ALWAYS, Op.RELEASE, Op.UNTIL, Op.WEAK_UNTIL})
TEMPORAL = FIXED_POINTS | {Op.NEXT, Op.WEAK_NEXT, Op.LAST}

LAST_IN_SAFETY = "A safety formula cannot use `last`: it is read over infinite words."


@dataclass(frozen=True, repr=False)
class Formula:
    """An operator applied to operands, exactly as written. `str` gives text that parses back.

    `&` and `|` take any number of operands. Formulas compare by their text, so that no
    operation on a deep one recurses.
    """

    op: Op = field(compare=False)
    operands: tuple["Formula", ...] = field(default=(), compare=False)
    name: str = field(default="", compare=False)
    text: str = field(init=False)
    depth: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        parts = [f"({f.text})" if len(f.operands) > 1 else f.text for f in self.operands]
        object.__setattr__(self, "text", _joined(self, parts))
        object.__setattr__(self, "depth", max((f.depth + 1 for f in self.operands), default=0))

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"

    def grouped(self) -> str:
        """The text, with parentheses even where only some tools need them, as in `(F a) & b`."""

        def combine(formula: Formula, texts: list[str]) -> str:
            parts = [
                f"({text})" if len(f.operands) > 1 or (len(texts) > 1 and _is_open(f)) else text
                for f, text in zip(formula.operands, texts, strict=True)
            ]
            return _joined(formula, parts)

        return self.fold(combine)

    @cached_property
    def atoms(self) -> tuple[str, ...]:
        """Atom names in order of first appearance."""
        return tuple(f.name for f in self.subformulas() if f.op is Op.ATOM)

    def subformulas(self) -> Iterator["Formula"]:
        """Each distinct subformula once, left to right, operands before their operator."""
        seen: set[Formula] = set()
        stack = [(self, False)]
        while stack:
            formula, operands_done = stack.pop()
            if operands_done:
                yield formula
            elif formula not in seen:
                seen.add(formula)
                stack.append((formula, True))
                stack.extend((operand, False) for operand in reversed(formula.operands))

    def fold(self, combine: Callable[["Formula", list[T]], T]) -> T:
        """Evaluate bottom-up. `combine` gets a subformula and the values of its operands."""
        values: dict[Formula, T] = {}
        for formula in self.subformulas():
            values[formula] = combine(formula, [values[f] for f in formula.operands])
        return values[self]


def _joined(formula: Formula, parts: list[str]) -> str:
    op = formula.op
    if not parts:
        return formula.name if op is Op.ATOM else op.value
    if len(parts) == 1:
        return f"!{parts[0]}" if op is Op.NOT else f"{op} {parts[0]}"
    return f" {op} ".join(parts)


def _is_open(formula: Formula) -> bool:
    """Whether it begins with a temporal prefix, which PRISM extends as far as it can."""
    while formula.op is Op.NOT:
        formula = formula.operands[0]
    return len(formula.operands) == 1
