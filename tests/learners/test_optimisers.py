import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from optax.contrib import sam

import jaxmarl_ltl as jl
from jaxmarl_ltl.learners.optimiser import GivenRule, Optimiser, scale_by_muon
from jaxmarl_ltl.tasks.parts import describe
from tests.learners.tiny import differs

KEY = jax.random.key(0)


def test_a_wide_matrix_moves_alike_in_all_directions_and_the_rest_as_under_adam():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(25, 16)), full_matrices=False)
    grads = {"wide": left * np.geomspace(1, 0.02, 16) @ right, "head": rng.normal(size=(16, 5))}
    rule = scale_by_muon()

    step, _ = jax.jit(lambda grads: rule.update(grads, rule.init(grads), grads))(grads)

    # An orthogonal 25 by 16 matrix has entries of size 0.2. Five iterations come within a third.
    sizes = np.diag(left.T @ step["wide"] @ right.T)
    assert sizes == pytest.approx(np.ones(16), abs=1 / 3)
    np.testing.assert_allclose(step["wide"], left * sizes @ right, atol=1e-4)
    np.testing.assert_allclose(step["head"], np.sign(grads["head"]), atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("rule", ["adam", "muon"])
def test_weights_without_a_gradient_decay_by_their_share_of_the_rate(rule):
    how = {"learning_rate": 0.5, "weight_decay": 0.2, "value_weight": 0, "minibatches": 1}
    how |= {"update_rule": rule, "hidden": [16, 16], "share_torso": True}
    learner = jl.make_learner("stag_hunt", steps=8, **how)

    @jax.jit
    def critics(key):
        state = learner.init(key)
        return state.params["critic"], learner.update(state)[0].params["critic"]

    before, after = (own["params"]["kernel"] for own in critics(KEY))
    np.testing.assert_allclose(after, 0.9 * before, rtol=1e-5)


@struct.dataclass
class Descent:
    params: dict
    optimiser: tuple


def descended(optimiser, steps=1, shared=False, summed=False, learns=(True, True)):
    """Two agents start at 1, and their losses are (w - 3)² and 4 (w - 2)², or both the sum."""

    def loss(params, batch):
        each = batch * jnp.array([1, 4]) * (params["w"] - jnp.array([3, 2])) ** 2
        return (each + each[..., ::-1] if summed else each), {"loss": each}

    own = Optimiser(GivenRule(optimiser), share_parameters=shared, max_grad_norm=1e3)
    start, batch = {"w": jnp.ones(2)}, jnp.ones((1, 1, 1))
    how = loss, lambda _: batch, jnp.arange(steps), 0.0, jnp.array(learns)
    return jax.jit(lambda: own.run(Descent(start, own.init(start)), *how))()[0].params["w"]


SGD = optax.sgd(0.125)  # from the gradients -4 and -8, one step leads to 1.5 and 2
HALVING = optax.chain(
    optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9, decrease_factor=0.5)
)


@pytest.mark.parametrize(
    ("learns", "expected"),
    [((True, True), [1.75, 1.75]), ((True, False), [1.5, 1]), ((False, True), [1, 2])],
)
def test_agents_who_share_take_the_mean_step_of_those_who_learn(learns, expected):
    assert descended(SGD, shared=True, learns=learns).tolist() == expected


@pytest.mark.parametrize(
    ("optimiser", "how", "expected"),
    [
        pytest.param(optax.MultiSteps(SGD, 2), {}, [1, 1], id="accumulating"),
        pytest.param(optax.MultiSteps(SGD, 2), {"steps": 2}, [1.5, 2], id="accumulated"),
        # Polyak's step is the loss over the gradient: 4/4 and 4/8, or 4/6 for the agents' means.
        pytest.param(optax.polyak_sgd(), {}, [2, 1.5], id="polyak"),
        pytest.param(optax.polyak_sgd(), {"shared": True}, [5 / 3, 5 / 3], id="polyak, shared"),
        pytest.param(optax.MultiSteps(optax.polyak_sgd(), 1), {}, [2, 1.5], id="polyak, inside"),
        pytest.param(HALVING, {}, [3, 2], id="each agent's own line search"),
        pytest.param(HALVING, {"shared": True}, [2.5, 2.5], id="one line search"),
        pytest.param(HALVING, {"summed": True}, [3, 2], id="line search on a team's loss"),
        pytest.param(optax.lbfgs(), {"steps": 3}, [3, 2], id="lbfgs"),
        pytest.param(optax.lookahead(SGD, 2, 0.5), {"steps": 2}, [1.4375, 1.5], id="lookahead"),
        # SAM's second gradient is taken one step uphill, at 0.5 and 0.
        pytest.param(sam(SGD, SGD, opaque_mode=True), {}, [1.625, 3], id="sam"),
        pytest.param(optax.chain(SGD, optax.add_noise(0, 0, key=0)), {}, [1.5, 2], id="with a key"),
    ],
)
def test_any_optimiser_of_optax_takes_the_step_worked_out_by_hand(optimiser, how, expected):
    np.testing.assert_allclose(descended(optimiser, **how), expected, atol=1e-4)


def test_an_optimisers_own_mistake_is_what_is_raised():
    def update(*arguments, **keywords):
        raise ValueError(f"no use for {min(keywords, default='nothing')}")

    with pytest.raises(ValueError, match=r"no use for grad\b"):
        descended(optax.GradientTransformationExtraArgs(SGD.init, update))


def test_runs_tell_accumulating_optimisers_apart():
    each = (optax.MultiSteps(optax.sgd(rate), k) for rate, k in [(1, 2), (1, 3), (2, 2), (1, 2)])
    assert len({describe(own)["digest"] for own in each}) == 3


QUASI_NEWTON = optax.lbfgs(memory_size=2)
ON_PLATEAU = optax.MultiSteps(
    optax.chain(optax.noisy_sgd(0.1, key=0), optax.contrib.reduce_on_plateau(patience=1)), 3
)


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "optimiser", "settings"),
    [
        ("ippo", ON_PLATEAU, {"minibatches": 2}),
        ("iql", QUASI_NEWTON, {"gradient_steps": 1, "window_steps": 2, "learning_starts": 64}),
    ],
)
def test_such_an_optimiser_resumes_to_the_same_parameters(algorithm, optimiser, settings, tmp_path):
    how = {"steps": 256, "num_envs": 8, "rollout_steps": 4, "hidden": [], "episodes": 8}
    how |= {"optimizer": optimiser, "checkpoint_steps": 128, "out": tmp_path / "run", **settings}
    run = jl.train("stag_hunt", algorithm, **how)
    halfway, whole = (jl.load_run(run.path).plan.checkpoints.params(n) for n in (128, 256))
    shutil.rmtree(run.path / "checkpoints/256")
    (run.path / "satisfaction_report.json").unlink()

    resumed = jl.train("stag_hunt", algorithm, resume=True, **how)

    assert differs(halfway, whole)
    assert not differs(resumed.plan.checkpoints.params(256), whole)
