"""A CPU and an accelerator get different code for some things, and the same results."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core import batching, platforms
from jaxmarl_ltl._core.batching import any_along, first_max, overwrite
from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.errors import EvaluationWarning, TrainingError
from jaxmarl_ltl.evaluation import play
from jaxmarl_ltl.runs.saving import Observer
from tests.helpers import waits
from tests.own_games import Ladder

KEY = jax.random.key(0)


def on_both(function, *arguments):
    results = []
    for platform in ("cpu", "gpu"):
        with tracing_for(platform):
            results.append(jax.jit(function)(*arguments))
    return results


def assert_alike(first, second, tolerance=0):
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=jax.tree_util.keystr(path))


def test_the_choice_follows_what_is_compiled_for_and_not_what_is_present():
    def chosen(x):
        return platforms.by_platform(x, cpu=jnp.sin, accelerator=jnp.tanh)

    for platform, kept, dropped in ("cpu", "sine", "tanh"), ("cuda", "tanh", "sine"):
        text = jax.jit(chosen).trace(1.0).lower(lowering_platforms=(platform,)).as_text()
        assert f"stablehlo.{kept}" in text
        assert f"stablehlo.{dropped}" not in text


@pytest.mark.parametrize(("most", "expected"), [(3, 8), (50, 128)])
def test_a_bounded_loop_stops_when_done_or_at_its_bound(most, expected):
    def double(x):
        return platforms.bounded_while(lambda x: x < 100, lambda x: 2 * x, x, most)

    assert on_both(double, 1) == [expected] * 2


@pytest.mark.parametrize("length", [1, 5, 40])
def test_unrolled_reductions_and_writes_are_numpys(length):
    rng = np.random.default_rng(length)
    values = rng.integers(3, size=(20, length))  # with ties
    places, expected = np.append(rng.permutation(50)[:length], -1), np.zeros(50, int)
    expected[places[:-1]] = 1 + np.arange(length)

    def all_three(values, places):
        written = overwrite(jnp.zeros(50, int), places, 1 + jnp.arange(length + 1))
        return first_max(values), any_along(values == 2, 1), written

    for found in on_both(all_three, values, places):
        assert_alike(found, (values.argmax(axis=1), (values == 2).any(axis=1), expected))


def test_calls_that_are_alike_are_traced_once_and_keep_their_own_results():
    traces = []

    def scaled(factor, x):
        traces.append(x.shape)
        return {"product": factor["of"] * x}

    def all_of_them():
        sizes = 2, 3, 2, 2
        calls = [(scaled, ({"of": jnp.float32(i)}, jnp.ones(n))) for i, n in enumerate(sizes)]
        return batching.call_alike_together([(jnp.negative, (jnp.ones(2),)), *calls])

    for first, *others in on_both(all_of_them):
        assert first.tolist() == [-1, -1]
        assert [x["product"].tolist() for x in others] == [[0, 0], [1, 1, 1], [2, 2], [3, 3]]
    assert traces == [(2,), (3,)] * 2


@pytest.mark.parametrize(("steps", "streams"), [(1, 1024), (8, 96), (3, 331), (2, 5)])
def test_slices_give_what_the_whole_batch_would(steps, streams):
    rng = np.random.default_rng(0)
    batch = {"x": rng.random((steps, streams, 2, 3)), "first": rng.random((1, streams))}

    def each(batch):
        return batch["x"].cumsum(axis=0) * batch["first"][..., None, None]

    def both(batch):
        mean = batching.mean_over_slices(lambda own: each(own).mean(axis=(0, 1)), batch)
        return batching.map_over_slices(each, batch), mean

    for found in on_both(both, batch):
        assert_alike(found, (each(batch), each(batch).mean(axis=(0, 1))), 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ippo", {"num_envs": 512, "rollout_steps": 4, "minibatches": 2}),
        ("iql", {"batch_windows": 128, "window_steps": 4, "learning_starts": 0}),
    ],
)
def test_an_update_in_slices_is_the_update_of_the_whole_batch(algorithm, settings):
    learner = jl.make_learner(Ladder(), algorithm, formula="F a_top", hidden=[8], **settings)
    start = jax.jit(learner.init)(KEY)

    sliced, whole = on_both(learner.update, start)

    assert_alike(sliced, whole, 1e-4)
    weights = (x.params.get("critic", x.params)["params"] for x in (start, whole[0]))
    assert not np.allclose(*(jax.tree.leaves(own)[-1] for own in weights))


@pytest.mark.long
@pytest.mark.parametrize("task", ["coins", "harvest", "chemistry/food_then_xy"])
def test_an_environment_steps_alike(task):
    env = jl.make(task).env

    def step(state, key):
        action_key, key = jax.random.split(key)
        actions = jax.random.randint(action_key, (env.num_agents,), 0, env.num_actions)
        state, outcome = env.step(key, state, actions)
        return state, (state, outcome, env.observe(state))

    assert_alike(
        *on_both(lambda key: jax.lax.scan(step, env.reset(key), jax.random.split(key, 300))[1], KEY)
    )


def test_an_evaluation_in_blocks_counts_the_same_episodes():
    game, profile = jl.make(Ladder(), formula="!clash U a_top"), [jl.uniform_policy()] * 2
    match = play.as_measured(game, profile)

    def verdicts(key):
        return play.play_some(8, match, key, 0, 300)[0].verdicts[:300]

    alone, in_blocks = on_both(verdicts, KEY)

    np.testing.assert_array_equal(alone, in_blocks)
    assert 0 < alone.mean() < 1


@pytest.mark.parametrize("task", ENVIRONMENTS)
def test_no_step_would_make_an_accelerator_wait(task):
    game = jl.make(task)
    state = jax.eval_shape(game.reset, KEY)[0]
    assert not waits(game.step, KEY, state, jnp.zeros(game.num_agents, int))


@dataclass(frozen=True)
class Overflowing(Ladder):
    def transition(self, state, actions, fails):
        after, outcome = super().transition(state, actions, fails)
        return after, dataclasses.replace(outcome, overflow=(after.heights == 2).all())


@pytest.mark.long
def test_an_overflow_stops_training_and_evaluation_and_spoils_a_loop_of_ones_own(tmp_path):
    game = jl.make(Overflowing(fail=0), formula="F a_top")
    with pytest.raises(TrainingError, match="loop_bound"):
        jl.train(game, steps=512, hidden=[], out=tmp_path)
    with pytest.warns(EvaluationWarning, match="loop_bound"):
        jl.evaluate_policies(game, [[jl.uniform_policy()] * 2], episodes=100)

    state, first = game.step(KEY, game.reset(KEY)[0], jnp.ones(2, int))
    _, second = game.step(KEY, state, jnp.ones(2, int))
    assert (first.overflow, second.overflow) == (False, True)
    assert np.isnan([first.rewards, second.rewards]).all(axis=1).tolist() == [False, True]


@dataclass(frozen=True)
class Bounded(Ladder):
    loop_bound: int = 1

    def transition(self, state, actions, fails):
        after, outcome = super().transition(state, actions, fails)
        return after, dataclasses.replace(outcome, overflow=after.heights.max() > self.loop_bound)


@pytest.mark.long
def test_a_bound_that_is_raised_on_resuming_stays_raised(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = {"formula": "F a_top", "steps": 512, "hidden": [], "episodes": 10, "resume": True}
    with pytest.raises(TrainingError, match="loop_bound"):
        jl.train(Bounded(), **settings)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Observer, "trained", interrupt)
        with pytest.raises(KeyboardInterrupt):
            jl.train(Bounded(loop_bound=9), **settings)
    run = jl.load_run(jl.train(Bounded(), **settings).path)

    assert run.game.env.loop_bound == 9
    assert len(list(tmp_path.rglob("run.json"))) == 1
    assert jl.evaluate(run) == run.evaluation


@pytest.mark.long
def test_chemistry_has_room_for_more_initiators_than_skilled_play_brings():
    pairs = ["ab...AB...ab...AB...ab", *["." * 22] * 2] * 4  # 40 molecules, and all can react
    env = jl.make_env("chemistry", layout=pairs, reactive_ground_chance=1)

    def step(key):
        return env.step(key, env.reset(key), jnp.zeros(env.num_agents, int))

    on_cpu, in_rounds = on_both(step, KEY)

    assert (on_cpu[0].products > 0).sum() == 3 * 20
    assert_alike(on_cpu, in_rounds)


@pytest.mark.long
def test_chemistry_is_right_or_says_that_its_bound_was_too_small():
    crowded = {"layout": ["a.b.", ".ab.", "b..a"], "reactive_ground_chance": 1, "loop_bound": 1}
    env = jl.make("chemistry", **crowded).env

    def one_step(key):
        state = env.reset(key)
        state = state.replace(ages=state.ages + 2)
        compounds = jax.random.randint(key, state.compounds.shape, 0, len(env.compounds))
        state = state.replace(compounds=compounds.astype(jnp.uint8))
        after, outcome = env.step(key, state, jnp.zeros(env.num_agents, int))
        return after.compounds, outcome

    (expected, on_cpu), (found, outcome) = on_both(jax.vmap(one_step), jax.random.split(KEY, 300))

    fine = ~outcome.overflow
    assert not on_cpu.overflow.any()
    assert 0.05 < fine.mean() < 0.95
    np.testing.assert_array_equal(found[fine], expected[fine])
    assert np.isnan(outcome.rewards[~fine]).all()
