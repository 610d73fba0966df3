import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl.envs.stag_hunt import StagHunt
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.experience import StepBudget, minibatches, select
from jaxmarl_ltl.learners.optimiser import UpdateRule
from jaxmarl_ltl.training.loop import Seeds, Trainer
from tests.helpers import waits
from tests.learners.test_ppo import SMALL, stag_hunt
from tests.learners.tiny import KEY, differs, specs, train_seeds


def test_seeds_repeat_exactly_and_do_not_affect_each_other():
    learner = jl.IPPO(stag_hunt(), dataclasses.replace(SMALL, minibatches=7), 3 * 256)

    together = train_seeds(learner, [5, 6, 5])[0].params
    alone = train_seeds(learner, [6])[0].params

    assert not differs(take(together, 0), take(together, 2))
    assert differs(take(together, 0), take(together, 1))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[1], b[0]), together, alone)


@pytest.mark.long
def test_the_loop_spends_exactly_the_budget_in_a_bounded_number_of_chunks():
    settings = dataclasses.replace(SMALL, num_envs=1, rollout_steps=4, minibatches=1)

    state, curve = train_seeds(jl.IPPO(stag_hunt(), settings, 4 * 301), [0])

    assert state.updates.tolist() == [301]
    assert [len(curve), curve[-1].env_steps] == [101, 1204]
    assert sum(point.values["episodes"][0, 0] for point in curve) == 301


@pytest.mark.parametrize(("streams", "most", "count"), [(48, 4, 4), (48, 16, 16), (35, 6, 5)])
def test_each_epoch_uses_every_stream_once_in_a_new_order(streams, most, count):
    samples = jnp.arange(streams)[None]

    order = minibatches(KEY, samples, epochs=2, most=most, recurrent=True)
    epochs = np.reshape([select(samples, x, recurrent=True) for x in order], (2, count, -1))

    assert [sorted(epoch.ravel()) for epoch in epochs] == [list(range(streams))] * 2
    assert (epochs[0] != epochs[1]).any()


@pytest.mark.parametrize(("steps", "streams", "most"), [(8, 3, 4), (6, 4, 8), (5, 7, 7), (1, 9, 3)])
def test_single_steps_are_dealt_as_streams_of_one_step_would_be(steps, streams, most):
    samples = np.arange(steps * streams * 6).reshape(steps, streams, 2, 3)
    as_streams = samples.swapaxes(0, 1).reshape(1, -1, 2, 3)

    @functools.partial(jax.jit, static_argnums=1)
    def dealt(samples, recurrent):
        order = minibatches(KEY, samples, 1, most, recurrent)
        return jax.vmap(lambda minibatch: select(samples, minibatch, recurrent))(order)

    np.testing.assert_array_equal(dealt(samples, False), dealt(as_streams, True))


@pytest.mark.long
def test_divergence_stops_training():
    game = stag_hunt(reward_mode="handcrafted", stag_payoff=1e38)
    with pytest.raises(jl.UserError, match="diverged"):
        train_seeds(jl.IPPO(game, SMALL, 1000), [0])


def test_the_rate_reaches_zero_at_the_end_of_the_budget_and_stays():
    learner = jl.IPPO(stag_hunt(), SMALL, 4 * 256)
    rates = -SMALL.part(UpdateRule).step_size(learner.budget.spent(jnp.arange(6)))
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
    budget = StepBudget.fit(int(steps), num_envs=128, rollout_steps=32)
    assert dataclasses.astuple(budget) == (*expected, 0)
    assert steps <= budget.steps < 2 * steps


@pytest.mark.long
def test_an_empty_mask_stops_training():
    class Stuck(StagHunt):
        def action_mask(self, state):
            return jnp.full((2, 2), state.step != 2)

    with pytest.raises(jl.UserError, match="allowed no action"):
        train_seeds(jl.IPPO(jl.Game(Stuck(), specs()), SMALL, 256), [0])


@pytest.mark.long
def test_the_program_needs_no_more_memory_for_a_longer_budget():
    settings = jl.QSettings(hidden=(), anneal=False)
    short, long = (Trainer(Seeds(jl.IQL(stag_hunt(), settings, n), [0])) for n in (10**4, 10**12))
    assert short.shapes == long.shapes
    assert long.peak_bytes == pytest.approx(short.peak_bytes, rel=0.01)


@pytest.mark.long
def test_the_fifteen_names():
    families = ["ippo", "pr2_ippo", "iql", "pr2_iql", "nashq"]
    names = {form.format(family) for family in families for form in ("{}", "{}_cer", "hc_{}")}
    assert names <= ALGORITHMS.keys()
    for task in ("coins", "territory/role_claim_2"):
        for name in names:
            learner = jl.make_learner(task, name)
            assert (learner.game.options.reward_mode == "handcrafted") == name.startswith("hc_")
            assert learner.counterfactual == name.endswith("_cer")
            assert learner.pr2 == ("pr2" in name)
            assert learner.game.ends_when_settled == (name in families)


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "name", "settings"),
    [
        ("coins", "pr2_ippo_cer", {}),
        ("coins", "pr2_iql_cer", {"recurrent": True, "observation": "rgb", "channels": 4}),
        ("stag_hunt", "nashq_cer", {}),
        ("pursuit/classic_3", "nashq_cer", {"representation": "network"}),
        ("flatland", "icpo", {"shield": "contract"}),
    ],
    ids=str,
)
def test_training_exports_for_cuda_and_tpu_without_callbacks_lapack_or_float64(
    task, name, settings
):
    learner = jl.make_learner(task, name, **settings)

    def train_and_act(key):
        state, _ = learner.update(learner.init(key))
        return state, learner.act(state.params, take(state.episodes.state, 0), key)[0]

    export = jax.export.export(jax.jit(train_and_act), platforms=("cuda", "tpu", "cpu"))
    with tracing_for("gpu"):
        program = export(jax.random.key_data(KEY))  # a legacy key
    text = re.sub(r"#loc\d* = .*", "", program.mlir_module())  # they quote this test's name

    assert program.out_avals[-1].shape == (learner.game.num_agents,)
    for banned in ("callback", "lapack", "xf64>"):  # batched LAPACK calls can deadlock
        assert banned not in text
    stops_early = "nashq" in name  # its search for a mixed equilibrium does
    assert bool(waits(learner.update, jax.eval_shape(learner.init, KEY))) == stops_early


@pytest.mark.parametrize(
    ("task", "name", "settings", "message"),
    [
        ("territory/claim_4", "nashq", {}, "make 6,561. The limit is 1,000"),
        ("harvest", "pr2_iql", {"num_agents": 5, "threshold": 0.5}, "make 32,768"),
        ("coins", "nashq", {"representation": "table"}, "cannot be enumerated"),
        ("coins", "ippo_cer", {"preset": "published"}, "cannot be mixed with a handcrafted"),
        ("coins", "iql_cer", {"temporally_extended": False}, "visible monitors"),
        ("coins", "hc_iql", {"reward_mode": "early"}, "not on 'early'"),
        ("coins", "iql", {"epochs": 3}, r"\[ppo\], which iql ignores"),
        ("stag_hunt", "ippo", {"channels": [8]}, "no grid"),
        ("stag_hunt", "iql", {"recurrent": True, "hidden": []}, "'hidden' is empty"),
        ("coins", "iql", {"replay_steps": 2e9}, r"at least [\d,.]+ GiB of memory"),
        ("coins", "ippo", {"num_envs": 1e9, "steps": 1e12}, r"at least [\d,.]+ GiB of memory"),
    ],
    ids=str,
)
def test_what_cannot_train_is_refused_before_anything_is_written(
    task, name, settings, message, tmp_path
):
    with pytest.raises(jl.UserError, match=message):
        jl.train(task, name, out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())
