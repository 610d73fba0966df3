"""Declared distributions, and the check of samplers against supports."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl import models
from jaxmarl_ltl.envs import distributions
from tests.own_games import Ladder, ListedLadder, ShellGame, game_of, variant


@pytest.mark.parametrize("kind", [Ladder, ListedLadder, ShellGame])
def test_the_example_games_keep_the_protocol(kind):
    assert jl.check_env(kind()) is None


def test_a_tree_of_distributions_lists_and_draws_the_product():
    tree = {
        "coins": jl.Bernoulli(np.array([0.5, 0.1])),
        "die": jl.Categorical([0.2, 0.0, 0.8, 0.0], values=[10, 20, 30, 40]),
        "fixed": 7,
    }
    outcomes, chances = jax.device_get(distributions.support(tree))
    keys = jax.random.split(jax.random.key(0), 50_000)
    drawn = jax.device_get(jax.jit(jax.vmap(lambda key: distributions.sample(key, tree)))(keys))

    assert (len(chances), chances.sum()) == (16, pytest.approx(1))
    for own, weights in [(outcomes, chances), (drawn, np.full(len(keys), 1 / len(keys)))]:
        event = own["coins"][:, 0] & ~own["coins"][:, 1] & (own["die"] == 30)
        assert weights[event].sum() == pytest.approx(0.5 * 0.9 * 0.8, abs=0.01)
        assert set(own["die"][weights > 0]) == {10, 30}
        assert (own["fixed"] == 7).all()


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (jl.Bernoulli(1.2, (2,)), "must be at least 0 and sum to 1"),
        (jl.Categorical([0.5, 0.6], (2,), [False, True]), "must be at least 0 and sum to 1"),
        (jl.Categorical([0.5, 0.5], (2,), [False]), "needs 2 values"),
        (jl.Categorical(0.5), "a probability for each option"),
    ],
)
def test_impossible_distributions(noise, message):
    with pytest.raises(jl.UserError, match=message):
        models.enumerate_env(variant(Ladder, noise_distribution=lambda self, state: noise)())


def test_too_many_outcomes_are_refused_before_they_are_listed():
    with pytest.raises(jl.UserError, match="200 independent draws"):
        distributions.support(jl.Bernoulli(0.5, (200,)))


def test_an_environment_with_too_much_chance_to_list_still_keeps_the_protocol():
    def transition(self, state, actions, noise):
        return Ladder.transition(self, state, actions, noise[:2])

    wide = {"noise_distribution": lambda self, state: jl.Bernoulli(0.5, 200)}
    assert jl.check_env(variant(Ladder, transition=transition, **wide)()) is None


def rare_failure(where):
    """With `fail=0` the support has no failure, but the sampler has one in 10,000 there."""
    return {
        "sample_noise": lambda self, key, state: jnp.full(
            2, jax.random.uniform(key) < 1e-4 * where(state)
        )
    }


OUTSIDE = r"`sample_noise` gives noise=\[True, True\].* says 0"
MISFITS = {
    "rare": (ListedLadder, rare_failure(lambda state: 1), OUTSIDE),
    "in_one_state": (
        ListedLadder,
        rare_failure(lambda s: (s.heights == 2).all()),
        r"heights=\[2, 2",
    ),
    "on_one_step": (ListedLadder, rare_failure(lambda state: state.step == 4), "step=4"),
    "of_a_declared_one": (Ladder, rare_failure(lambda state: 1), OUTSIDE),
    "never_drawn": (
        ListedLadder,
        {"noise_support": lambda self, state: ListedLadder(0.01).noise_support(state)},
        "frequencies differ",
    ),
    "start": (
        ListedLadder,
        {
            "reset": lambda self, key: Ladder.reset(self, key)._replace(
                heights=(jax.random.uniform(key, (2,)) < 1e-4).astype(jnp.int32)
            )
        },
        "`reset` gives heights",
    ),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_support_that_belies_its_sampler_is_refused(misfit):
    kind, members, message = MISFITS[misfit]
    env = variant(kind, **members)(fail=0)
    with pytest.raises(jl.ConformanceError, match=message):
        models.check_game(game_of(env, "F a_top"))


def test_no_shield_rests_on_such_a_support():
    env = variant(ListedLadder, **MISFITS["rare"][1])(fail=0)
    with pytest.raises(jl.ConformanceError, match=OUTSIDE):
        jl.make(env, safety="G !clash", shield="joint")


def test_a_random_start_that_is_not_listed_is_not_taken_for_the_only_one():
    env = variant(Ladder, **MISFITS["start"][1])()
    with pytest.raises(jl.UserError, match="does not list its starts"):
        models.enumerate_env(env)


def test_chance_that_is_kept_in_the_state_cannot_be_listed():
    env = variant(Ladder, reset=lambda self, key: (Ladder.reset(self, key), jax.random.key(1)))()
    with pytest.raises(jl.UserError, match="its state holds a random key"):
        models.enumerate_env(env)


class Initialised(Ladder):
    def __init__(self, chances):
        self.chances = np.array(chances)

    def noise_distribution(self, state):
        return jl.Bernoulli(self.chances)


@dataclasses.dataclass(frozen=True)
class Uncompared(Ladder):
    fail: float = dataclasses.field(default=0.3, compare=False)


@pytest.mark.parametrize("make", [lambda p: Initialised([p, p]), Uncompared], ids=["init", "field"])
def test_environments_with_other_parameters_never_share_rules(make):
    assert make(0.0) == make(0.0) != make(1.0)
    values = [models.check_game(game_of(make(p), "F a_top")).value for p in (0.0, 1.0)]
    assert values == pytest.approx([1, 0], abs=1e-9)


def test_parameters_that_are_no_fields_cannot_be_stored():
    with pytest.raises(jl.UserError, match="sets 'chances' in its own `__init__`"):
        jl.train(Initialised([0.1, 0.1]), formula="F a_top")


def test_an_environment_is_not_taken_for_a_later_one_of_the_same_name():
    first, second = (type("Twin", (Ladder,), {}) for _ in range(2))
    assert [type(jl.make(kind(), formula="F a_top").env) for kind in (first, second)] == [
        first,
        second,
    ]
