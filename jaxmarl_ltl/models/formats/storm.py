"""Storm's own models, through stormpy."""

from typing import Any

import numpy as np

from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.distribution import StateDistribution
from jaxmarl_ltl.models.formats.formatter import ExplicitFormatter
from jaxmarl_ltl.models.model import ExplicitModel, number_actions, rewards_by_choice
from jaxmarl_ltl.models.sparse import ModelError
from jaxmarl_ltl.models.transitions import TransitionFunction, kind_for


class StormpyFormatter(ExplicitFormatter):
    """For Storm's sparse MDPs and Markov chains, with probabilities or with intervals.

    State rewards are paid with every action of the state. Several initial states are equally
    likely. Actions follow Storm's choice labels if no state has one twice.
    """

    def convert(self) -> ExplicitModel:
        model = self.model
        kind = getattr(getattr(model, "model_type", None), "name", type(model).__name__)
        if kind not in ("MDP", "DTMC") or not getattr(model, "is_sparse_model", False):
            raise ModelError(f"Expected one of Storm's sparse MDPs or DTMCs, not a {kind}.")
        if model.supports_parameters:
            raise ModelError("The model has parameters. Give each of them a value.")
        count = model.nr_states
        starts = model.nondeterministic_choice_indices if kind == "MDP" else range(count + 1)
        states = sparse.owners(np.array(starts))
        actions, action_names = number_actions(states, *self._choice_labels())
        function = self._transitions(states, actions)

        labels = {
            name: _mask(model.labeling.get_states(name), count)
            for name in sorted(model.labeling.get_labels())
        }
        if not labels.get("out_of_bounds", np.True_).any():  # Storm's check of ranges
            del labels["out_of_bounds"]
        rewards = {
            name: rewards_by_choice(function, states, actions, self._rewards(name, states))
            for name in sorted(model.reward_models)
        }
        initial = StateDistribution.over(count, np.array(model.initial_states))
        return ExplicitModel(function, initial, labels, rewards, self._valuations(), action_names)

    def state_rewards(self) -> dict[str, np.ndarray]:
        """What each reward pays for being in a state, whatever the action. Not for intervals."""
        nothing = np.zeros(self.model.nr_states)
        return {
            name: self._numbers(own.state_rewards) if own.has_state_rewards else nothing
            for name, own in self.model.reward_models.items()
            if not self.model.supports_uncertainty
        }

    def _transitions(self, states: np.ndarray, actions: np.ndarray) -> TransitionFunction:
        matrix = self.model.transition_matrix
        lengths = np.array([len(matrix.get_row(row)) for row in range(matrix.nr_rows)])
        successors = np.fromiter((entry.column for entry in matrix), np.int32)
        values = self._numbers(entry.value for entry in matrix)
        rows = states, actions, sparse.pointers(lengths), successors, values
        return kind_for(values).from_rows(self.model.nr_states, actions.max() + 1, *rows)

    def _rewards(self, name: str, states: np.ndarray) -> np.ndarray:
        rewards = self.model.reward_models[name]
        if rewards.has_transition_rewards:
            raise ModelError(f"'{name}' rewards transitions. Call reduce_to_state_based_rewards().")
        total = np.zeros((len(states), *[2] * self.model.supports_uncertainty))
        if rewards.has_state_rewards:
            total += self._numbers(rewards.state_rewards)[states]
        if rewards.has_state_action_rewards:
            total += self._numbers(rewards.state_action_rewards)
        return total

    def _numbers(self, values: Any) -> np.ndarray:
        if self.model.supports_uncertainty:
            return np.fromiter(((v.lower(), v.upper()) for v in values), (float, 2))
        return np.fromiter(map(float, values), float)

    def _choice_labels(self) -> tuple[np.ndarray, list[str]]:
        names, ids = [""], np.zeros(self.model.nr_choices, np.int64)
        if self.model.has_choice_labeling():
            for name in sorted(self.model.choice_labeling.get_labels()):
                ids[list(self.model.choice_labeling.get_choices(name))] = len(names)
                names.append(name)
        used, ids = np.unique(ids, return_inverse=True)
        return ids, [names[i] for i in used]

    def _valuations(self) -> dict[str, np.ndarray]:
        if not self.model.has_state_valuations():
            return {}
        valuations = self.model.state_valuations
        variables = sorted(valuations.get_all_variables(), key=lambda variable: variable.index)
        columns = {
            v.name: np.array(valuations.get_values_states(v))
            for v in variables
            if not v.has_rational_type()  # JANI's transient rewards, which are no part of a state
        }
        return {name: column for name, column in columns.items() if column.dtype != object}


def _mask(states: Any, count: int) -> np.ndarray:
    return np.bincount(np.fromiter(states, np.int64), minlength=count) > 0
