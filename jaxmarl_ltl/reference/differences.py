"""Saying where two results differ."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Difference:
    """The first place where a fast game and its reference disagree, with both values."""

    episode: int
    step: int  # 0 for the start
    kind: str  # "state", "observation", "label", "reward", "ending", "verdict" or "violation"
    place: str
    fast: str
    reference: str

    def __str__(self) -> str:
        return (
            f"episode {self.episode}, step {self.step}: {self.kind} differs at {self.place}: "
            f"{self.fast} in the fast game, {self.reference} in the reference"
        )


def differences(episode: int, step: int, **pairs: tuple[Any, Any]) -> list[Difference]:
    """The first difference of each kind, between the fast game's value and the reference's."""
    return [
        Difference(episode, step, kind, place.lstrip("."), *map(str, values))
        for kind, pair in pairs.items()
        for place, *values in itertools.islice(_mismatches(*pair), 1)
    ]


def _mismatches(fast: Any, slow: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The innermost places at which two values differ, with what each has there."""
    if isinstance(fast, np.ndarray | np.generic):
        fast, slow = np.asarray(fast), np.asarray(slow)
        if (fast.shape, fast.dtype) != (slow.shape, slow.dtype):
            yield place, f"{fast.dtype}{list(fast.shape)}", f"{slow.dtype}{list(slow.shape)}"
        elif not np.array_equal(fast, slow):  # a compiler may round a division differently
            for index in np.argwhere(~np.isclose(fast, slow, rtol=1e-6, atol=0)):
                yield f"{place}{index.tolist()}", fast[tuple(index)], slow[tuple(index)]
    elif isinstance(fast, Mapping) and isinstance(slow, Mapping):
        for key in {**fast, **slow}:
            yield from _mismatches(fast.get(key), slow.get(key), f"{place}.{key}")
    elif fast == slow:
        return
    elif dataclasses.is_dataclass(fast) and type(fast) is type(slow):
        yield from _mismatches(vars(fast), vars(slow), place)
    elif isinstance(fast, list) and isinstance(slow, list):
        yield from _mismatches(dict(enumerate(fast)), dict(enumerate(slow)), place)
    elif isinstance(fast, set | frozenset) and isinstance(slow, set | frozenset):
        member = min(fast ^ slow)
        yield f"{place}.{member}", member in fast, member in slow
    else:
        yield place, fast, slow
