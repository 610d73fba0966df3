import json
from dataclasses import dataclass

import jax
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.cli.run import Train
from jaxmarl_ltl.envs.registry import ENVIRONMENTS
from jaxmarl_ltl.tasks.files import aliases, load_task, own_tasks, shipped_tasks
from jaxmarl_ltl.tasks.task import Task
from tests.own_games import Ladder

OWN = """env = "stag_hunt"
[parameters]
max_moves = 5
[objective]
formula = ["F {agent}_stag", "G mirrored"]
threshold = [0.2, 0.7]
[training]
steps = 1000000
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="my tâsk.toml"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "preset"),
    [(name, None) for name in own_tasks()]
    + [(name, "published") for name in own_tasks() if not name.startswith(("crossing", "letters"))],
)
def test_shipped_tasks_load_and_survive_json(name, preset):
    task = load_task(name, preset)
    assert task.draft_learner("ippo", task.make_game()).budget.steps >= task.training.steps
    assert Task.from_json(json.loads(json.dumps(task.to_json())), "ippo") == task


@pytest.mark.parametrize(
    ("alias", "name", "states"),
    [
        ("coins", "coins/own_coin_first_2", 3),
        ("CoinsOwnCoinFirstConstraint", "coins/own_coin_first_2", 3),
        ("CoinsProsocialConstraint", "coins/own_coin_first_2", 3),
        ("CoinsClassicConstraint", "coins/own_coin_first_2", 3),
        ("Stag_Hunt", "stag_hunt/sustained_stag", 3),
        ("SHSustainedStagConstraint", "stag_hunt/sustained_stag", 3),
        ("SHHandshakeConstraint", "stag_hunt/handshake", 4),
        ("SHBothModesConstraint", "stag_hunt/both_modes", 5),
    ],
)
def test_aliases(alias, name, states):
    assert load_task(alias).name == name
    assert [automaton.num_states for automaton in jl.make(alias).automata] == [states] * 2


@pytest.mark.parametrize(
    ("name", "mode", "steps", "batch", "rate", "gamma", "features"),
    [
        ("coins", "handcrafted", 200_000, (1, 256), 1e-4, 1.0, 607),
        ("stag_hunt", "objective", 500_000, (8, 32), 3e-4, 0.99, 6),
    ],
)
def test_published_presets(name, mode, steps, batch, rate, gamma, features):
    learner = jl.make_learner(name, preset="published")
    game, settings = learner.game, learner.settings
    assert (game.options.reward_mode, learner.steps, game.ends_when_settled) == (mode, steps, False)
    assert (settings.num_envs, settings.rollout_steps) == batch
    assert (settings.learning_rate, settings.gamma) == (rate, gamma)
    assert game.reset(jax.random.key(0))[1].obs.vector().shape == (2, features)


@pytest.mark.parametrize(
    ("name", "mode", "steps", "envs", "thresholds", "features"),
    [
        ("pursuit/classic_2", "objective", 1_000_000, 4, [0.1, 0.75], 324),
        ("pursuit/capture_2", "objective", 1_000_000, 4, [0.3, 0.5], 324),
        ("pursuit/classic_3", "objective", 1_500_000, 4, [0.5, 0.1, 0.1], 405),
        ("pursuit/capture_3", "handcrafted", 1_500_000, 4, [0.05, 0.8, 0.8], 405),
        ("territory", "objective", 200_000, 1, [0.25, 0.2], 3970),
        ("harvest", "handcrafted", 200_000, 1, [0.8, 0.7, 0.3, 0.2], 2593),
    ],
)
def test_published_benchmarks(name, mode, steps, envs, thresholds, features):
    task = load_task(name, "published")
    assert (task.game.reward_mode, task.training.steps, task.learning["ppo"].num_envs) == (
        mode,
        steps,
        envs,
    )
    assert [spec.threshold for spec in task.specs] == thresholds
    assert task.parameters.observation_space.shape == (features,)


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("PEClassicConstraint", "pursuit/classic_2"),
        ("PECaptureVsStealth", "pursuit/capture_2"),
        ("PEIntruderCoordination", "pursuit/intruder_coordination_3"),
        ("PEGapStrategy", "pursuit/gap_strategy_3"),
        ("TerritoryClaimConstraint", "territory/claim_4"),
        ("TerritoryPeacefulClaimConstraint", "territory/peaceful_claim_4"),
        ("TerritoryRoleClaimConstraint", "territory/role_claim_2"),
        ("CHHarvestConstraint", "harvest/harvest"),
        ("CHSafeHarvestConstraint", "harvest/safe_harvest"),
        ("CHClassicConstraint", "harvest/safe_harvest"),
    ],
)
def test_published_class_names(alias, name):
    assert load_task(alias).name == name


def test_another_team_size_keeps_the_formulas_and_drops_the_thresholds():
    guard, *intruders = load_task("pursuit", overrides={"num_agents": 3}).specs
    assert guard.formula == "G !goal_reached"
    assert [spec.formula for spec in intruders] == ["F goal_reached & G !collision_ever"] * 2
    assert {s.threshold for s in load_task("harvest", overrides={"num_agents": 7}).specs} == {0.5}
    assert load_task("harvest", overrides={"num_agents": 4}).specs[0].threshold == 0.8


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('extends = "coins"', 0.4),
        ('extends = "coins"\nobjective = { threshold = 0.7 }', 0.7),
        ('extends = "coins"\nobjective = { formula = "F coin_collected" }', 0.5),
        ('extends = "pursuit/classic_3"\nparameters = { num_agents = 2 }', 0.5),
    ],
)
def test_a_presets_thresholds_stay_with_their_formula_and_team(text, expected, tmp_path):
    (file := tmp_path / "mine.toml").write_text(text)
    assert {spec.threshold for spec in load_task(file, "published").specs} == {expected}


def test_a_safety_task_that_gets_a_formula_and_so_a_clock_loses_its_episode_limit():
    learners = (jl.make_learner("rware", **x) for x in ({}, {"formula": "F {agent}_at_goal"}))
    assert [learner.game.env.horizon for learner in learners] == [250, 500]


def test_an_episode_limit_shortens_training_alone():
    assert jl.make_learner("harvest").game.env.horizon == 500
    assert jl.make("harvest").env.horizon == 1000
    assert jl.make_learner("harvest", preset="published").game.env.horizon == 1000
    assert jl.make_learner("harvest", max_cycles=9).game.env.horizon == 9
    with pytest.raises(jl.UserError, match="Set clock=false"):
        jl.make_learner("harvest", clock=True)


def test_only_verdict_rewards_cut_training_episodes():
    assert jl.make_learner("coins").game.ends_when_settled
    assert not jl.make_learner("coins", reward_mode="handcrafted").game.ends_when_settled
    assert not jl.make("coins").ends_when_settled


@dataclass(frozen=True)
class Namesake(Ladder):
    """Its parameters have the names of settings."""

    gamma: float = 0.5
    steps: int = 3
    episodes: int = 2
    clock: str = "none"
    tolerance: float = 0.1


@pytest.mark.parametrize(
    ("task", "given", "homes"),
    [
        (Namesake(), {"gamma": 0.9}, "parameters.gamma or ppo.gamma"),
        (Namesake(), {"steps": 9}, "parameters.steps or training.steps"),
        ("flatland", {"reward_mode": "progress"}, "parameters.reward_mode or game.reward_mode"),
    ],
)
@pytest.mark.parametrize("algorithm", ["ippo", None])
def test_a_bare_key_that_two_sections_would_take_is_refused(task, given, homes, algorithm):
    with pytest.raises(jl.UserError, match=f"Say which you mean: {homes}"):
        load_task(task, None, {"formula": "true", **given}, algorithm)


def test_a_key_that_can_mean_only_one_setting_needs_no_section():
    given = {"formula": "true", "ppo.gamma": 0.9, "clock": False, "tolerance": 0.2}
    task = load_task(Namesake(), None, given, "ippo")
    assert (task.parameters, task.learning["ppo"].gamma) == (Namesake(tolerance=0.2), 0.9)
    assert not task.game.clock
    assert jl.make("connector", reward_mode="sparse").env.reward_mode == "sparse"
    with pytest.raises(jl.UserError, match=r"In \[parameters\].*In \[game\]"):
        jl.make("connector", reward_mode="erly")


def test_a_flag_never_means_a_parameter_of_its_name():
    task = Train(task=f"{__name__}:Namesake", formula=("true",), steps=9).resolved({})
    assert (task.training.steps, task.parameters.steps) == (9, 3)


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        ["nashconv", "--policy", "uniform", "--steps", "9"],
        ["nashconv", "--policy", "uniform", "--episodes", "9"],
        ["solve", "--episodes", "9"],
        ["evaluate", "--policy", "uniform", "--episodes", "9"],
    ],
)
def test_no_command_takes_a_flag_for_a_parameter_of_its_name(cli, command):
    assert cli(*command, "--formula", "F a_top", "--json", f"{__name__}:Namesake").out


def test_every_environment_has_a_default_task():
    assert {*aliases().values()} <= shipped_tasks().keys()
    assert [load_task(name).env_name for name in ENVIRONMENTS] == [*ENVIRONMENTS]


def test_a_bare_setting_name_goes_to_the_algorithm_in_use():
    task = load_task("coins", None, {"gamma": 0.5}, "PR2_IQL")
    assert (task.learning["q"].gamma, task.learning["ppo"].gamma) == (0.5, 0.99)


def test_the_published_q_learner():
    settings = jl.make_learner("pursuit/capture_2", "iql", preset="published").settings
    assert (settings.num_envs, settings.window_steps, settings.batch_windows) == (4, 64, 16)
    assert (settings.recurrent, settings.q_lambda, settings.target_period) == (True, 0, 25)


def test_overrides_win_over_the_preset():
    task = load_task("coins", "published", {"ppo.epochs": 9, "regrow-rate": 0.5, "hidden": 8})
    assert (
        task.learning["ppo"].epochs,
        task.parameters.regrow_rate,
        task.learning["ppo"].hidden,
    ) == (9, 0.5, (8,))
    assert task.parameters.observation == "flat"


def test_a_new_formula_drops_the_old_ones_threshold_and_shaping():
    task = load_task("coins", overrides={"formula": "F coin_collected"})
    assert (task.specs[0].threshold, task.game.handcrafted) == (0.5, "native")


def test_a_users_file_and_one_that_extends_it(write):
    write(OWN, "base.toml")
    task = load_task(write('extends = "base.toml"\n[ppo]\nepochs = 3', "child.toml"))
    assert (task.name, task.parameters.max_moves, task.learning["ppo"].epochs) == (
        "stag_hunt/child",
        5,
        3,
    )
    assert [(s.formula, s.threshold) for s in task.specs] == [
        ("F player_0_stag", 0.2),
        ("G mirrored", 0.7),
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("env", "\ufeffenv"),
        ("\n", " # a comment\r\n"),
        ("1000000", "1e6"),
        ("1000000", "1_000_000"),
        ("stag_hunt", "Stag_Hunt"),
        ("[parameters]\nmax_moves", "[Parameters]\nMAX_MOVES"),
    ],
)
def test_other_ways_to_write_the_same_file(write, old, new):
    plain = load_task(write(OWN))
    assert load_task(str(write(OWN.replace(old, new)))) == plain


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_moves", "max_move", "Unknown setting 'max_move'. Did you mean 'max_moves'"),
        ("max_moves", "epochs", r"'epochs' belongs under \[ppo\]"),
        ("[training]", "[trainig]", "Did you mean 'training'"),
        ("= 5", '= "five"', "'max_moves' must be a whole number"),
        ("= 5", "= 5\nMax_Moves = 6", "'max_moves' is given twice"),
        ("0.7", "7", "'threshold' must be at most 1"),
        ("= 5", "=", "invalid TOML.*line 3"),
        ("stag_hunt", "staghunt", "Did you mean 'stag_hunt'"),
        ('env = "stag_hunt"', "", "Give 'env'"),
        ('env = "stag_hunt"', 'extends = "my tâsk.toml"', "extends itself"),
        ("env =", "format = 3\nenv =", "format 3"),
        ("formula", "# formula", "needs a 'formula'"),
    ],
)
def test_mistakes_name_the_file(write, old, new, message):
    with pytest.raises(jl.UserError, match=f"my tâsk.toml: .*{message}"):
        load_task(write(OWN.replace(old, new)))


def test_unreadable_files(write, tmp_path):
    with pytest.raises(jl.UserError, match="not UTF-8"):
        load_task(write(OWN.encode("utf-16")))
    with pytest.raises(jl.UserError, match="cannot read"):
        load_task(tmp_path / "absent.toml")


def test_lists_must_fit_the_agents():
    with pytest.raises(jl.UserError, match="'threshold' has 3 entries"):
        jl.make("coins", threshold=[0.1, 0.2, 0.3])


@pytest.mark.parametrize("name", shipped_tasks())
def test_a_formula_of_ones_own_is_what_a_shipped_task_pays(name):
    assert load_task(name, None, {"formula": "true"}).game.reward_mode != "handcrafted"
    chosen = {"formula": "true", "game.reward_mode": "handcrafted"}
    assert load_task(name, None, chosen).game.reward_mode == "handcrafted"


@pytest.mark.parametrize("name", own_tasks())
def test_a_large_batch_takes_as_many_gradient_steps_of_the_same_size(name):
    task = load_task(name, algorithm="ippo")
    own, large = (x.learner_settings("ippo") for x in (task, task.with_values(task.large_batch)))

    sizes = {x.num_envs * x.rollout_steps / x.minibatches for x in (own, large)}
    assert len(sizes) == 1
    assert large.num_envs >= 4 * own.num_envs or not task.large_batch
