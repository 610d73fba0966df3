"""Exact methods use the rules, the observations, the policies and the chances that play uses."""

import dataclasses
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl import models
from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl.envs import supports
from jaxmarl_ltl.envs.crossing import Crossing
from jaxmarl_ltl.equilibria.induction import Situations
from jaxmarl_ltl.games.policy import Match
from tests.own_games import Climbers, Ladder, amended, game_of, variant


def _swapped(self, key, state, actions):
    return Ladder.step(self, key, state, actions * jnp.array([0, 1]))


def _gusty(self, key, state, actions):
    own, rest = jax.random.split(key)
    return Ladder.step(self, rest, state, actions * jax.random.bernoulli(own, 0.6, (2,)))


def _repeated(self, key, state, actions):
    def turn(state, key):
        return Ladder.step(self, key, state._replace(step=first), actions)

    first = state.step
    after, outcomes = jax.lax.scan(turn, state, jax.random.split(key, 2))
    return after, jax.tree.map(lambda x: x[-1], outcomes)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (_swapped, 0.0),
        (jax.jit(_gusty, static_argnums=0), (0.6 * 0.7) ** 3),
        (_repeated, 1 - 0.3**6 - 6 * 0.7 * 0.3**5 - 15 * 0.7**2 * 0.3**4),
    ],
    ids=["changes the actions", "draws", "repeats"],
)
def test_an_overridden_step_is_modelled(step, expected):
    found = models.check_game(game_of(variant(Ladder, step=step)(max_cycles=3), "F a_top"))

    assert found.lower <= expected <= found.upper < found.lower + 1e-5


@pytest.mark.parametrize(("mode", "expected"), [("low", 2**-23), ("high", 1e-9)])
def test_a_draw_in_an_overridden_step_has_the_chance_that_it_has_in_play(mode, expected):
    def step(self, key, state, actions):
        return Ladder.step(self, key, state, actions * jax.random.bernoulli(key, 1e-9, mode=mode))

    env = variant(Ladder, step=step, noise_distribution=lambda *_: np.zeros(2, bool))(0.0, 1)
    found = models.check_game(game_of(env, "clash"))

    assert found.lower <= expected <= found.upper < 2 * expected


def test_an_overridden_step_may_have_more_noise_than_can_be_listed():
    def step(self, key, state, actions):
        return jl.Environment.step(self, key, state, actions[::-1])

    assert supports.is_enumerable(variant(Crossing, step=step)(num_agents=24, size=12, slip=0.1))


def _uniform(self, key, state, actions):
    own, rest = jax.random.split(key)
    return Ladder.step(self, rest, state, actions * (jax.random.uniform(own) < 0.5))


def _tiring(self, key, state, actions):
    own, rest = jax.random.split(key)
    return Ladder.step(self, rest, state, actions * jax.random.bernoulli(own, actions.sum() / 4))


def _same_key(self, key, state, actions):
    return Ladder.step(self, key, Ladder.step(self, key, state, actions)[0], actions)


@pytest.mark.parametrize(
    ("step", "cause"),
    [(_uniform, "not listed"), (_tiring, "depend on the actions"), (_same_key, "a key twice")],
)
def test_a_step_whose_draws_cannot_be_listed_is_not_enumerable(step, cause):
    with pytest.raises(jl.UserError, match=cause):
        models.enumerate_env(variant(Ladder, step=step)())


def test_an_overflow_counts_only_if_play_can_reach_it():
    kind = amended(Ladder, lambda before, after, outcome: {"overflow": after.heights[0] == 3})

    with pytest.raises(jl.UserError, match="overflow"):
        models.check_game(game_of(kind(max_cycles=3), "F clash"))
    found = models.check_game(game_of(kind(max_cycles=2), "F clash"))
    assert found.value == pytest.approx(0.49 + 0.42 * 0.7 + 0.09 * 0.49)


@dataclass(frozen=True)
class Cards(jl.Environment):
    """A card is dealt on step 1 and guessed on step 3. The guesser may glimpse it in between."""

    glimpse: bool = False
    version, agents, num_actions, horizon = 1, ("dealer", "guesser"), 2, 3
    atoms = ("high", "says_high")
    observation_space = jl.Box((1,), jnp.int32)

    def reset(self, key):
        return {"high": jnp.bool_(False), "step": jnp.int32(0)}

    def noise_distribution(self, state):
        return jl.Bernoulli(0.5)

    def transition(self, state, actions, card):
        high, last = card & (state["step"] == 0), state["step"] == 2
        labels = jnp.stack([high, last & (actions[1] == 1)])
        outcome = jl.Outcome(jnp.zeros(2), labels, jnp.bool_(False), last)
        return {"high": high, "step": state["step"] + 1}, outcome

    def observe(self, state):
        return 1 * jnp.array([[state["high"]], [state["high"] & self.glimpse]])


GUESSED = "high <-> F says_high"


@pytest.mark.parametrize(
    ("glimpse", "options", "expected"),
    [
        (False, {}, 1.0),  # its own monitor has seen the card
        (False, {"temporally_extended": False}, 0.5),
        (True, {"temporally_extended": False}, 1.0),
    ],
)
def test_an_agent_knows_what_it_observes_or_has_observed(glimpse, options, expected):
    game = game_of(Cards(glimpse), GUESSED, options=jl.GameOptions(**options))

    found = models.check_game(game, 1, [jl.uniform_policy(), None])

    assert found.value == pytest.approx(expected)
    assert (found.attained is None) == (expected == 1)


@pytest.mark.parametrize(("all_monitors", "expected"), [(False, 0.5), (True, 1.0)])
def test_other_monitors_are_not_public(all_monitors, expected):
    game = jl.make(Cards(), formula=["high", "F says_high"], all_monitors=all_monitors)

    reply = models.check_game(game, 1, [jl.uniform_policy(), None], formula=GUESSED)
    guarantee = models.minimax(game, 1, formula=GUESSED)

    assert reply.value == pytest.approx(expected)
    assert guarantee.lower <= expected


def test_a_game_is_solved_only_if_agents_can_work_out_the_other_monitors():
    def situations(glimpse):
        return Situations(jl.make(Cards(glimpse), formula=[GUESSED, "F says_high"]))

    assert len(situations(glimpse=True).layers) == 3
    with pytest.raises(jl.UserError, match="guesser cannot see"):
        situations(glimpse=False)


def _both_or_neither(params, obs, mask):
    return jnp.array([0.5, 0, 0, 0.5])


def _toss(params, carry, obs, mask, key):
    return 1 * jax.random.bernoulli(key), carry


def test_the_followers_of_a_mediator_share_their_draw_in_play():
    game = game_of(Ladder(fail=0.0, max_cycles=1), "F clash")
    profile = [jl.Policy(_toss, mediator=_both_or_neither)] * 2

    [played] = jl.evaluate_policies(game, [profile], episodes=2000)

    assert models.check_game(game, 0, profile).value == pytest.approx(0.5)
    assert played.satisfaction[0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("platform", "usual"), [(None, None), ("gpu", None), ("cpu", "BF16_BF16_F32")]
)
@pytest.mark.parametrize("alike", [False, True])
def test_play_multiplies_matrices_at_the_highest_precision(platform, usual, alike):
    def act(weights, carry, obs, mask, key):
        return (obs.view @ weights).argmax(), carry

    profile = [jl.Policy(own, np.eye(2)) for own in (act, act if alike else partial(act))]
    match = Match.of(game_of(Ladder(), "F clash"), profile)
    keys = jax.random.split(jax.random.key(0))
    with tracing_for(platform), jax.default_matmul_precision(usual):
        program = jax.jit(lambda: match.act(*match.start(keys[0]), keys)[0]).lower().as_text()

    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) == (1 if alike and platform == "cpu" else 2)
    assert all("HIGHEST" in line for line in products)


def _chance_of_clash(noise, clashes):
    def transition(self, state, actions, drawn):
        after, outcome = Ladder.transition(self, state, 0 * actions, jnp.zeros(2, bool))
        return after, dataclasses.replace(outcome, labels=outcome.labels.at[0].set(clashes(drawn)))

    kind = variant(Ladder, noise_distribution=lambda _, state: noise(state), transition=transition)
    return models.check_game(game_of(kind(max_cycles=1), "F clash"))


@pytest.mark.parametrize("small", [1e-7, 3e-6, 1e-4, 0.02])
def test_bounds_hold_the_complement_of_a_probability_near_one(small):
    def noise(state):
        large = jnp.where(state.heights[0] > 0, 0.5, 1 - small)
        return jl.Categorical(jnp.stack([large, 1 - large])), jl.Bernoulli(0.3)

    found = _chance_of_clash(noise, lambda drawn: (drawn[0] == 1) & drawn[1])

    assert found.lower <= 0.3 * small <= found.upper < found.lower + 1e-7


@pytest.mark.parametrize("copies", [3, 12])
def test_bounds_hold_the_sum_of_equal_complements(copies):
    """Each complement has nearly the greatest error of one rounding, and all err the same way."""
    large = float(np.float32(0.979)) + 0.98 * 2.0**-25

    def noise(state):
        small = 1 - jnp.where(state.heights[0] > 0, 0.95, large)
        return jl.Categorical(jnp.append(jnp.full(copies, small), 1 - copies * (1 - large)))

    found = _chance_of_clash(noise, lambda drawn: drawn < copies // 2 + 1)

    assert found.lower <= (copies // 2 + 1) * (1 - large) <= found.upper < found.lower + 1e-5


def test_a_rare_complement_leaves_the_bounds_of_a_common_event_close():
    def noise(state):
        return jl.Bernoulli(jnp.where(state.heights[0] > 0, 0.5, 1 - 2e-7)), jl.Bernoulli(0.3)

    found = _chance_of_clash(noise, lambda drawn: drawn[0] & drawn[1])

    assert found.lower <= 0.3 * (1 - 2e-7) <= found.upper < found.lower + 1e-6


@pytest.mark.parametrize(("chance", "draws"), [(1e-5, 9), (1e-30, 12), (0.7, 12)])
def test_bounds_hold_the_product_of_many_draws(chance, draws):
    found = _chance_of_clash(lambda _: jl.Bernoulli(chance, (draws,)), jnp.all)

    assert found.lower <= chance**draws <= found.upper
    assert 0 < found.upper < max(1.001 * chance**draws, 1e-70)


@pytest.mark.parametrize("chance", [1e-6, 0.1, 0.3])
def test_bounds_allow_for_the_rounding_of_the_starts(chance):
    def reset_distribution(self):
        return Climbers(jl.Categorical([1 - chance, chance], values=[[0, 0], [3, 0]]), 0)

    env = variant(Ladder, reset_distribution=reset_distribution)(max_cycles=1)
    found = models.check_game(game_of(env, "a_top"))

    assert found.lower <= chance <= found.upper < 1.0001 * chance


def test_a_long_run_of_rare_steps_stays_possible():
    game = game_of(Ladder(fail=1e-37, max_cycles=12), "G !a_top")
    climb = jl.Policy(lambda *_: (1, None), distribution=lambda *_: jnp.array([0.0, 1.0]))

    assert 0 < models.check_game(game, 0, [climb, climb]).upper < 1e-70


def test_starts_are_listed_however_rare_unless_they_are_too_many():
    def with_draws(count):
        def reset_distribution(self):
            return {"stuck": jl.Bernoulli(1e-20, (count,))}

        return variant(Ladder, reset_distribution=reset_distribution)()

    assert len(supports.listed_starts(with_draws(3))["stuck"]) == 8
    assert supports.listed_starts(with_draws(30)) is None
