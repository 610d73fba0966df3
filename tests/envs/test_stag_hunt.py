import itertools

import jax
import pytest

import jaxmarl_ltl as jl
from tests.helpers import true_atoms

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("actions", "rewards", "bits", "atoms"),
    [
        ([0, 0], [3, 3], [1, 0, 1, 0, 0], "both_hare mirrored player_0_hare player_1_hare"),
        ([0, 1], [3, 0], [1, 0, 0, 1, 1], "unmirrored player_0_hare player_1_stag"),
        ([1, 0], [0, 3], [0, 1, 1, 0, 1], "unmirrored player_0_stag player_1_hare"),
        ([1, 1], [4, 4], [0, 1, 0, 1, 0], "both_stag mirrored player_0_stag player_1_stag"),
        ([7, -1], [3, 3], [1, 0, 1, 0, 0], "both_hare mirrored player_0_hare player_1_hare"),
    ],
)
def test_one_round(actions, rewards, bits, atoms):
    env = jl.make_env("stag_hunt")
    start = env.reset(KEY)

    state, outcome = env.step(KEY, start, actions)

    assert not env.observe(start).any()
    assert env.observe(state).tolist() == [bits, bits]
    assert outcome.rewards.tolist() == rewards
    assert true_atoms(env, outcome.labels) == set(atoms.split())


def test_payoffs_and_horizon_are_parameters():
    env = jl.make_env("stag_hunt", max_moves=2, stag_payoff=9, hare_payoff=2, stag_fail_payoff=-1)

    state, first = env.step(KEY, env.reset(KEY), [1, 0])
    _, second = env.step(KEY, state, [1, 1])

    assert (first.rewards.tolist(), second.rewards.tolist()) == ([-1, 2], [9, 9])
    assert (first.truncated, second.truncated, second.terminated) == (False, True, False)


def test_there_are_five_states_apart_from_the_clock():
    env = jl.make_env("stag_hunt")
    states = [env.reset(KEY)]
    for actions in 2 * list(itertools.product([0, 1], repeat=2)):
        states.append(env.step(KEY, states[-1], actions)[0])
    assert len({tuple(env.state_key(state).tolist()) for state in states}) == 5
