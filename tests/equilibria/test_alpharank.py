import math

import numpy as np
import pytest

import jaxmarl_ltl as jl
from tests.evaluation.test_play import constant

BATTLE = np.array([[[3, 0], [0, 2]], [[2, 0], [0, 3]]])


@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("shape", [(2, 2), (3, 5), (1, 4), (2, 3, 4), (3, 3, 3)], ids=str)
def test_it_equals_openspiel(shape, alpha):
    alpharank = pytest.importorskip("open_spiel.python.egt.alpharank")
    payoffs = np.random.default_rng(sum(shape)).random((len(shape), *shape))

    expected = alpharank.compute(list(payoffs), m=50, alpha=alpha)[2]

    np.testing.assert_allclose(jl.alpha_rank(payoffs, alpha).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("alpha", [0, 0.3, 7, 1e4])
def test_a_common_payoff_gives_its_gibbs_distribution(alpha):
    shared = np.random.default_rng(1).random((3, 2, 4))
    weights = np.exp(alpha * 49 * (shared - shared.max()))  # by detailed balance
    mass = jl.alpha_rank([shared] * 3, alpha)
    np.testing.assert_allclose(mass, weights / weights.sum(), rtol=1e-6, atol=1e-300)


@pytest.mark.parametrize("scale", [1, 1e300])
@pytest.mark.parametrize("alpha", [100, 1e6, 1e300, math.inf])
def test_equal_sinks_share_the_mass_at_any_intensity(alpha, scale):
    np.testing.assert_allclose(jl.alpha_rank(scale * BATTLE, alpha), np.eye(2) / 2, atol=1e-6)
    pennies = scale * np.array([[1, -1], [-1, 1]])
    np.testing.assert_allclose(jl.alpha_rank([pennies, -pennies], alpha), 0.25, atol=1e-6)


def test_degenerate_tables():
    np.testing.assert_allclose(jl.alpha_rank(np.zeros((2, 2, 3)), math.inf), 1 / 6)
    assert jl.alpha_rank([[[0.5]], [[0.5]]]).tolist() == [[1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.zeros((2, 2))], "an axis for each seat"),
        ([[[[1, 2], [3]], [[1], [2]]]], "an axis for each seat"),
        ([np.full((2, 2, 2), np.nan)], "finite"),
        ([np.zeros((2, 51, 50))], "2,550 profiles"),
        ([BATTLE, -1], "'alpha' must be at least 0"),
        ([BATTLE, 1, 1], "'population' must be at least 2"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(jl.UserError, match=message):
        jl.alpha_rank(*arguments)


def test_cross_play_tables_and_an_agent_that_minimises():
    hare, stag = (jl.Policy(constant, action) for action in (0, 1))
    game = jl.make("stag_hunt", formula="{agent}_stag", comparator=[">=", "<="], max_moves=1)

    table = jl.cross_play(
        game, [{"H": hare, "S": stag}, {"S": stag, "H": hare, "h": hare}], episodes=3
    )

    assert table.satisfaction.tolist() == [[[0, 0, 0], [1, 1, 1]], [[1, 0, 0], [1, 0, 0]]]
    assert table.profiles[4] == ("S", "H")
    np.testing.assert_allclose(table.alpha_rank(), [[0, 0, 0], [0, 0.5, 0.5]], atol=1e-9)
