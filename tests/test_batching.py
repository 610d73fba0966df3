import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmarl_ltl._core.batching import replace_if


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, 0), (None, 0, 0), (0, 0, None)])
def test_nested_batches_equal_a_plain_select(share, axes):
    rng = np.random.default_rng(0)
    inputs = rng.random((3, 4)) < share, rng.random((3, 4)), rng.random((3, 4))
    inputs = [x if axis == 0 else x[0, 0] for x, axis in zip(inputs, axes, strict=True)]

    def one(flag, usual, x):
        return replace_if(flag, usual, jnp.negative, x)

    result = jax.jit(jax.vmap(jax.vmap(one, axes), axes))(*inputs)

    expected = np.broadcast_to(np.where(inputs[0], -inputs[2], inputs[1]), (3, 4))
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_work_is_skipped_unless_some_member_needs_it():
    calls = []

    def compute(x):
        jax.debug.callback(lambda: calls.append(1))
        return -x

    run = jax.jit(jax.vmap(jax.vmap(lambda flag, x: replace_if(flag, x, compute, x))))
    flags, x = jnp.zeros((2, 3), bool), jnp.ones((2, 3))

    run(flags, x).block_until_ready()
    assert not calls
    run(flags.at[1, 2].set(True), x).block_until_ready()
    assert calls
