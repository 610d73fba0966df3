"""Reduced ordered binary decision diagrams: just enough for progression and for printing."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from jaxmarl_ltl.logic.limits import MAX_DIAGRAM_OPERATIONS, TooLargeError

FALSE, TRUE = 0, 1
_BOTTOM = sys.maxsize


class Diagrams:
    """A store of Boolean functions. Each is an integer, and equal functions are equal integers.

    Variables are integers too; smaller ones are tested first.
    """

    def __init__(self) -> None:
        self.nodes = [(_BOTTOM, FALSE, FALSE), (_BOTTOM, TRUE, TRUE)]  # variable, low, high
        self._ids: dict[tuple[int, int, int], int] = {}
        self._choices: dict[tuple[int, int, int], int] = {}

    def node(self, variable: int, low: int = FALSE, high: int = TRUE) -> int:
        """Test a variable that precedes all those in `low` and `high`."""
        if low == high:
            return low
        entry = (variable, low, high)
        node = self._ids.get(entry)
        if node is None:
            node = self._ids[entry] = len(self.nodes)
            self.nodes.append(entry)
        return node

    def choose(self, condition: int, then: int, otherwise: int) -> int:
        """If-then-else, from which every other connective follows."""
        if condition == TRUE or then == otherwise:
            return then
        if condition == FALSE:
            return otherwise
        if then == TRUE and otherwise == FALSE:
            return condition
        result = self._choices.get((condition, then, otherwise))
        if result is None:
            if len(self._choices) > MAX_DIAGRAM_OPERATIONS:
                raise TooLargeError(f"needs over {MAX_DIAGRAM_OPERATIONS:,} diagram operations")
            nodes = self.nodes
            top = min(nodes[condition][0], nodes[then][0], nodes[otherwise][0])
            c0, c1 = self.branches(condition, top)
            t0, t1 = self.branches(then, top)
            o0, o1 = self.branches(otherwise, top)
            result = self.node(top, self.choose(c0, t0, o0), self.choose(c1, t1, o1))
            self._choices[condition, then, otherwise] = result
        return result

    def branches(self, f: int, variable: int) -> tuple[int, int]:
        """`f` with the variable false and true. No variable of `f` may precede it."""
        tested, low, high = self.nodes[f]
        return (low, high) if tested == variable else (f, f)

    def negate(self, f: int) -> int:
        return self.choose(f, FALSE, TRUE)

    def both(self, f: int, g: int) -> int:
        return self.choose(f, g, FALSE)

    def either(self, f: int, g: int) -> int:
        return self.choose(f, TRUE, g)


def reduce_pairwise(combine: Callable[[int, int], int], items: Sequence[int]) -> int:
    """Combine as a balanced tree; one by one would walk the growing result for every item."""
    if len(items) == 1:
        return items[0]
    half = math.ceil(len(items) / 2)
    return combine(reduce_pairwise(combine, items[:half]), reduce_pairwise(combine, items[half:]))


@contextmanager
def recursion_room(frames: int) -> Iterator[None]:
    """Diagram operations recurse once per variable, and a long formula has thousands."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
