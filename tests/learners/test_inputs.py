"""How the built-in networks read an observation: marked zeros, filters and constants."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.networks.network import Network
from jaxmarl_ltl.networks.torsos import MLP, DynamicFilters
from tests.learners.test_transfer import carried
from tests.learners.tiny import KEY, late_return, trained

KINDS, SIDE = 6, 5
FAST = {"steps": 60_000, "num_envs": 64, "learning_rate": 0.01}


@dataclass(frozen=True)
class Quiz(jl.Environment):
    """One question, to be answered with 0 or 1."""

    version = 1
    agents = ("a",)
    num_actions = 2
    atoms = ("right",)
    horizon = 1

    def sample_noise(self, key, state):
        return None

    def transition(self, state, actions, noise):
        right = actions == self.answer(state)
        return state, jl.Outcome(1.0 * right, right, jnp.bool_(True), jnp.bool_(False))


class Needle(Quiz):
    """Is the offset 0? Half the time it is, and most other times it is close."""

    observation_space = jl.Box((1,), jnp.float32, low=-1)

    def reset(self, key):
        offset, is_here = jax.random.uniform(key, (2,), minval=-1)
        return jnp.where(is_here > 0, 0, jnp.sign(offset) * 1e-4 + offset**9)

    def observe(self, state):
        return state[None, None]

    def answer(self, state):
        return state == 0


class Shelves(Quiz):
    """One thing of each kind lies somewhere. Is the one that is ordered in the first half?"""

    channels_last = False

    @property
    def observation_space(self):
        return {"order": jl.Box((KINDS,), bool), "shelves": jl.Box((KINDS, SIDE, SIDE), bool)}

    def reset(self, key):
        draws = jax.random.uniform(key, (1 + KINDS,))
        return (KINDS * draws[0]).astype(int), (SIDE**2 * draws[1:]).astype(int)

    def observe(self, state):
        shelves = (state[1][:, None] == jnp.arange(SIDE**2)).reshape(1, KINDS, SIDE, SIDE)
        return {"order": (state[0] == jnp.arange(KINDS))[None], "shelves": shelves}

    def answer(self, state):
        return state[1][state[0]] < SIDE**2 / 2


def share_right(quiz, algorithm, **settings):
    small = {"formula": "F right", "steps": 40_000, "rollout_steps": 4, "hidden": [4]}
    return late_return(trained(jl.make_learner(quiz, algorithm, **small | settings))[2])[0]


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ippo", "iql"])
def test_marked_zeros_tell_here_from_very_near(algorithm):
    usual = {"activation": "tanh", "entropy_weight": 0.01} if algorithm == "ippo" else {}
    plain, marked = (share_right(Needle(), algorithm, mark_zeros=x, **usual) for x in (False, True))
    assert plain < 0.8 < 0.95 < marked


@pytest.mark.long
def test_dynamic_filters_find_what_the_order_asks_for():
    plain, filtered = (share_right(Shelves(), "ippo", dynamic_filters=x, **FAST) for x in (0, 4))
    assert plain < 0.8 < 0.95 < filtered


def test_a_filter_picks_the_plane_that_the_context_names():
    made = {"kernel": np.array([[1.0, 0, -0.5], [0, 1, 0.25]]), "bias": np.zeros(3)}
    params = {"params": {"kernel": np.array([[0.0, 1.0]]), "Dense_0": made}}
    grid = np.array([[[1.0, 0], [1, 0]], [[0, 1], [1, 0]]])

    seen = DynamicFilters(1).apply(params, np.stack([grid, grid]), np.eye(2))

    # relu(first + second - 1/2), and then relu(2 second + 1/4) - 1/4.
    assert seen[:, 0].tolist() == [[[0.5, 0.5], [1.5, 0]], [[0, 2], [2, 0]]]


@pytest.mark.parametrize("more", [{}, {"channels": (3,), "mark_zeros": True, "recurrent": True}])
def test_filters_need_no_context_and_take_planes_first_or_last(more):
    grid, nothing = jax.random.uniform(KEY, (2, 3, 1, 1)), jnp.zeros((2, 0))

    def outputs(view, last):
        torso = MLP(last, hidden=(4,), dynamic_filters=2, **more)
        network, obs = Network(torso, 2, 1.0), jl.Observation(view, nothing, nothing)
        return network.init_with_output(KEY, network.blank_memory(2), obs, 0)[0][0]

    first = jax.jit(lambda: outputs(grid, False))()
    assert (first[0] != first[1]).all()
    assert jax.jit(lambda: outputs(jnp.moveaxis(grid, 1, -1), True))() == pytest.approx(first)


def test_filters_are_refused_where_there_is_no_grid():
    with pytest.raises(jl.UserError, match=r"'dynamic_filters' adds convolutions, but .* no grid"):
        jl.make_learner(Needle(), formula="F right", dynamic_filters=2)


@pytest.mark.parametrize(
    ("observation", "filters"), [("relative", 4), ("rgb", 4), ("flat", 0), ("structured", 0)]
)
def test_a_shipped_tasks_filters_allow_every_observation(observation, filters):
    learner = jl.make_learner("chemistry/food_then_xy", observation=observation)
    assert learner.settings.dynamic_filters == filters


@dataclass(frozen=True)
class Framed(Quiz):
    """Is the lamp on? It is one cell of a grid, and only the first `lamps` cells can change."""

    lamps: int = 1
    declared: bool = True
    is_all_the_state: bool = False

    @property
    def observation_space(self):
        frame = np.arange(6).reshape(1, 2, 3) >= self.lamps
        return jl.Box(frame.shape, jnp.uint8, low=1 * frame * self.declared)

    def reset(self, key):
        return jax.random.bernoulli(key, shape=(6,)) | (jnp.arange(6) >= self.lamps)

    def observe(self, state):
        return state.astype(jnp.uint8).reshape(1, 1, 2, 3)

    def global_state(self, state):
        return state[::-1].reshape(1, 2, 3) if self.is_all_the_state else state[::-1]

    def answer(self, state):
        return state[0]


def framed(algorithm="ippo", env=None, **settings):
    plain = {"formula": "F right", "guidance": "off", "hidden": [4], "num_envs": 2}
    return jl.make_learner(env or Framed(2), algorithm, **plain | settings)


def view_rows(learner, network="actor"):
    params = jax.eval_shape(learner.init, KEY).params[network]["params"]
    obs = jax.eval_shape(lambda: learner.game.observe(learner.game.start(KEY)))
    return params["Dense_0"]["kernel"].shape[1] - obs.monitor.size - obs.clock.size


def test_dense_layers_skip_the_entries_whose_bounds_are_equal():
    assert view_rows(framed()) == 2
    assert view_rows(framed(mark_zeros=True)) == 4
    assert view_rows(framed(env=Framed(2, declared=False))) == 6
    assert view_rows(framed(dynamic_filters=3)) == 18


def test_the_global_state_is_read_whole_whatever_its_shape():
    for env in Framed(2), Framed(2, is_all_the_state=True):
        assert view_rows(framed("mappo", env), "critic") == 6


@pytest.mark.parametrize("algorithm", ["ippo", "iql"])
def test_what_is_left_of_a_view_is_enough_to_learn_from(algorithm):
    assert share_right(Framed(2), algorithm, guidance="off", learning_rate=0.02) > 0.95


@pytest.mark.parametrize("marks", [False, True])
def test_a_warm_start_gives_each_entry_its_own_weights(marks):
    few, all_six = (framed(env=Framed(2, declared=x), mark_zeros=marks) for x in (True, False))
    kept = [0, 1, 6, 7][: 2 + 2 * marks]

    def kernels(source, target):
        both = carried(source, target)[:2]
        return (x["actor"]["params"]["Dense_0"]["kernel"][0] for x in both)

    old, new = kernels(few, all_six)
    np.testing.assert_array_equal(new[np.array(kept)], old[: len(kept)])
    assert not new[2:6].any()
    old, new = kernels(all_six, few)
    np.testing.assert_array_equal(new[: len(kept)], old[kept])
