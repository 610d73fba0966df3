import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jaxmarl_ltl.experiments.benchmark import Workload, _Rollout


def counting(output):
    """Each episode counts the actions that it is given."""
    return Workload(
        reset=lambda key: (jnp.zeros(7, jnp.int32), jnp.full(3, output)),
        step=lambda key, counts, actions: (counts.at[actions].add(1), jnp.full(3, output)),
        num_agents=2,
        num_actions=7,
    )


def test_every_step_is_taken_with_uniform_actions_that_depend_on_the_output():
    counts = []
    for output in (0, 1):
        rollout = _Rollout(counting(output), envs=50, steps=40)
        before = rollout.carry[0]
        rollout.time(jax.random.key(1))
        counts.append(np.sum(rollout.carry[0] - before, axis=0))

    assert counts[0].sum() == 50 * 40 * 2
    assert stats.chisquare(counts[0]).pvalue > 1e-4
    np.testing.assert_array_equal(counts[1], np.roll(counts[0], 1))
