"""JaxMARL's benchmarks as tasks. Their atoms are checked against what the games pay and show."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.optional import import_jaxmarl
from jaxmarl_ltl._core.storage import read_toml
from jaxmarl_ltl.bench.workloads import env_workload, jaxmarl_workload
from jaxmarl_ltl.envs.meanings import explain_atoms
from jaxmarl_ltl.studies.runner import shipped_studies
from jaxmarl_ltl.tasks.files import load_task, shipped_tasks

JAXMARL = import_jaxmarl()
needs_jaxmarl = pytest.mark.skipif(JAXMARL is None, reason="needs JaxMARL")


def family(name):
    return [task for task in shipped_tasks() if task.startswith(f"{name}/")]


def play(env, episodes, steps, preference=0.0):
    """Random legal play: the states before and after each step, its actions, outcome and atoms."""

    def step(carry, key):
        (state, is_over), (action_key, step_key) = carry, jax.random.split(key)
        actions = jax.random.categorical(action_key, jnp.log(env.action_mask(state)) + preference)
        after, outcome = env.step(step_key, state, actions)
        return (after, is_over | outcome.done), (is_over, (state, actions, after, outcome))

    def episode(keys):
        return jax.lax.scan(step, (env.reset(keys[0]), False), keys[1:])[1]

    keys = jax.random.split(jax.random.key(0), (episodes, steps + 1))
    is_over, played = jax.device_get(jax.jit(jax.vmap(episode))(keys))
    before, actions, after, outcome = jax.tree.map(lambda x: x[~is_over], played)
    labels = dict(zip(env.atoms, outcome.labels.T, strict=True))

    def atom(name):
        if "{agent}" not in name:
            return labels[name]
        return np.stack([labels[name.format(agent=agent)] for agent in env.agents], axis=1)

    return before, actions, after, outcome, atom


def assert_same_event(ours, theirs):
    np.testing.assert_array_equal(ours, theirs)
    assert 0 < np.mean(ours) < 1


@needs_jaxmarl
def test_there_is_a_task_for_each_of_jaxmarls_maps_layouts_and_particle_games():
    from jaxmarl.environments.overcooked import overcooked_layouts
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

    games = [name.rpartition("_")[0] for name in JAXMARL.registered_envs if name[:3] == "MPE"]
    expected = {
        ("smax", "map_name"): MAP_NAME_TO_SCENARIO,
        ("overcooked", "layout"): overcooked_layouts,
        ("mpe", "scenario"): [name[4:].removeprefix("simple_") for name in games],
    }
    for (name, parameter), theirs in expected.items():
        tasks = {task: load_task(task) for task in family(name)}
        chosen = {task: getattr(own.parameters, parameter) for task, own in tasks.items()}
        assert chosen == {f"{name}/{own}": own for own in theirs}
        settings = [(own.game, own.training, own.learning) for own in tasks.values()]
        assert all(own == settings[0] for own in settings)
        assert (settings[0][0].reward_mode, settings[0][0].handcrafted) == ("handcrafted", "native")


@pytest.mark.parametrize("task", ["smax/2s3z", "overcooked/coord_ring", "mpe/tag"])
def test_what_a_task_chose_for_its_own_reward_gives_way_to_a_formula(task):
    own, usual = load_task(task, None, {"formula": "true"}), load_task("stag_hunt")
    assert (own.game.reward_mode, own.game.clock, own.game.bootstrap) == ("early", True, None)
    assert own.training.episode_limit == own.training.exploring_starts == 0
    for section in "ppo", "q":
        assert own.learning[section].shaping_weight == 0
        assert own.learning[section].reward_scale == usual.learning[section].reward_scale
    assert load_task(task, None, {"safety": "G true"}).learning == load_task(task).learning


@pytest.mark.parametrize("task", ["smax/3m", "overcooked", "mpe/tag"])
def test_without_the_extra_a_task_says_how_to_install_it(task, monkeypatch, cli):
    monkeypatch.setitem(sys.modules, "jaxmarl", None)
    assert "the 'jaxmarl' extra" in cli("run", task, status=2).err


@needs_jaxmarl
@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("smax", {"map_name": "3n"}, "map '3n'.*3m"),
        ("overcooked", {"layout": "cord_ring"}, "coord_ring"),
        ("mpe", {"scenario": "spred"}, "spread"),
        ("mpe", {"scenario": "push", "num_landmarks": 3}, "cannot be changed in 'push'.*spread"),
    ],
)
def test_a_game_that_jaxmarl_lacks_is_refused_with_those_that_it_has(name, parameters, message):
    with pytest.raises(jl.UserError, match=message):
        _ = jl.make_env(name, **parameters).agents


@needs_jaxmarl
@pytest.mark.long
@pytest.mark.parametrize("task", [*family("mpe"), "overcooked/counter_circuit", "smax/5m_vs_6m"])
def test_a_tasks_formula_fits_its_game_and_every_atom_is_explained(task):
    assert all(meaning.text for meaning in explain_atoms(jl.make(task).env))


@pytest.mark.long
@needs_jaxmarl
@pytest.mark.parametrize("task", family("overcooked"))
def test_a_kitchens_bounds_hold_and_leave_few_entries_to_read(task):
    env = jl.make(task, random_reset=True, max_cycles=100).env
    space, views = env.observation_space, play(env, 256, 100, np.zeros(6))[2].views
    least, most = views.min(axis=(0, 1)), views.max(axis=(0, 1))

    assert space.contains(least)
    assert space.contains(most)
    varies = space.low < space.high
    assert 0.9 * varies.sum() < (least < most).sum() <= varies.sum() < varies.size / 3


@pytest.mark.long
@needs_jaxmarl
def test_overcookeds_atoms_are_what_it_pays_for_and_shows():
    env = jl.make_env("overcooked", layout="coord_ring", random_reset=True)
    before, actions, after, outcome, atom = play(env, 1024, 24, np.array([0, 0, 0, 0, -1, 1]))

    assert_same_event(atom("delivered"), outcome.rewards[:, 0] > 0)
    assert (20 * atom("{agent}_delivered").sum(axis=1) == outcome.rewards[:, 1]).all()
    shaped = after.info["shaped_reward"]
    assert_same_event(atom("{agent}_plated_soup"), shaped == 5)
    assert_same_event(atom("{agent}_potted_onion"), (shaped == 3) & ~atom("{agent}_holds_plate"))

    def shown(state, plane, where):  # planes are numbered as in JaxMARL's `get_obs`
        return (state.views[..., plane] * state.views[..., where]).sum(axis=(-2, -1))

    for item, plane in {"soup": 21, "plate": 22, "onion": 23}.items():
        assert_same_event(atom(f"{{agent}}_holds_{item}"), shown(after, plane, 0) > 0)
    assert_same_event(atom("soup_cooking"), shown(after, 20, 10)[:, 0] > 0)
    assert_same_event(atom("soup_ready"), shown(after, 21, 10)[:, 0] > 0)
    bare = [state.views[:, 0, ..., 11].astype(int) for state in (before, after)]
    covered = (bare[1] < bare[0]).any(axis=(1, 2))
    alone = (actions != 5).any(axis=1)  # if both interact, one can take what the other puts down
    assert_same_event(atom("{agent}_put_down").any(axis=1)[alone], covered[alone])

    # The game's own rule: the cooks want one cell, or each other's.
    here = before.agent_pos.astype(int)
    wanted = here + np.array([(0, -1), (0, 1), (1, 0), (-1, 0), (0, 0), (0, 0)])[actions]
    wanted = np.where(before.wall_map[0][wanted[..., 1], wanted[..., 0], None], here, wanted)
    clash = (wanted[:, 0] == wanted[:, 1]).all(axis=1) | (wanted == here[:, ::-1]).all(axis=(1, 2))
    assert_same_event(atom("collision"), clash)


@needs_jaxmarl
@pytest.mark.long
def test_smaxs_atoms_are_what_it_pays_for_and_its_endings_are_told_apart():
    env = jl.make_env("smax", max_cycles=16)
    east_or_shoot = np.array([0, 3, 0, 0, 0, 30, 20, 10])
    before, actions, after, outcome, atom = play(env, 96, 16, east_or_shoot)

    then, now = before.state.unit_health, after.state.unit_health
    damage = (then - now)[:, 3:].sum(axis=1)
    assert_same_event(atom("won"), outcome.rewards[:, 0] - damage / (3 * 45) > 0.5)
    assert_same_event(atom("won") | atom("lost"), outcome.terminated)
    assert_same_event(outcome.truncated, (after.step == 16) & ~outcome.terminated)
    can_move = jax.vmap(env.action_mask)(after)[..., 0]
    assert_same_event(atom("{agent}_alive"), can_move)
    assert_same_event(atom("enemy_1_alive"), now[:, 4] > 0)
    assert_same_event(atom("ally_died"), (now[:, :3] > 0).sum(1) < (then[:, :3] > 0).sum(1))
    assert_same_event(atom("{agent}_hit"), now[:, :3] < then[:, :3])
    # A marine fires at most once in a step, for 9 points, of which a last blow may waste some.
    fired, wasted = atom("{agent}_fired"), atom("enemy_died")
    assert (damage == 9 * fired.sum(axis=1))[~wasted].all()
    assert (fired <= (actions > 4)).all()
    assert 0 < wasted.mean() < fired.mean()
    theirs = jax.vmap(env.inner.get_world_state)(after.inner)
    np.testing.assert_allclose(jax.vmap(env.global_state)(after), theirs, atol=1e-6)


@pytest.mark.long
@needs_jaxmarl
def test_spreads_collisions_are_those_that_it_charges_for():
    env = jl.make_env("mpe", num_good_agents=4, num_landmarks=2)
    _, _, after, outcome, atom = play(env, 128, 30)

    gaps = np.linalg.norm(after.p_pos[:, :4, None] - after.p_pos[:, None, 4:], axis=-1)
    charged = outcome.rewards + gaps.min(axis=1).sum(axis=1, keepdims=True) / 2 < -0.25
    assert_same_event(atom("{agent}_collision"), charged)
    assert_same_event(atom("collision"), charged.any(axis=1))
    assert_same_event(atom("covered"), gaps.min(axis=1).max(axis=1) < 0.15 + 0.05)
    assert len(charged) == 128 * 26  # as long as JaxMARL's episodes


@needs_jaxmarl
@pytest.mark.long
@pytest.mark.parametrize(
    ("scenario", "name", "is_paid"),
    [
        ("tag", "caught", lambda rewards: rewards[0] > 0),
        ("world_comm", "caught", lambda rewards: rewards[0] > 2),
        ("simple", "agent_0_at_goal", lambda rewards: rewards[0] > -((0.15 + 0.2) ** 2)),
        ("push", "agent_0_at_goal", lambda rewards: rewards[1] > -(0.05 + 0.2)),
        ("adversary", "adversary_0_at_goal", lambda rewards: rewards[0] > -(0.15 + 0.08)),
        ("speaker_listener", "listener_0_at_goal", lambda rewards: rewards[0] > -(0.115**2)),
        # Each agent has three quarters of its own reward, which is for the other's distance.
        ("reference", "agent_1_at_goal", lambda x: 1.5 * x[0] - 0.5 * x[1] > -(0.15 + 0.2)),
        ("crypto", "eve_0_says_message", lambda rewards: rewards[0] > -(255**2)),
    ],
)
def test_a_particle_games_event_is_what_it_pays_for(scenario, name, is_paid):
    *_, outcome, atom = play(jl.make_env("mpe", scenario=scenario), 64, 26)
    assert_same_event(atom(name), is_paid(outcome.rewards.T))


@needs_jaxmarl
def test_the_benchmark_steps_the_same_game_with_and_without_the_adapter():
    env, key = jl.make_env("mpe", scenario="simple"), jax.random.key(0)
    ours, theirs = env_workload(env), jaxmarl_workload(env)

    @jax.jit
    def both():
        start, right = ours.reset(key), jnp.array([2])
        return ours.step(key, start, right)[1], theirs.step(key, start.inner, right)[1]

    (views, rewards, _), (own_views, own_rewards, _) = both()
    np.testing.assert_allclose(
        [*views[0], *rewards], [*own_views["agent_0"], own_rewards["agent_0"]]
    )
    assert jaxmarl_workload(jl.make_env("stag_hunt")) is None


@needs_jaxmarl
@pytest.mark.long
def test_the_study_of_reference_scores_can_be_planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planned = jl.run_study("benchmarks", tasks=["mpe/spread", "smax/3m"], dry_run=True).cells
    assert len(planned) == 2 * 3
    assert not any(cell.nash_report for cell in planned)
    assert set(read_toml(shipped_studies()["benchmarks"])["tasks"]) <= shipped_tasks().keys()
