import random

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmarl_ltl as jl
from jaxmarl_ltl.models import (
    ExplicitModel,
    IntervalRewardFunction,
    IntervalTransitionFunction,
    ModelError,
    RewardFunction,
    StateDistribution,
    TransitionFunction,
)
from tests.models.oracles import random_model

NAN = float("nan")


def test_indexing_a_transition_function():
    function = TransitionFunction(3, 2, {2: {0: {2: 1}}, 0: {1: {2: 0.75, 0: 0.25, 1: 0}}})

    assert function[0, 1, 2] == function[0][1][2] == 0.75
    assert function[0][1] == function[0, 1] == {0: 0.25, 1: 0, 2: 0.75}
    assert (function[1, 0, 0], function[2][0][0], function[1], function[0][0]) == (0, 0, {}, {})
    assert (function.sanity_check(), function.get_sparsity()) == (True, 3 / 18)
    for key in [slice(1), (0, slice(None))]:
        with pytest.raises(jl.UserError, match="cannot be sliced"):
            function[key]
    with pytest.raises(jl.UserError, match="cannot be sliced"):
        function[0][1][:]
    with pytest.raises(IndexError, match="successor 3 is out of range"):
        function[0, 1, 3]
    with pytest.raises(jl.UserError, match="read-only"):
        function[0][1][2] = 0.5


def test_from_arrays():
    dense = np.random.default_rng(0).dirichlet([1, 1, 1], (3, 2)) * [1, 0, 1]
    dense[1, 0] = 0
    bounds = np.stack([0 * dense, dense], axis=-1)

    points, intervals = (
        TransitionFunction.from_array(dense),
        IntervalTransitionFunction.from_array(bounds),
    )

    for index in np.ndindex(dense.shape):
        assert (points[index], intervals[index]) == (dense[index], (0, dense[index]))
    assert list(points[1]) == list(intervals[1]) == [1]
    assert points.get_sparsity() == intervals.get_sparsity() == 10 / 18
    assert not points.sanity_check()
    with pytest.raises(ModelError, match=r"Expected shape \(S, A, S\), not \(3, 2, 2\)"):
        TransitionFunction.from_array(dense[:, :, :2])


def test_storage_is_sparse():
    function = TransitionFunction(10**6, 10**6, {5: {7: {999_999: 1.0}}})
    assert (function[5, 7, 999_999], function.get_sparsity()) == (1, 1e-18)
    assert RewardFunction(10**9, 10**6, {10**9 - 1: {3: 2}})[10**9 - 1, 3] == 2


def test_point_intervals_leave_out_impossible_successors():
    points = TransitionFunction(2, 2, {0: {1: {0: 0, 1: 1}}, 1: {0: {0: 0.5, 1: 0.5}}})
    intervals = IntervalTransitionFunction.from_transition_function(points)
    assert isinstance(intervals, TransitionFunction)
    assert (intervals[0], intervals[1, 0, 0]) == ({1: {1: (1, 1)}}, (0.5, 0.5))
    assert intervals.sanity_check()


def test_the_point_estimate():
    rows = {0: {0: {1: (0.4, 0.9), 2: (0.5, 0.8)}, 1: {0: (1, 1), 2: (0, 0)}}}
    intervals = IntervalTransitionFunction(3, 2, rows)

    points = intervals.point_estimate()

    assert points[0, 0] == pytest.approx({1: 0.4625, 2: 0.5375})
    assert (type(points), points[0, 1], intervals[0]) == (TransitionFunction, {0: 1, 2: 0}, rows[0])
    wide = random_model(0, slack=0.8, optional=True).transitions
    points = wide.point_estimate()
    assert points.sanity_check()
    assert ((wide.lower <= points.values) & (points.values <= wide.upper)).all()


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({0: 0.5, 1: 0.4}, "probabilities sum to 0.9"),
        ({0: 0.6, 1: 0.6}, "probabilities sum to 1.2"),
        ({0: -0.5, 1: 1.5}, "-0.5 of successor 0 is not between"),
        ({0: (0.2, 0.8), 1: (0.7, 0.3)}, r"\[0.7, 0.3\] of successor 1 is inverted"),
        ({0: (0.6, 0.8), 1: (0.6, 0.8)}, "lower bounds sum to 1.2"),
        ({0: (0.1, 0.4), 1: (0.1, 0.4)}, "upper bounds sum to 0.8"),
        ({0: (0, 1.5)}, "not between 0 and 1"),
    ],
)
def test_a_row_that_is_no_distribution_is_named(row, problem):
    kind = IntervalTransitionFunction if isinstance(row[0], tuple) else TransitionFunction
    function = kind(2, 3, {1: {2: row}})
    assert not function.sanity_check()
    with pytest.raises(ModelError, match=f"State 1, action 2: .*{problem}"):
        ExplicitModel(function, StateDistribution(2, {0: 1}))


@pytest.mark.parametrize(
    ("kind", "entries", "problem"),
    [
        (TransitionFunction, {1: {2: {0: NAN}}}, "NaN"),
        (TransitionFunction, {1: {2: {2: 1}}}, "successor 2 is out of range"),
        (TransitionFunction, {1: {2: {-1: 1}}}, "successor -1 is out of range"),
        (TransitionFunction, {1: {2: {0: (0, 1)}}}, "Expected a number"),
        (IntervalTransitionFunction, {1: {2: {0: (0, NAN)}}}, "NaN"),
        (IntervalTransitionFunction, {1: {2: {0: 1}}}, "Expected a pair"),
        (RewardFunction, {1: {2: NAN}}, "NaN"),
        (RewardFunction, {1: {3: 0}}, "action 3 is out of range"),
        (IntervalRewardFunction, {1: {2: (2, 1)}}, "inverted"),
    ],
)
def test_malformed_entries_are_named(kind, entries, problem):
    with pytest.raises(ModelError, match=f"State 1, action [23]: .*{problem}"):
        kind(2, 3, entries)


def test_reward_functions():
    function = RewardFunction.from_array([[1, 0], [-2, 3]])
    assert (function[1, 0], function[1][1], function[0]) == (-2, 3, {0: 1, 1: 0})
    assert RewardFunction(2, 2)[1, 1] == 0
    assert IntervalRewardFunction.from_reward_function(function)[1] == {0: (-2, -2), 1: (3, 3)}
    assert IntervalRewardFunction.from_array([[[1, 2], [3, 5]]]).point_estimate()[0] == {
        0: 1.5,
        1: 4,
    }

    partial = IntervalRewardFunction.from_dict({1: {0: (2, 4)}}, 2, 2, fillval=-7)

    assert isinstance(partial, RewardFunction)
    assert (partial[1], partial[1, 1], partial[0][0]) == ({0: (2, 4)}, (-7, -7), (-7, -7))
    assert partial.at(np.array([0, 1, 1]), np.array([0, 0, 1])).tolist() == [
        [-7, -7],
        [2, 4],
        [-7, -7],
    ]
    assert (partial.point_estimate()[1, 0], partial.point_estimate()[1, 1]) == (3, 0)


def test_a_state_distribution():
    distribution = StateDistribution.from_array([0, 0.25, 0, 0.25])
    with pytest.raises(ModelError, match=r"sum to 0\.5"):
        distribution.sample(random.Random(0))
    distribution[3] = 0.75
    assert [distribution[state] for state in range(4)] == [0, 0.25, 0, 0.75]

    rng, keys = random.Random(0), jax.random.split(jax.random.key(0), 2000)
    for draws in ([distribution.sample(rng) for _ in keys], jax.vmap(distribution.sample)(keys)):
        counts = np.bincount(draws)
        assert counts[0] == counts[2] == 0
        assert stats.binomtest(int(counts[1]), 2000, 0.25).pvalue > 1e-4
    with pytest.raises(ModelError, match="State 1: The probability nan"):
        distribution[1] = NAN


def test_labels_become_atoms():
    names = ["ok", "Done!", "done_", "true", "2nd"]
    labels = {name: np.array([i % 2 == 0]) for i, name in enumerate(names)}
    model = ExplicitModel(TransitionFunction(1, 1), StateDistribution(1, {0: 1}), labels)
    atoms = {name: bool(column[0]) for name, column in model.atoms.items()}
    assert atoms == {"ok": 1, "done__": 0, "done_": 1, "label_true": 0, "label_2nd": 1}
    assert model.transitions[0] == {0: {0: 1}}
