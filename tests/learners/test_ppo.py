import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._batching import take
from jaxmarl_ltl.envs.stag_hunt import StagHunt
from jaxmarl_ltl.games.rollout import collect
from jaxmarl_ltl.learners.learner import Budget
from jaxmarl_ltl.learners.loop import train_seeds

KEY = jax.random.key(0)
SMALL = jl.PPOSettings(num_envs=32, rollout_steps=8, hidden=(16,), learning_rate=1e-2)


def stag_hunt(**settings):
    return jl.make("stag_hunt", max_moves=4, **settings)


def trained(learner, trainable=None):
    def run(key):
        start, updates = learner.init(key), learner.budget.updates
        return start, *jax.lax.scan(
            lambda s, _: learner.update(s, trainable), start, length=updates
        )

    return jax.jit(run)(KEY)


def satisfaction(learner, state):
    profile = [learner.policy(state.params, agent) for agent in (0, 1)]
    return jl.evaluate_policies(learner.game, [profile], episodes=1000)[0].satisfaction


def first_values(learner, state):
    _, start = learner.game.reset(KEY)
    return jax.vmap(learner._value)(state.params["critic"], start.obs, jnp.arange(2))


def differs(a, b):
    return any(jax.tree.leaves(jax.tree.map(lambda x, y: bool((x != y).any()), a, b)))


@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
def test_each_agent_learns_its_own_objective(shared):
    game = stag_hunt(formula=["G player_0_stag", "F player_1_stag"], comparator=[">=", "<="])
    learner = jl.IPPO(game, dataclasses.replace(SMALL, share_parameters=shared), 20_000)

    _, state, metrics = trained(learner)

    wants, avoids = satisfaction(learner, state)
    assert wants > 0.95
    assert avoids < 0.05
    assert differs(take(state.params, 0), take(state.params, 1)) != shared
    assert (metrics.totals.episodes == 64).all()
    assert (metrics.totals.length == 256).all()
    np.testing.assert_array_equal(metrics.totals.returns[:, 0], metrics.totals.satisfied[:, 0])


@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
def test_a_frozen_agent_stays_while_the_other_finds_its_best_reply(shared):
    learner = jl.IPPO(stag_hunt(), dataclasses.replace(SMALL, share_parameters=shared), 60_000)

    start, state, _ = trained(learner, jnp.array([True, False]))

    assert not differs(
        take((start.params, start.optimiser), 1), take((state.params, state.optimiser), 1)
    )
    assert satisfaction(learner, state)[0] == pytest.approx(1 / 4, abs=0.05)  # against uniform


class HareOnly(StagHunt):
    def action_mask(self, state):
        return jnp.array([[True, False]] * 2)


class Endless(jl.Game):
    """Treats the horizon as an interruption, as a safety task does."""

    def step(self, key, state, actions):
        state, timestep = super().step(key, state, actions)
        return state, dataclasses.replace(timestep, discount=jnp.float32(1))


@pytest.mark.parametrize(
    ("kind", "value"),
    [pytest.param(jl.Game, 1 + 0.5, id="ending"), pytest.param(Endless, 2, id="interruption")],
)
def test_the_critic_reaches_the_known_value_under_a_mask(kind, value):
    options = jl.GameOptions(reward_mode="handcrafted", clock=False)
    game = kind(HareOnly(max_moves=2, hare_payoff=1), stag_hunt().specs, options)
    learner = jl.IPPO(game, dataclasses.replace(SMALL, gamma=0.5), 30_000)

    _, state, metrics = trained(learner)

    np.testing.assert_allclose(first_values(learner, state), value, atol=0.03)
    np.testing.assert_array_equal(metrics.totals.returns[:, 0], 2 * metrics.totals.episodes)
    assert not metrics.losses["entropy"].any()


def test_an_interruption_bootstraps_from_the_final_observation():
    options = jl.GameOptions(reward_mode="handcrafted")
    game = Endless(HareOnly(max_moves=1), stag_hunt(formula="both_hare").specs, options)
    learner = jl.IPPO(game, dataclasses.replace(SMALL, num_envs=1), 8)

    @jax.jit
    def advantages_and_errors(key):
        state = learner.init(key)
        act = functools.partial(learner._act, state.params)
        _, window, _ = collect(game, act, state.episodes, key, 8)
        value = functools.partial(learner._value, take(state.params["critic"], 0), agent=0)
        errors = 3 + value(window.result.final_obs) - value(window.obs)
        return learner._samples(state.params, window).advantages[0], errors[:, 0, 0]

    advantages, errors = advantages_and_errors(KEY)

    assert abs(errors[0] - 3) > 0.01  # the final observation is worth something else than the first
    np.testing.assert_allclose(advantages, errors, rtol=1e-5)


def test_the_ratio_starts_at_one_and_no_key_is_reused():
    settings = dataclasses.replace(SMALL, epochs=1, minibatches=1)
    learner = jl.IPPO(jl.make("coins", observation="structured"), settings, 256)

    with jax.debug_key_reuse(True):
        _, metrics = jax.jit(lambda key: learner.update(learner.init(key)))(jax.random.key(1))

    np.testing.assert_allclose(metrics.losses["ratio"], 1, atol=1e-6)
    np.testing.assert_allclose(metrics.losses["entropy"], np.log(7), atol=1e-3)


def test_seeds_repeat_exactly_and_do_not_affect_each_other():
    learner = jl.IPPO(stag_hunt(), dataclasses.replace(SMALL, minibatches=7), 3 * 256)

    together = train_seeds(learner, [5, 6, 5]).state.params
    alone = train_seeds(learner, [6]).state.params

    assert not differs(take(together, 0), take(together, 2))
    assert differs(take(together, 0), take(together, 1))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[1], b[0], atol=1e-4), together, alone)


def test_the_loop_spends_exactly_the_budget_in_a_bounded_number_of_chunks():
    settings = dataclasses.replace(SMALL, num_envs=1, rollout_steps=4, minibatches=1)

    result = train_seeds(jl.IPPO(stag_hunt(), settings, 4 * 301), [0])

    assert result.state.updates.tolist() == [301]
    assert [len(result.curve), result.curve[-1].env_steps] == [101, 1204]
    assert sum(point.values["episodes"][0, 0] for point in result.curve) == 301


def test_divergence_stops_training():
    game = stag_hunt(reward_mode="handcrafted", stag_payoff=1e38)
    with pytest.raises(jl.UserError, match="diverged"):
        train_seeds(jl.IPPO(game, SMALL, 1000), [0])


def test_the_rate_reaches_zero_at_the_end_of_the_budget_and_stays():
    learner = jl.IPPO(stag_hunt(), SMALL, 4 * 256)
    rates = learner.learning_rate(jnp.arange(6))
    np.testing.assert_allclose(rates, [0.01, 0.0075, 0.005, 0.0025, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (8192, (2, 128, 32)),
        (8193, (3, 128, 32)),
        (100, (1, 4, 32)),
        (1, (1, 1, 1)),
        (1e10, (2_441_407, 128, 32)),
    ],
)
def test_budgets(steps, expected):
    budget = Budget.fit(steps, num_envs=128, rollout_steps=32)
    assert dataclasses.astuple(budget) == expected
    assert steps <= budget.steps < 2 * steps


def test_act_accepts_legacy_keys():
    learner = jl.IPPO(stag_hunt(), SMALL)

    def first_actions(key):
        _, start = learner.game.reset(key)
        return learner.act(learner.init(key).params, start.obs, start.mask, key)

    assert jax.eval_shape(first_actions, jax.random.PRNGKey(0)).shape == (2,)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_training_lowers_without_callbacks_lapack_or_float64(platform):
    learner = jl.make_learner("coins")
    program = jax.jit(lambda key: learner.update(learner.init(key))).trace(KEY)

    text = program.lower(lowering_platforms=(platform,)).as_text()

    assert "dot_general" in text
    for banned in ("callback", "lapack", "xf64>"):  # batched LAPACK calls can deadlock
        assert banned not in text
