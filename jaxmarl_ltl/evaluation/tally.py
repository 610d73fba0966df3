"""Counting violations and masked actions, which either kind of task may have."""

from collections.abc import Iterable, Iterator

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
