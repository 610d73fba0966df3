"""Showing an exact answer with no digit that its bounds do not hold."""

import math
from typing import Any

from jaxmarl_ltl.models import Answer
from jaxmarl_ltl.models.properties.answers import Bounds


def as_json(answer: Answer, attained: str | None) -> dict[str, Any]:
    if answer.least is None or answer.greatest is None:
        return {"holds": answer.holds}
    whole = Bounds(answer.least.lower, answer.greatest.upper)
    value = (whole.lower + whole.upper) / 2 if _shared_digits(whole) else None
    figures = {"value": getattr(whole, attained) if attained else value, **whole._asdict()}
    fields = {name: _finite(x) for name, x in figures.items()} | {"attained": attained}
    if answer.least != answer.greatest:
        ends = {"least": answer.least, "greatest": answer.greatest}
        fields |= {name: list(map(_finite, bounds)) for name, bounds in ends.items()}
    return fields


def print_answer(answer: Answer, attained: str | None) -> None:
    if answer.least is None or answer.greatest is None:
        print(f"{answer.question}: {str(answer.holds).lower()}")
        return
    least, greatest = _in_words(answer.least), _in_words(answer.greatest)
    shown = least if least == greatest else f"from {least} to {greatest}, over the initial states"
    print(f"{answer.question}: {shown}\nBounds: [{answer.lower!r}, {answer.upper!r}]")
    if attained:
        print(
            f"Some agent cannot see the whole state. Play on observations attains the {attained} "
            "bound, and the other is with sight of everything."
        )


def _in_words(bounds: Bounds) -> str:
    return _shared_digits(bounds) or f"between {bounds.lower!r} and {bounds.upper!r}"


def _shared_digits(bounds: Bounds) -> str | None:
    """The longest number, of three to ten digits, to which both round."""
    for digits in range(10, 2, -1):
        if (text := f"{bounds.lower:.{digits}g}") == f"{bounds.upper:.{digits}g}":
            return text
    return None


def _finite(number: float | None) -> Any:
    return number if number is None or math.isfinite(number) else str(number)
