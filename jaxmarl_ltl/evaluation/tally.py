"""Counting violations and masked actions, which either kind of task may have."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxmarl_ltl.evaluation.play import Records


class SafetyTally:
    def __init__(self) -> None:
        self.violations, self._masking = 0, np.zeros(2)

    def counting(self, parts: Iterable[Records]) -> Iterator[Records]:
        for part in parts:
            self.violations += int(part.violated.sum())
            if part.masking is not None:
                self._masking += part.masking.sum(axis=0, dtype=np.float64)
            yield part

    @property
    def masked_share(self) -> float | None:
        legal, masked = self._masking.tolist()
        return masked / legal if legal else None


def safety_json(violations: int | None, masked_share: float | None) -> dict[str, Any]:
    """A run's report adds the violations of training to `violations`."""
    figures = {"violations": violations, "evaluation_violations": violations}
    return {k: v for k, v in (figures | {"masked_share": masked_share}).items() if v is not None}
