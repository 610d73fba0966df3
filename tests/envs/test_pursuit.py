import dataclasses
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.random import pick, uniforms
from tests.helpers import shaped, true_atoms, verdicts

KEY = jax.random.key(0)
LEFT, RIGHT, UP, DOWN, STAY = range(5)
transition = jax.jit(lambda env, *arguments: env.transition(*arguments), static_argnums=0)


def at(env, places):
    """Places are (row, column)."""
    state = env.reset(KEY)
    cells = jnp.array([9 * row + column for row, column in places or []])
    return dataclasses.replace(state, cells=cells) if places else state


def play(places, *moves, **parameters):
    env = jl.make_env("pursuit", num_agents=len(moves[0]), **parameters)
    state, outcomes = at(env, places), []
    for actions in moves:
        state, outcome = transition(env, state, np.array(actions), np.full(len(actions), -1))
        outcomes.append(outcome)
    return [true_atoms(env, outcome.labels) for outcome in outcomes], outcomes


def test_a_run_to_the_goal_gets_one_more_step():
    trace, outcomes = play(None, *[(STAY, DOWN)] * 4, (STAY, UP))

    assert trace == [set(), set(), {"intruder_in_gap"}, {"goal_reached"}, {"intruder_in_gap"}]
    assert [bool(outcome.terminated) for outcome in outcomes] == [False] * 4 + [True]
    for task in ("classic", "capture", "intruder_coordination", "gap_strategy"):
        assert verdicts(f"pursuit/{task}_2", trace) == [False, True]
    assert shaped("pursuit/classic_2", trace)[2:] == [[0, 0], [-1, 1], [1, 0]]
    assert shaped("pursuit/capture_2", trace)[3:] == [[0, 0], [-0.5, 1]]


def test_swapping_is_no_collision():
    assert play([(2, 2), (2, 3)], (RIGHT, LEFT))[0] == [set()]


def test_a_collision_on_the_extra_step_counts():
    trace, outcomes = play([(5, 3), (4, 2)], (STAY, DOWN), (LEFT, STAY))
    assert outcomes[-1].terminated
    assert verdicts("pursuit/classic_2", trace) == [False, False]
    assert verdicts("pursuit/capture_2", trace) == [True, False]


def test_a_goal_after_a_collision_fails_both():
    trace, _ = play([(5, 2), (3, 2)], (UP, DOWN), (STAY, DOWN))
    assert trace[1] == {"goal_reached", "collision_ever"}
    assert verdicts("pursuit/classic_2", trace) == [False, False]
    assert shaped("pursuit/capture_2", trace) == [[1, -1], [-0.5, -1]]
    assert shaped("pursuit/classic_2", trace) == [[0, -1], [-1, 1]]


PAID = {
    "intruder_goal_reward": 1,
    "guard_goal_reward": -2,
    "intruder_collision_reward": -10,
    "guard_collision_reward": 100,
}


@pytest.mark.parametrize(
    ("places", "atom", "rewards"),
    [
        ([(2, 2)] * 3, "guard_intruder_collision", [200, -10, -10]),
        ([(2, 2), (6, 1), (6, 1)], "intruder_intruder_collision", [-2, -9, -9]),
        ([(2, 2), (2, 2), (6, 1)], "guard_intruder_collision", [98, -10, 1]),
    ],
)
def test_three_agents(places, atom, rewards):
    [atoms], [outcome] = play(places, (STAY, 5, -1), **PAID)
    assert atoms - {"goal_reached"} == {"collision", "collision_ever", atom}
    assert outcome.rewards.tolist() == rewards


def test_an_event_on_the_horizon_gets_no_extra_step():
    trace, outcomes = play(None, *[(STAY, DOWN)] * 4, max_steps=4, guard_goal_reward=-2)
    assert trace[-1] == {"goal_reached", "timeout"}
    assert (outcomes[-1].truncated, outcomes[-1].rewards.any()) == (True, False)


@pytest.mark.parametrize(
    ("action", "expected"),
    [(STAY, {10: 0.9, 11: 0.05, 19: 0.05}), (RIGHT, {11: 0.95, 19: 0.05})],
)
def test_slips_in_a_corner(action, expected):
    env = jl.make_env("pursuit", num_agents=2)
    state, reached = at(env, [(5, 4), (1, 1)]), Counter()
    for noise, chance in zip(*jax.device_get(env.noise_support(state)), strict=True):
        reached[int(transition(env, state, np.array([STAY, action]), noise)[0].cells[1])] += chance
    assert +reached == pytest.approx(expected)


@pytest.mark.parametrize(("agents", "size"), [(2, 324), (3, 405)])
def test_the_published_observation(agents, size):
    env = jl.make_env("pursuit", num_agents=agents, flatten_observations=True)
    seen, channels = np.asarray(env.observe(env.reset(KEY))), 2 + agents
    assert seen.shape == (agents, size)
    assert (seen == seen[0]).all()
    assert seen[0].reshape(-1, channels).sum(axis=0).tolist() == [81 - 44, 21] + [1] * agents
    assert seen[0, (9 * 5 + 4) * channels + np.arange(4)].tolist() == [0, 1, 1, 0]


def test_a_custom_layout_infers_its_gaps_and_starts():
    env = jl.make_env("pursuit", num_agents=2, layout=["...", "#..", "###", "#.#", ".##", "ggg"])
    starts, chances = env.reset_support()
    assert np.flatnonzero(env.arena.gaps).tolist() == [10]
    assert set(starts.cells.ravel().tolist()) == {0, 1, 2, 4, 5, 10, 12}
    assert len(chances) == 7 * 6


def random_play(agents, episodes=20_000):
    env = jl.make_env("pursuit", num_agents=agents)
    tasks = ["classic", "capture", "intruder_coordination", "gap_strategy"]
    automata = [a for task in tasks for a in jl.make(f"pursuit/{task}_{agents}").automata[:2]]
    monitors = jl.Monitors(automata, env.atoms)

    def step(carry):
        key, state, progress, _ = carry
        key, step_key = jax.random.split(key)
        actions = pick(uniforms(key, (agents,)), 5)
        state, outcome = env.step(step_key, state, actions)
        return key, state, monitors.step(progress, outcome.labels), outcome.done

    def episode(key):
        start = key, env.reset(key), monitors.reset(), jnp.bool_(False)
        _, state, progress, _ = jax.lax.while_loop(lambda carry: ~carry[3], step, start)
        return state.step, monitors.accepting(progress)

    return jax.device_get(jax.jit(jax.vmap(episode))(jax.random.split(KEY, episodes)))


@pytest.mark.parametrize(
    ("agents", "length", "guard", "capture", "intruder"),
    [
        (2, 64.5617, 0.533015, 0.251458, [0.435514, 0.748542, 0.466985, 0.578684]),
        (3, 29.9815, 0.613051, 0.145635, [0.354417, 0.366880, 0.385348, 0.363737]),
    ],
)
def test_random_play_has_the_exact_values(agents, length, guard, capture, intruder):
    lengths, held = random_play(agents)

    assert lengths.mean() == pytest.approx(length, abs=1)  # four standard errors
    assert held[:, ::2].mean(axis=0) == pytest.approx([guard, capture, guard, guard], abs=0.014)
    assert held[:, 1::2].mean(axis=0) == pytest.approx(intruder, abs=0.014)
    assert not (held[:, 0] & held[:, 1] | held[:, 2] & held[:, 3]).any()  # never both sides
