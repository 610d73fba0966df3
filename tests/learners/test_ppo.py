import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl.games.rollout import collect
from jaxmarl_ltl.learners.experience import Experience, Rollout
from jaxmarl_ltl.networks.network import Pair
from jaxmarl_ltl.networks.value_heads import OptimisticHead
from tests.learners.tiny import (
    KEY,
    NATIVE,
    Cue,
    Endless,
    HareOnly,
    differs,
    late_return,
    outputs,
    specs,
    state_at,
    trained,
)

SMALL = jl.PPOSettings(num_envs=32, rollout_steps=8, hidden=(16,), learning_rate=1e-2)


def stag_hunt(**settings):
    return jl.make("stag_hunt", max_moves=4, **settings)


def satisfaction(learner, state):
    profile = [learner.policy(state.params, agent) for agent in (0, 1)]
    return jl.evaluate_policies(learner.game, [profile], episodes=1000)[0].satisfaction


def critic(learner, state, **where):
    obs = learner.game.observe(state_at(learner.game, **where))
    return jax.jit(values_of, static_argnums=0)(learner, state, obs)


def values_of(learner, state, obs):
    return learner.networks.apply(state.params, Pair(None, None), Pair(obs, obs))[0].critic


@pytest.mark.long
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


@pytest.mark.long
@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
def test_a_frozen_agent_stays_while_the_other_finds_its_best_reply(shared):
    learner = jl.IPPO(stag_hunt(), dataclasses.replace(SMALL, share_parameters=shared), 60_000)

    start, state, _ = trained(learner, jnp.array([True, False]))

    assert not differs(
        take((start.params, start.optimiser), 1), take((state.params, state.optimiser), 1)
    )
    assert satisfaction(learner, state)[0] == pytest.approx(1 / 4, abs=0.05)  # against uniform


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "value"),
    [pytest.param(jl.Game, 1 + 0.5, id="ending"), pytest.param(Endless, 2, id="interruption")],
)
@pytest.mark.parametrize("share_torso", [False, True], ids=["two torsos", "one"])
def test_the_critic_reaches_the_known_value_under_a_mask(kind, value, share_torso):
    game = kind(HareOnly(max_moves=2, hare_payoff=1), stag_hunt().specs, NATIVE)
    learner = jl.IPPO(game, dataclasses.replace(SMALL, gamma=0.5, share_torso=share_torso), 30_000)

    _, state, metrics = trained(learner)

    np.testing.assert_allclose(critic(learner, state), value, atol=0.03)
    np.testing.assert_array_equal(metrics.totals.returns[:, 0], 2 * metrics.totals.episodes)
    assert not metrics.losses["entropy"].any()


@pytest.mark.long
def test_an_interruption_bootstraps_from_the_final_observation():
    options = jl.GameOptions(reward_mode="handcrafted")
    game = Endless(HareOnly(max_moves=1), stag_hunt(formula="both_hare").specs, options)
    learner = jl.IPPO(game, dataclasses.replace(SMALL, num_envs=1), 8)

    @jax.jit
    def advantages_and_errors(key):
        state = learner.init(key)
        act = functools.partial(learner.explore, state.params)
        after, window, totals = collect(game, act, state.episodes, key, 8)
        final, first = (
            values_of(learner, state, obs)[:, 0, 0, 0]
            for obs in (window.result.final_obs, window.obs)
        )
        rollout = Rollout(Experience.of(game, window, after.state), window, totals, None)
        samples, _ = learner.samples(state, rollout, key)
        return samples.estimates.advantages[:, 0, 0], 3 + final - first

    advantages, errors = advantages_and_errors(KEY)

    assert abs(errors[0] - 3) > 0.01  # the final observation is worth something else than the first
    np.testing.assert_allclose(advantages, errors, rtol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "flags"),
    [({}, {}), ({"recurrent": True, "channels": (2,)}, {"counterfactual": True})],
    ids=["plain", "recurrent-convolutional-counterfactual"],
)
def test_the_ratio_starts_at_one_and_no_key_is_reused(changes, flags):
    settings = dataclasses.replace(SMALL, epochs=1, minibatches=1, num_envs=4, **changes)
    game = jl.make("coins", max_cycles=5)
    learner = jl.IPPO(game, settings, 64, **flags)

    with jax.debug_key_reuse(True):
        _, _, metrics = trained(learner, key=jax.random.key(1))

    np.testing.assert_allclose(metrics.losses["ratio"], 1, atol=1e-6)
    np.testing.assert_allclose(metrics.losses["entropy"][0], np.log(7), atol=1e-3)


@pytest.mark.long
def test_a_recurrent_actor_remembers_a_cue():
    game = jl.Game(Cue(max_moves=3), specs(), NATIVE)
    _, _, metrics = trained(jl.IPPO(game, dataclasses.replace(SMALL, recurrent=True), 15_000))
    assert (late_return(metrics) > 0.95).all()  # without memory, 0.5


@pytest.mark.long
@pytest.mark.parametrize("model", ["optimistic", "fitted"])
def test_the_pr2_critic_learns_the_payoff_table_and_the_actor_follows_its_model(model):
    game = jl.Game(jl.make_env("stag_hunt", max_moves=1), specs(), NATIVE)
    # Much entropy keeps the worse action in play, so that the whole table has data.
    settings = dataclasses.replace(
        SMALL, opponent_model=model, entropy_weight=3.0, epochs=4, pr2_advantage="critic"
    )
    learner = jl.IPPO(game, settings, 20_000, pr2=True)

    _, state, _ = trained(learner, jnp.array([True, False]))  # the other stays uniform

    table = critic(learner, state)[0]
    np.testing.assert_allclose(table[:4], [3, 3, 0, 4], atol=0.05)
    stag = 2 if model == "fitted" else 4 / (1 + np.exp(-4))
    np.testing.assert_allclose(learner.critic.head.action_values(table), [3, stag], atol=0.1)
    hare_logit, stag_logit = outputs(learner, learner.actors, state.params["actor"])[0]
    assert (stag_logit > hare_logit) == (stag > 3)


def test_pr2_weighs_replies_by_their_softmax():
    values = OptimisticHead(2, 2).action_values(jnp.array([1.0, 0.0, 0.0, 0.0]))
    np.testing.assert_allclose(values, [0.731059, 0], atol=1e-6)


@pytest.mark.long
def test_counterfactuals_teach_the_critic_a_monitor_state_that_play_never_reaches():
    game = jl.Game(HareOnly(max_moves=3), specs("F (both_stag & X both_hare)"))
    after_stag = game.automata[0].step(0, {"both_stag"})
    learner = jl.IPPO(game, SMALL, 20_000, counterfactual=True)

    _, state, _ = trained(learner)

    for monitor, value in [(0, 0), (after_stag, 1)]:
        found = critic(learner, state, step=1, monitors=[monitor] * 2, choices=[0, 0])
        np.testing.assert_allclose(found, value, atol=0.05)


@pytest.mark.long
def test_lambda_moves_so_that_its_distance_from_one_changes_geometrically():
    def advantages(updates, **lambdas):
        settings = dataclasses.replace(SMALL, **lambdas)
        learner = jl.IPPO(stag_hunt(), settings, steps=4 * 32 * 8)

        def estimate(key):
            state = dataclasses.replace(learner.init(key), updates=jnp.int32(updates))
            _, rollout = learner._play(state, learner.behaviour(state, jnp.ones(2, bool)), key)
            return learner.samples(state, rollout, key)[0].estimates.advantages

        with jax.debug_key_reuse(False):
            return np.asarray(jax.jit(estimate)(KEY))

    halfway = advantages(2, gae_lambda=0.2, final_gae_lambda=0.95)  # 1 - sqrt(0.8 × 0.05)
    assert halfway == pytest.approx(advantages(2, gae_lambda=0.8), abs=1e-5)
    assert halfway != pytest.approx(advantages(2, gae_lambda=0.2), abs=1e-2)


@pytest.mark.parametrize("lambdas", [(1, 0.9), (0.9, 1)])
def test_a_lambda_of_one_cannot_be_approached_geometrically(lambdas):
    with pytest.raises(jl.UserError, match="must be below 1"):
        jl.PPOSettings(gae_lambda=lambdas[0], final_gae_lambda=lambdas[1])
