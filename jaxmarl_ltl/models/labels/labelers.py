"""Naming the states that satisfy a predicate, and the abstract states that may or must."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmarl_ltl.errors import UserError, located
from jaxmarl_ltl.models.labels import boxes, properties


@dataclass(frozen=True)
class StateLabel:
    """A name for the states that meet a predicate."""

    name: str
    predicate: Callable[[Any], Any]

    def __call__(self, state: Any) -> bool:
        return bool(self.predicate(state))


class StateLabeler:
    """Several labels, with distinct names."""

    def __init__(self, labels: Iterable[StateLabel]) -> None:
        self.labels = tuple(sorted(labels, key=lambda label: label.name))
        if len(self.get_labels()) < len(self.labels):
            raise UserError("Two labels have the same name.")

    def get_labels(self) -> set[str]:
        return {label.name for label in self.labels}

    def get_labels_of_state(self, state: Any) -> set[str]:
        return {label.name for label in self.labels if label(state)}

    def tabulate(self, states: Iterable[Any]) -> dict[str, np.ndarray]:
        """The `labels` of an `ExplicitModel` whose states are these, in this order."""
        listed = list(states)
        return {label.name: np.array([label(s) for s in listed], bool) for label in self.labels}


class AbstractStateLabeler:
    """Labels states that each stand for many. Every label `x` has a companion, `not_x`.

    `abstraction_mapper.abstract_to_original_state(i)` gives a set of states, or a closed box as
    [lower bounds, upper bounds]. Boxes are decided by Z3, which needs the `z3` extra.
    """

    def __init__(self, original_labeler: StateLabeler, abstraction_mapper: Any) -> None:
        self.original_labeler, self.abstraction_mapper = original_labeler, abstraction_mapper
        names = original_labeler.get_labels()
        if clashes := sorted(names & {f"not_{name}" for name in names}):
            raise UserError(f"The label '{clashes[0]}' has the name of another's companion.")

    def get_labels(self) -> set[str]:
        return {p + name for name in self.original_labeler.get_labels() for p in ("", "not_")}

    def get_labels_of_abstract_state_exist(self, abstract_state: Any) -> set[str]:
        """Those true somewhere in it: an over-approximation."""
        return {name for name, (somewhere, _) in self._decide(abstract_state).items() if somewhere}

    def get_labels_of_abstract_state_forall(self, abstract_state: Any) -> set[str]:
        """Those true throughout it: an under-approximation."""
        return {name for name, (_, fails) in self._decide(abstract_state).items() if not fails}

    def parse_property(self, text: str) -> str:
        """A PRISM property with its negations pushed inwards, and `!"x"` written `"not_x"`."""
        return properties.without_negated_labels(text, self.original_labeler.get_labels())

    def _decide(self, abstract_state: Any) -> dict[str, tuple[bool, bool]]:
        """Whether each label may hold somewhere, and whether it may fail somewhere."""
        region = self.abstraction_mapper.abstract_to_original_state(abstract_state)
        decided: dict[str, tuple[bool, bool]] = {}
        for label in self.original_labeler.labels:
            if isinstance(region, Set):
                values = set(map(label, region))
                holds, fails = True in values, False in values
            else:
                with located(f"Label '{label.name}' on abstract state {abstract_state}"):
                    holds, fails = boxes.possible_values(label.predicate, region)
            decided |= {label.name: (holds, fails), f"not_{label.name}": (fails, holds)}
        return decided
