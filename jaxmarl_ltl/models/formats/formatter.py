"""The base of converters from other tools' models."""

from typing import Any

import numpy as np

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.model import ExplicitModel


class ExplicitFormatter:
    """Turns a foreign model into components. A subclass implements `convert`.

    `explicit` is the whole result. The other attributes are its parts.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.explicit = explicit = self.convert()
        self.n_states, self.n_actions = explicit.n_states, explicit.n_actions
        self.transition_function, self.initial_states = explicit.transitions, explicit.initial
        self.reward_functions = dict(explicit.rewards)
        self.action_to_label = dict(enumerate(explicit.action_names))
        self.var_order = list(explicit.valuations)

    def convert(self) -> ExplicitModel:
        if not isinstance(self.model, ExplicitModel):
            raise UserError(f"{type(self).__name__} cannot convert {type(self.model).__name__}.")
        return self.model

    @property
    def labels_to_states(self) -> dict[str, set[int]]:
        return {k: set(np.flatnonzero(v).tolist()) for k, v in self.explicit.labels.items()}

    def get_full_state_from_idx(self, index: int) -> tuple[Any, ...]:
        """The values of the state's variables, in `var_order`."""
        state = sparse.checked_index(index, self.n_states, "state")
        if not self.var_order:
            raise UserError("The model has no variables. Build it with state valuations.")
        return tuple(self.explicit.valuations[name][state].item() for name in self.var_order)
