"""The stage solvers, against worked cases, Nashpy, OpenSpiel and plainly written programs."""

import itertools
import warnings

import nashpy
import numpy as np
import pyspiel
import pytest
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

from jaxmarl_ltl import UserError
from jaxmarl_ltl.equilibria.stages.games import Criteria
from jaxmarl_ltl.equilibria.stages.solver import best_equilibria

SELECTIONS = ("welfare", "fair")
CHICKEN = np.array([[[6, 2], [7, 0]], [[6, 7], [2, 0]]]) / 7
BATTLE = np.array([[[3, 0], [0, 2]], [[2, 0], [0, 3]]]) / 3


def solved(games, concept="nash", select="welfare"):
    """Games may have fewer actions for some players. Tempting ones are added, and masked."""
    games = np.array(games, float)
    shape, most = games.shape[2:], max(games.shape[2:])
    cubes = np.pad(games, [(0, 0), (0, 0), *((most - n, 0) for n in shape)], constant_values=9)
    masks = np.tile(np.arange(most) >= most - np.array(shape)[:, None], (len(games), 1, 1))
    joint = best_equilibria(cubes, masks, concept, Criteria(select))
    joint = joint[:, *(slice(most - n, None) for n in shape)]
    assert joint.min() >= 0
    assert joint.reshape(len(games), -1).sum(axis=1) == pytest.approx(1)
    return joint


def values(game, joint):
    return np.array([(own * joint).sum() for own in game])


def score(payoffs, select):
    """Greater is better."""
    return (-round(np.ptp(payoffs), 5) * (select == "fair"), round(sum(payoffs), 5))


def swaps(game):
    """For each player and each pair of its actions, the gain in each cell from swapping them."""
    for player, own in enumerate(game):
        for told, played in itertools.permutations(range(own.shape[player]), 2):
            gain = np.zeros(own.shape)
            np.moveaxis(gain, player, 0)[told] = own.take(played, player) - own.take(told, player)
            yield gain.ravel()


def assert_is_nash(game, joint):
    mixtures = [np.moveaxis(joint, i, 0).reshape(n, -1).sum(1) for i, n in enumerate(joint.shape)]
    assert np.prod(np.meshgrid(*mixtures, indexing="ij"), axis=0) == pytest.approx(joint)
    assert max((gain @ joint.ravel() for gain in swaps(game)), default=0) < 2e-9


def random_games(shape, count, degenerate=False):
    rng, size = np.random.default_rng([*shape, degenerate]), (count, len(shape), *shape)
    return rng.integers(0, 3, size) / 2 if degenerate else rng.random(size)


def test_in_chicken_a_mediator_beats_every_nash_equilibrium():
    # The Nash equilibria pay (7, 2), (2, 7) and 14/3 each.
    assert values(CHICKEN, solved([CHICKEN])[0]) == pytest.approx([2 / 3, 2 / 3])
    for select in SELECTIONS:
        [joint] = solved([CHICKEN], "correlated", select)
        assert joint == pytest.approx(np.array([[0.5, 0.25], [0.25, 0]]), abs=1e-7)
        assert values(CHICKEN, joint) == pytest.approx([0.75, 0.75])


def test_in_the_battle_of_the_sexes_the_fair_choice_is_mixed():
    assert solved([BATTLE])[0].tolist() == [[1, 0], [0, 0]]  # the first of two
    assert solved([BATTLE], select="fair")[0] == pytest.approx(np.outer([0.6, 0.4], [0.4, 0.6]))
    assert solved([BATTLE], "correlated", "fair")[0] == pytest.approx(np.eye(2) / 2)


def test_the_fair_choice_can_lie_between_extreme_equilibria():
    game = [[[0.0, 1.0]], [[0.25, 0.25]]]  # the second player alone chooses, and is indifferent
    assert solved([game], select="fair")[0] == pytest.approx(np.array([[0.75, 0.25]]))


@pytest.mark.parametrize("concept", ["nash", "correlated"])
def test_rounding_of_float32_does_not_make_a_good_equilibrium_unfair(concept):
    game = [[[0, 0], [0, 0.8]], [[0, 0], [0, float(np.float32(0.8))]]]
    assert solved([game], concept, "fair")[0, 1, 1] == pytest.approx(1)


@pytest.mark.parametrize("degenerate", [False, True])
@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (2, 4), (4, 3)])
def test_two_player_nash_is_the_best_that_nashpy_finds(shape, degenerate):
    """Nashpy misses some equilibria of a degenerate game, so there ours may be better."""
    games = random_games(shape, 12, degenerate)
    found = zip(games, *(solved(games, select=select) for select in SELECTIONS), strict=True)
    for game, *ours in found:
        with warnings.catch_warnings(action="ignore"):
            other = nashpy.Game(*game)
            theirs = [*(other.support_enumeration() if degenerate else other.vertex_enumeration())]
        for select, joint in zip(SELECTIONS, ours, strict=True):
            assert_is_nash(game, joint)
            scores = [score(values(game, np.outer(*pair)), select) for pair in theirs]
            own = score(values(game, joint), select)
            assert all(own >= other for other in scores)
            assert degenerate or own in scores


def best_by_integer_program(game, select):
    """The variables are both mixtures, their supports, both payoffs, and the spread."""
    rows, columns = game.shape[1:]
    n, own = rows + columns, np.repeat(np.eye(2), [rows, columns], axis=0)
    pays = np.block([[np.zeros((rows, rows)), game[0]], [game[1].T, np.zeros((columns, columns))]])
    shortfalls = np.hstack([-pays, np.zeros((n, n)), own, np.zeros((n, 1))])
    used, last = np.eye(n, 2 * n + 3, n), np.eye(2 * n + 3)[-3:]
    constraints = [
        LinearConstraint(np.pad(own.T, [(0, 0), (0, n + 3)]), 1, 1),
        LinearConstraint(shortfalls, 0),
        LinearConstraint(shortfalls + used, ub=1),
        LinearConstraint(used - np.eye(n, 2 * n + 3), 0),
        LinearConstraint(np.array([[1, -1, 1], [-1, 1, 1]]) @ last, 0),
    ]
    how = {"integrality": used.sum(axis=0), "bounds": Bounds(0, 1), "options": {"mip_rel_gap": 0}}
    if select == "fair":
        spread = milp(last[2], constraints=constraints, **how).fun
        constraints.append(LinearConstraint(last[2], ub=spread + 1e-6))
    return milp(-last[0] - last[1], constraints=constraints, **how).x[-3:-1]


@pytest.mark.parametrize("select", SELECTIONS)
@pytest.mark.parametrize("shape", [(1, 3), (3, 3), (4, 5)])
def test_two_player_nash_is_complete_on_degenerate_games(shape, select):
    games = random_games(shape, 14, degenerate=True)
    games[0], games[1, 1], games[2, :, :, 0] = 0, 1 - games[1, 0], games[2, :, :, 1]
    for game, joint in zip(games, solved(games, select=select), strict=True):
        assert_is_nash(game, joint)
        best = best_by_integer_program(game, select)
        assert score(values(game, joint), select) == pytest.approx(score(best, select), abs=1e-4)


def best_by_linear_program(game, select):
    flat, rows = game.reshape(len(game), -1), [np.append(gain, 0) for gain in swaps(game)]
    rows += [np.append(a - b, -1) for a, b in itertools.permutations(flat, 2)]
    last = np.eye(flat.shape[1] + 1)[-1]
    program = {"A_ub": rows, "b_ub": np.zeros(len(rows)), "A_eq": [1 - last], "b_eq": [1]}
    spread = linprog(last, **program).fun + 1e-9 if select == "fair" else 1
    bounds = [(0, 1)] * flat.shape[1] + [(0, spread)]
    return flat @ linprog(np.append(-flat.sum(axis=0), 0), bounds=bounds, **program).x[:-1]


@pytest.mark.parametrize("select", SELECTIONS)
@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 2), (2, 2, 2, 2)])
def test_correlated_equilibria_are_the_best_for_any_number_of_players(shape, select):
    games = np.concatenate([random_games(shape, 8), random_games(shape, 8, degenerate=True)])
    for game, joint in zip(games, solved(games, "correlated", select), strict=True):
        assert max(gain @ joint.ravel() for gain in swaps(game)) < 1e-8
        best = best_by_linear_program(game, select)
        assert score(values(game, joint), select) == pytest.approx(score(best, select), abs=1e-4)


@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 2)])
def test_openspiel_finds_no_gain_at_the_correlated_equilibria(shape):
    games = np.concatenate([random_games(shape, 4), random_games(shape, 4, degenerate=True)])
    for game, joint in zip(games, solved(games, "correlated", "fair"), strict=True):
        theirs = pyspiel.convert_to_turn_based(pyspiel.create_tensor_game(list(game)))
        device = []
        for cell in zip(*np.nonzero(joint), strict=True):
            state, table = theirs.new_initial_state(), {}
            for action in cell:
                pure = [(a, float(a == action)) for a in state.legal_actions()]
                table[state.information_state_string()] = pure
                state.apply_action(action)
            device.append((joint[cell], pyspiel.TabularPolicy(table)))
        found = pyspiel.ce_dist(theirs, device)
        assert found.dist_value < 1e-7
        assert found.on_policy_values == pytest.approx(values(game, joint))


def test_three_players_reach_an_equilibrium_no_worse_than_any_pure_one():
    first, second, third = np.indices([2, 2, 2])
    pennies = [first == second, second == third, third != first]  # Jordan's: all mix evenly
    assert solved([pennies])[0] == pytest.approx(np.full([2, 2, 2], 1 / 8))

    games = np.concatenate([random_games((2, 2, 2), 20, flag) for flag in (False, True)])
    for game, joint in zip(games, solved(games), strict=True):
        assert_is_nash(game, joint)
        is_pure = np.all([own == own.max(i, keepdims=True) for i, own in enumerate(game)], axis=0)
        assert values(game, joint).sum() >= game.sum(axis=0)[is_pure].max(initial=0) - 1e-9


def test_too_many_supports_are_refused_with_a_concept_that_works():
    games = random_games((16, 16), 1) + np.array([np.eye(16), -np.eye(16)])  # no pure equilibrium
    with pytest.raises(UserError, match=r"16 by 16 actions.*'correlated'"):
        solved(games)
    [joint] = solved(games, "correlated")
    assert max(gain @ joint.ravel() for gain in swaps(games[0])) < 1e-8
