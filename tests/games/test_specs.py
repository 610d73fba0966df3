import pytest

import jaxmarl_ltl as jl

ENV = jl.make_env("stag_hunt", max_moves=3)


def spec(agent, formula="F both_stag", **options):
    return jl.SpecPair(formula, agent_id=agent, **options)


def test_specs_are_put_in_agent_order_and_filled_in():
    game = jl.make("stag_hunt", specs=[spec("player_1", "G {agent}_hare"), spec("player_0")])
    assert [s.formula for s in game.specs] == ["F both_stag", "G player_1_hare"]
    assert [(s.comparator, s.threshold) for s in game.specs] == [(">=", 0.5)] * 2


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([spec("player_0")], "player_1 has none"),
        ([spec("player_0"), spec("player_0")], "player_0 has two"),
        ([spec("player_0"), spec(None)], "no agent_id"),
        ([spec("player_0"), spec("player1")], "Did you mean 'player_1'"),
        (["F both_stag"], "must be a SpecPair"),
        (
            [spec("player_0"), spec("player_1", "F both_stags")],
            "player_1: Unknown atom 'both_stags' at position 3. Did you mean 'both_stag'",
        ),
    ],
)
def test_exactly_one_valid_spec_per_agent(specs, message):
    with pytest.raises(jl.UserError, match=message):
        jl.Game(ENV, specs)


@pytest.mark.parametrize("options", [{"threshold": 1.1}, {"comparator": "=="}])
def test_bad_thresholds(options):
    with pytest.raises(jl.UserError, match=next(iter(options))):
        spec("player_0", **options)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("F both_stag & G !both_stag", r"can never be satisfied\.$"),
        ("G false", r"can never be satisfied\.$"),
        ("F both_stag | G !both_stag", r"always holds\.$"),
        ("true", r"always holds\.$"),
        ("X X X both_stag", "can never be satisfied within the horizon of 3 steps"),
        ("WX WX WX both_stag", "always holds within the horizon of 3 steps"),
    ],
)
def test_an_objective_that_play_cannot_affect_gets_a_warning(formula, message):
    with pytest.warns(jl.ObjectiveWarning, match=f"player_1.*{message}"):
        jl.Game(ENV, [spec("player_0", "X X both_stag"), spec("player_1", formula)])


def test_shaping_must_fit_the_environment_and_the_comparator():
    with pytest.raises(jl.UserError, match="Unknown handcrafted reward 'own_coin_first'"):
        jl.make("stag_hunt", reward_mode="handcrafted", handcrafted="own_coin_first")
    with pytest.raises(jl.UserError, match="cannot serve"):
        jl.make("stag_hunt", reward_mode="handcrafted", comparator="<=")
