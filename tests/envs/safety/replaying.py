import itertools

import jax
import numpy as np

from tests.envs.safety.comparing import assert_same, label_rows, stack


def assert_replays(env, episodes, state_of, noise_of):
    """Checks the fixed start and every recorded step of one configuration."""
    pairs = [pair for episode in episodes for pair in itertools.pairwise(episode["steps"])]
    starts, steps = [episode["steps"][0] for episode in episodes], [step for _, step in pairs]

    def play(state, actions, noise):
        after, outcome = env.transition(state, actions, noise)
        return after, outcome, env.observe(after)

    @jax.jit
    def replay(*inputs):
        start = env.reset(jax.random.key(0))
        return (start, env.initial_labels(start), env.observe(start)), jax.vmap(play)(*inputs)

    (start, first_labels, first_seen), (after, outcome, seen) = jax.device_get(
        replay(
            stack([state_of(before["state"]) for before, _ in pairs]),
            np.array([step["actions"] for step in steps]),
            stack([noise_of(step["noise"]) for step in steps]),
        )
    )

    assert_same(stack([start] * len(starts)), stack([state_of(step["state"]) for step in starts]))
    assert_same(stack([first_labels] * len(starts)), label_rows(env, starts))
    assert_same(after, stack([state_of(step["state"]) for step in steps]))
    assert_same(outcome.labels, label_rows(env, steps))
    np.testing.assert_allclose(outcome.rewards, [step["rewards"] for step in steps], atol=1e-5)
    for flag in ("terminated", "truncated"):
        assert getattr(outcome, flag).tolist() == [step[flag] for step in steps]
    for step, observed in [*zip(steps, seen, strict=True), *((s, first_seen) for s in starts)]:
        if "obs" in step:
            np.testing.assert_allclose(observed, step["obs"], atol=1e-6)


def tile(frame, row, column, legend_entry, side):
    """One cell of a picture, shrunk to the size of an entry of the legend."""
    zoom = side // len(legend_entry)
    return frame[side * row : side * (row + 1) : zoom, side * column : side * (column + 1) : zoom]
