"""What trains side by side in one program."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl._core.random import Stream, stream_key
from jaxmarl_ltl.learners.learner import Budget, Learner, Metrics
from jaxmarl_ltl.learners.settings import LearnerSettings


class Members(Protocol):
    """Each member has its own `inputs`, which are traced, and its own training state."""

    @property
    def budget(self) -> Budget: ...

    def inputs(self) -> Any:
        """Stacked."""

    def init(self, inputs: Any) -> Any: ...

    def update(self, state: Any, inputs: Any) -> tuple[Any, Metrics]: ...

    def name(self, member: int) -> str: ...


@dataclass(frozen=True)
class Seeds:
    """A learner's seeds. `variants` are settings that differ from its own in traced numbers alone.

    Each variant is trained with every seed, and the first variant's seeds come first.
    """

    learner: Learner
    seeds: Sequence[int]
    variants: Sequence[LearnerSettings] = ()

    @property
    def budget(self) -> Budget:
        return self.learner.budget

    def inputs(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        numbers = [variant.numbers() for variant in self.variants or [self.learner.settings]]
        columns = jax.tree.map(
            lambda *x: np.repeat(x, len(self.seeds)).astype(np.float32), *numbers
        )
        return np.tile(np.array(self.seeds, np.int32), len(numbers)), columns

    def init(self, inputs: tuple[Array, dict[str, Array]]) -> Any:
        return self._with(inputs[1]).init(stream_key(inputs[0], Stream.TRAINING))

    def update(self, state: Any, inputs: tuple[Array, dict[str, Array]]) -> tuple[Any, Metrics]:
        return self._with(inputs[1]).update(state)

    def name(self, member: int) -> str:
        return f"seed {self.seeds[member % len(self.seeds)]}"

    def _with(self, numbers: dict[str, Array]) -> Learner:
        return dataclasses.replace(
            self.learner, settings=self.learner.settings.with_numbers(numbers)
        )
