"""Agreement with Storm, on its own examples and on files that we write."""

import sys

import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl import models
from tests.models.oracles import random_model, slow_chain, storm_values, through_drn

DIRECTIONS = [(True, "max"), (False, "min")]


def agrees(solution, values):
    close = [
        np.allclose(bound, values, rtol=0, atol=1e-6)
        for bound in (solution.state_lower, solution.state_upper)
    ]
    return all(close)


def exact_model(stormpy, path, constants=""):
    program = stormpy.parse_prism_program(path)
    program = stormpy.instantiate_constants(program, constants)[0] if constants else program
    options = stormpy.BuilderOptions()
    options.set_build_all_labels()
    options.set_build_all_reward_models()
    return stormpy.build_model[stormpy.Rational](program, options=options)


@pytest.mark.parametrize(
    ("file", "constants"),
    [
        ("coin2-2.nm", ""),
        ("coin2.nm", "K=4"),
        ("two_dice.nm", ""),
        ("csma2-2.nm", ""),
        ("die_selection.nm", ""),
        ("firewire3-0.5.nm", ""),
        ("leader3.nm", ""),
        ("maze_2.nm", ""),
        ("slipgrid.nm", ""),
        ("tiny_rewards.nm", ""),
    ],
)
def test_storms_examples_against_its_rational_arithmetic(stormpy, examples, file, constants):
    ours = models.load_model(examples / "mdp" / file, constants)
    theirs = exact_model(stormpy, examples / "mdp" / file, constants)
    labels = sorted(set(ours.labels) - {"init", "deadlock"})[:3]
    assert labels
    for label in labels:
        for maximise, word in DIRECTIONS:
            for horizon, bound in [(None, ""), (12, "<=12")]:
                values = storm_values(stormpy, theirs, f'P{word}=? [F{bound} "{label}"]')
                solution = models.reach_probability(ours, label, maximise=maximise, horizon=horizon)
                assert agrees(solution, values), (label, word, horizon)


@pytest.mark.parametrize(
    ("file", "formula", "question", "known"),
    [
        (
            "coin2-2.nm",
            "F (finished & all_coins_equal_1)",
            'Pmin=? [F "finished" & "all_coins_equal_1"]',
            49 / 128,
        ),
        ("two_dice.nm", "F seven", 'Pmin=? [F "seven"]', 1 / 6),
        ("two_dice.nm", "F seven", 'Pmax=? [F "seven"]', 1 / 6),
        ("coin2-2.nm", "G !(finished & !agree)", 'Pmin=? [G !("finished" & !"agree")]', None),
        (
            "csma2-2.nm",
            "!collision_max_backoff U all_delivered",
            'Pmax=? [!"collision_max_backoff" U "all_delivered"]',
            None,
        ),
    ],
)
def test_formulas(stormpy, examples, file, formula, question, known):
    path = examples / "mdp" / file
    solution = models.check(models.load_model(path), formula, maximise="max" in question[:4])
    value = storm_values(stormpy, exact_model(stormpy, path), question)[0]
    assert solution.lower <= value <= solution.upper < solution.lower + 1e-9
    assert value == pytest.approx(known or value)


@pytest.mark.parametrize(
    ("file", "reward", "label"),
    [
        ("coin2-2.nm", "steps", "finished"),
        ("csma2-2.nm", "time", "all_delivered"),
        ("two_dice.nm", "coinflips", "seven"),
    ],
)
def test_expected_rewards(stormpy, examples, file, reward, label):
    ours, theirs = (
        models.load_model(examples / "mdp" / file),
        exact_model(stormpy, examples / "mdp" / file),
    )
    for maximise, word in DIRECTIONS:
        for limit, path in [({"until": label}, f'F "{label}"'), ({"horizon": 9}, "C<=9")]:
            values = storm_values(stormpy, theirs, f'R{{"{reward}"}}{word}=? [{path}]')
            values[values > 1e10] = np.inf
            assert agrees(models.expected_reward(ours, reward, maximise=maximise, **limit), values)


@pytest.mark.parametrize("seed", range(20))
def test_random_mdps_with_end_components(stormpy, tmp_path, seed):
    ours = random_model(seed)
    theirs = through_drn(stormpy, ours, tmp_path)
    for maximise, word in DIRECTIONS:
        solution = models.reach_probability(ours, "goal", maximise=maximise)
        assert agrees(solution, storm_values(stormpy, theirs, f'P{word}=? [F "goal"]'))
        solution = models.expected_reward(ours, until="goal", maximise=maximise)
        assert agrees(solution, storm_values(stormpy, theirs, f'R{word}=? [F "goal"]'))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("nature", ["hostile", "friendly"])
def test_random_interval_mdps(stormpy, tmp_path, seed, nature):
    ours = random_model(seed, slack=0.4)
    theirs = through_drn(stormpy, ours, tmp_path)
    for maximise, word in DIRECTIONS:
        solution = models.reach_probability(ours, "goal", maximise=maximise, nature=nature)
        assert agrees(solution, storm_values(stormpy, theirs, f'P{word}=? [F "goal"]', nature))


def test_a_slow_chain(stormpy, tmp_path):
    models.write_drn(slow_chain(24), tmp_path / "slow.drn")
    theirs = stormpy.build_model_from_drn[stormpy.Rational](tmp_path / "slow.drn")
    values = storm_values(stormpy, theirs, 'P=? [F "goal"]')
    assert agrees(
        models.reach_probability(models.load_model(tmp_path / "slow.drn"), "goal"), values
    )


def test_the_tiny_interval_mdp_from_its_file_and_through_storm(stormpy, examples):
    path = examples / "imdp/tiny-01.drn"
    formatter = models.StormpyFormatter(stormpy.build_model_from_drn[stormpy.Interval](path))
    assert formatter.transition_function[0, 0] == {1: (0.4, 0.9), 2: (0.5, 0.8)}
    for model in (models.load_model(path), formatter.explicit):
        values = [models.check(model, "F target", nature=n).value for n in ("hostile", "friendly")]
        assert values == pytest.approx([0.4, 0.5])


def test_the_formatter(stormpy, tmp_path):
    (tmp_path / "m.nm").write_text("""mdp
        module m  x : [0..2] init 1;  lit : bool;
            [go] x = 1 -> 0.25 : (x'=0) + 0.75 : (x'=2) & (lit'=true);
            [bide] true -> true;
        endmodule
        label "Top" = x = 2;
        rewards "pay"  x = 1 : 1;  [go] true : 10;  endrewards""")
    options = stormpy.BuilderOptions()
    for part in ("all_labels", "all_reward_models", "choice_labels", "state_valuations"):
        getattr(options, f"set_build_{part}")()
    program = stormpy.parse_prism_program(tmp_path / "m.nm")

    formatter = models.StormpyFormatter(stormpy.build_model(program, options=options))

    def state(i):
        return dict(zip(formatter.var_order, formatter.get_full_state_from_idx(i), strict=True))

    [top] = formatter.labels_to_states["Top"]
    assert (formatter.n_states, formatter.action_to_label) == (3, {0: "bide", 1: "go"})
    assert (state(0), state(top)) == ({"x": 1, "lit": False}, {"x": 2, "lit": True})
    assert (formatter.initial_states[0], formatter.transition_function[0, 1, top]) == (1, 0.75)
    assert formatter.reward_functions["pay"][0] == {0: 1, 1: 11}
    assert models.check(formatter.explicit, "F top").value == pytest.approx(0.75)
    assert models.ExplicitFormatter(formatter.explicit).var_order == formatter.var_order
    with pytest.raises(IndexError, match="state 3 is out of range"):
        formatter.get_full_state_from_idx(3)
    with pytest.raises(models.ModelError, match="sparse MDPs"):
        models.StormpyFormatter(program)


@pytest.mark.parametrize("file", ["dtmc/die.pm", "mdp/csma2-2.nm", "idtmc/die-intervals.pm"])
def test_we_read_what_storm_writes(stormpy, examples, tmp_path, file):
    options = stormpy.BuilderOptions()
    options.set_build_state_valuations()
    options.set_build_all_reward_models()
    kind = stormpy.Interval if "interval" in file else float
    model = stormpy.build_model[kind](stormpy.parse_prism_program(examples / file), options=options)
    stormpy.io.export_to_drn(model, tmp_path / "m.drn")

    direct, reread = models.load_model(examples / file), models.load_model(tmp_path / "m.drn")

    for name in direct.rewards:
        values = [models.expected_reward(m, name, horizon=9).state_lower for m in (direct, reread)]
        np.testing.assert_allclose(*values, atol=1e-8)
        assert values[0].max() > 1


def test_jani(examples):
    model = models.load_model(examples / "dtmc/die.jani")
    rolled = model.valuations["d"] == 2
    assert models.reach_probability(model, rolled).value == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.5 : (x'=1)", "0.4 : (x'=1)", "State 0, action 0: The probabilities sum to 0.9"),
        ("endmodule", "", "line [3-4]"),
        ("mdp", "ctmc", "CTMC|Markovian|probabilistic"),
        ("mdp", "mdp const int N;", "Set `constants` to N="),
    ],
)
def test_mistakes_in_prism_files(stormpy, tmp_path, capfd, old, new, message):
    text = "mdp\nmodule m x : [0..1];\n[] true -> 0.5 : (x'=0) + 0.5 : (x'=1);\nendmodule"
    (tmp_path / "m.nm").write_text(text.replace(old, new))
    with pytest.raises(jl.UserError, match=f"(?s)m.nm: .*({message})"):
        models.load_model(tmp_path / "m.nm")
    assert not capfd.readouterr().out


def test_without_stormpy_the_error_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "stormpy", None)
    (tmp_path / "m.nm").touch()
    with pytest.raises(jl.UserError, match=r'pip install "\.\[storm\]"'):
        models.load_model(tmp_path / "m.nm")
