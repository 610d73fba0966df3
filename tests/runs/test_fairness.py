"""Comparisons are at the budget and with the settings that were asked for."""

import dataclasses
import sys

import jax
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core import platforms
from jaxmarl_ltl.learners import algorithms
from jaxmarl_ltl.learners.algorithms import ALGORITHMS
from jaxmarl_ltl.learners.counterfactual import Relabelling
from jaxmarl_ltl.learners.ppo.losses import Critic
from jaxmarl_ltl.learners.settings import BANDIT_SETTINGS, FlatSettings
from jaxmarl_ltl.runs import batches, driver, nashconv, saving
from jaxmarl_ltl.runs.saving import Observer, Recording
from jaxmarl_ltl.tasks.files import load_task
from jaxmarl_ltl.training import memory
from jaxmarl_ltl.training.loop import Trainer
from tests.own_games import Ladder


def planned(out, algorithm="ippo", seeds=1, **settings):
    task = load_task(Ladder(), None, {"formula": "F a_top"} | settings, algorithm)
    return driver.settle(
        driver.draft_run(task, algorithm, range(seeds), out, Recording(resume=True))
    )


@pytest.mark.long
def test_no_budget_depends_on_the_memory_the_seeds_or_the_network(monkeypatch, tmp_path):
    on_cpu = planned(tmp_path).env_steps
    monkeypatch.setattr(platforms, "on_accelerator", lambda: True)
    plans = []
    for size, settings in [(2**40, {}), (2**24, {}), (2**26, {"seeds": 3, "hidden": [128]})]:
        monkeypatch.setattr(memory, "device_bytes", lambda size=size: size)
        assert planned(tmp_path, **settings).env_steps == on_cpu
        plans.append(planned(tmp_path, steps=10**8, **settings))

    assert len({plan.batch_growth for plan in plans}) > 1
    [steps] = {n for plan in plans for n in (plan.env_steps, plan.learner.budget.steps)}
    assert steps == pytest.approx(10**8, rel=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("refused_by_compiler", [False, True])
def test_a_grown_batch_that_does_not_fit_is_halved(monkeypatch, tmp_path, refused_by_compiler):
    def as_on_a_tpu(members):
        if members.budget.num_envs > 128:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.")
        return Trainer(members)

    if refused_by_compiler:
        monkeypatch.setattr(saving, "Trainer", as_on_a_tpu)
    monkeypatch.setattr(platforms, "on_accelerator", lambda: True)
    monkeypatch.setattr(batches, "_LEAST_UPDATES", 2)
    monkeypatch.setattr(memory, "device_bytes", lambda: 2**40)
    monkeypatch.setattr(Trainer, "peak_bytes", property(lambda self: self.budget.num_envs * 2**33))
    settings = {"steps": 512, "rollout_steps": 1, "hidden": [2], "episodes": 10}
    plan = planned(tmp_path, **settings)

    driver.complete_runs([plan], Recording(), Observer())

    run = jl.load_run(tmp_path)
    assert (plan.batch_growth, run.plan.batch_growth, run.env_steps) == (2, 1, 512)
    assert planned(tmp_path, **settings).task == run.task


@pytest.mark.parametrize(
    ("trained", "attacker", "section"),
    [("ippo", "ippo_reg", "ppo"), ("iql", "pqn_vdn", "q"), ("ippo_reg", "ippo", "ppo")],
)
def test_a_named_attacker_has_its_own_defaults(trained, attacker, section):
    own, expected = (
        load_task(Ladder(), None, {"formula": "F a_top"}, a) for a in (trained, attacker)
    )
    search = nashconv.SearchSettings(attacker=attacker)
    found = nashconv.attacking_tasks(own, trained, search, {"gamma": 0.5})[attacker]
    assert found.learning[section] == dataclasses.replace(expected.learning[section], gamma=0.5)


@pytest.mark.parametrize(
    ("algorithm", "setting", "message"),
    [
        ("ippo", "kl_radius", "ippo never reads 'kl_radius'. Remove that setting, .* such as icpo"),
        ("iql", "cost_limit", "such as lagrangian_iql"),
        ("pqn_vdn", "q.target_rate", "never reads"),
        ("ippo", "profile_trial", "among contracts"),
        ("ippo", "novelty_share", "'novelty' is 0"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(algorithm, setting, message):
    with pytest.raises(jl.UserError, match=message):
        jl.train("coins", algorithm, **{setting: 0.5})


def test_a_reward_scalar_that_would_do_nothing_is_refused():
    with pytest.raises(jl.UserError, match="reward_scale"):
        jl.SpecPair("F a", 2.0, "a")


@pytest.mark.long
@pytest.mark.parametrize(
    "algorithm", [name for name, row in ALGORITHMS.items() if not (row.shield or row.handcrafted)]
)
def test_every_setting_that_is_accepted_is_read(algorithm, monkeypatch):
    def noting(owner, name):
        if sys._getframe(1).f_code is not FlatSettings.part.__code__:  # which only hands it on
            read.add(name)
        return object.__getattribute__(owner, name)

    row, read = ALGORITHMS[algorithm], {"representation", *BANDIT_SETTINGS}
    forms = [{"representation": form} for form in ("table", "network") if "nashq" in row.sections]
    task = {"formula": "F a_top", "safety": "G !clash", "novelty": 0.1}
    learners = [jl.make_learner(Ladder(), algorithm, **task, **form) for form in forms or [{}]]
    for kind in algorithms.SECTIONS.values():
        for owner in kind, *kind.part_types, Critic, Relabelling:
            monkeypatch.setattr(owner, "__getattribute__", noting, raising=False)
    for learner in map(dataclasses.replace, learners):
        jax.eval_shape(lambda key, own=learner: own.update(own.init(key)), jax.random.key(0))

    offered = {name for section in row.sections for name in algorithms.SECTIONS[section].names()}
    assert offered - row.ignores() <= read
    assert not row.ignores() & read


@pytest.mark.long
def test_a_purified_run_is_also_measured_without_it(tmp_path):
    pure, plain = (
        jl.train("stag_hunt", steps=8192, purify=x, out=tmp_path / str(x), hidden=[8], episodes=200)
        for x in (1, 0)
    )
    assert pure.evaluation.unpurified[0] == plain.evaluation.seeds[0] != pure.evaluation.seeds[0]
    assert not plain.evaluation.unpurified
