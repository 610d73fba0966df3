"""The scalar games on their own: PettingZoo's contract, and the published random-play figures."""

import random
from statistics import mean

import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

import jaxmarl_ltl as jl
from jaxmarl_ltl.reference.games import GAMES
from jaxmarl_ltl.reference.players import scripted_actions

HORIZONS = {"stag_hunt": "max_moves", "pursuit": "max_steps"}


def make(name, **parameters):
    return GAMES[name](jl.make_env(name, **parameters))


def short(name, **parameters):
    return make(name, **{HORIZONS.get(name, "max_cycles"): 8}, **parameters)


def random_actions(name, game, rng):
    return [rng.randrange(game.config.num_actions) for _ in game.possible_agents]


def traces(name, episodes, until=(), policy=random_actions, **parameters):
    """Each episode's atoms, step by step, up to its end or the first of the atoms `until`."""
    game, rng = make(name, **parameters), random.Random(0)
    for _ in range(episodes):
        game.world, trace = game.start(rng), []
        while True:
            result = game.play(policy(name, game, rng), game.draw(rng))
            trace.append(result.atoms)
            if result.terminated or result.truncated or result.atoms.intersection(until):
                break
        yield trace


@pytest.mark.parametrize("name", GAMES)
def test_follows_the_parallel_api(name):
    parallel_api_test(short(name), num_cycles=10)


@pytest.mark.parametrize("name", GAMES)
def test_a_seed_decides_the_episode(name):
    parallel_seed_test(lambda: short(name), num_cycles=10)


@pytest.mark.parametrize("parameters", [{}, {"observation": "structured"}, {"observation": "flat"}])
@pytest.mark.parametrize("name", GAMES)
def test_observations_lie_in_their_space(name, parameters):
    game = short(name, **parameters)
    game.reset(seed=0)

    observations, *_ = game.step(dict.fromkeys(game.agents, 1))

    assert all(game.observation_space(a).contains(seen) for a, seen in observations.items())


# The tolerances are about three standard errors.


def test_random_pursuit_has_the_exact_solutions_figures():
    played = list(traces("pursuit", 1500, num_agents=3))

    seen = [set().union(*trace) for trace in played]
    assert mean(map(len, played)) == pytest.approx(29.9815, abs=2)
    assert mean("goal_reached" not in atoms for atoms in seen) == pytest.approx(0.6131, abs=0.04)
    assert mean("guard_intruder_collision" in a for a in seen) == pytest.approx(0.1456, abs=0.03)


def test_random_territory_decides_the_first_claim_in_ten_steps():
    played = list(traces("territory", 400, until=["resource_claimed"], num_agents=2))

    claimants = [[f"player_{i}_resource_claimed" in trace[-1] for i in (0, 1)] for trace in played]
    assert mean(map(len, played)) == pytest.approx(10.1, abs=1.2)
    assert mean(pair == [True, False] for pair in claimants) == pytest.approx(0.484, abs=0.075)
    assert mean(pair == [True, True] for pair in claimants) == pytest.approx(0.032, abs=0.027)


def test_a_random_first_coin_is_ones_own_half_the_time():
    played = traces("coins", 250, until=["player_0_coin_collected"], regrow_rate=0.005)

    own_first = mean("player_0_matched_coin_collected" in trace[-1] for trace in played)
    assert own_first == pytest.approx(0.498, abs=0.095)


@pytest.mark.parametrize(
    ("name", "atom"),
    [
        ("coins", "mismatched_coin_collected"),
        ("stag_hunt", "both_stag"),
        ("pursuit", "guard_intruder_collision"),
        ("territory", "collective_resource_claimed"),
        ("harvest", "zapped"),
        ("chemistry", "xy_metabolized"),
        ("gift_refinements", "refined_gift_received"),
    ],
)
def test_scripted_play_brings_about_rare_events(name, atom):
    played = traces(name, 40, until=[atom], policy=scripted_actions)

    assert any(atom in trace[-1] for trace in played)
