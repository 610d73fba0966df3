"""Similar runs are lowered to the same programs, and so they find them in the cache."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.executables import Executable, as_argument, inlined
from jaxmarl_ltl.evaluation.play import prepare_play
from jaxmarl_ltl.training.loop import Seeds, Trainer
from tests.own_games import Ladder


@pytest.fixture
def lowered(monkeypatch):
    """Gives the texts of the programs that a function makes, without compiling them."""

    def of(function, *arguments):
        texts = []
        with monkeypatch.context() as patch:
            patch.setattr(jax.stages.Lowered, "compile", lambda own: texts.append(own.as_text()))
            patch.setattr("jaxmarl_ltl._core.executables._EXECUTABLES", {})
            for program in function(*arguments):
                _ = program.compiled
        return sorted(texts)

    return of


def test_a_table_is_an_argument_through_loops_and_batches_and_other_constants_are_not(lowered):
    def summing(table, offsets):
        table, offsets = as_argument(np.int32(table)), jnp.array(offsets)
        entry = inlined(lambda i: table[i] + offsets[i])

        def total(indices):
            return jax.lax.fori_loop(0, 3, lambda _, x: x + jax.vmap(entry)(indices).sum(), 0)

        return [Executable(jax.jit(total).trace(np.arange(2)))]

    assert summing([1, 2], [10, 20])[0](np.array([1, 1])) == 3 * 2 * 22
    usual = lowered(summing, [1, 2], [10, 20])
    assert lowered(summing, [5, 7], [10, 20]) == usual != lowered(summing, [1, 2], [10, 30])


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ippo", {}),
        pytest.param("ippo", {"reward_mode": "progress", "novelty": 1}, marks=pytest.mark.long),
        pytest.param("iql", {"replay_steps": 512}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_another_formula_budget_and_number_of_seeds_need_no_other_program(
    lowered, algorithm, settings
):
    def programs(formula, steps, seeds):
        given = {"formula": formula, "steps": steps, "hidden": [], "guidance": "off"} | settings
        learner = jl.make_learner(Ladder(), algorithm, **given)
        trainer = Trainer(Seeds(learner, seeds))
        params = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), trainer.shapes.state.params)
        profile = [learner.policy(params, agent) for agent in (0, 1)]
        play = prepare_play(learner.game, profile, jax.random.key(0))
        return trainer._chunk, trainer.starter, play.program

    first = lowered(programs, "!clash U a_top", 50_000, [0])

    assert len(first) == 3
    assert lowered(programs, "F (b_top & X F b_top)", 123_456, [4, 5, 6]) == first


@pytest.mark.long
def test_a_shared_program_trains_for_its_own_formula_and_budget():
    """The second finds the first's program in the cache on disk. A plain `jit` has its tables as
    constants, and so shares nothing."""
    settings = {"hidden": [], "num_envs": 8, "rollout_steps": 4, "guidance": "off"}
    found = []
    for formula, steps in ("!clash U a_top", 32 * 50), ("!(!clash U a_top)", 32 * 6):
        learner = jl.make_learner(Ladder(), formula=formula, steps=steps, **settings)
        trainer = Trainer(Seeds(learner, [0]))
        state, update = take(jax.device_get(trainer.start().state), 0), jax.jit(learner.update)
        for _ in range(5):
            state, _ = update(state)

        found.append(take(trainer.advance(trainer.start(), 5)[0].state.params, 0))

        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found[-1], state.params)
    assert not np.allclose(*(jax.tree.leaves(own)[0] for own in found), atol=1e-3)


def test_a_shared_program_gives_a_formula_and_its_negation_opposite_verdicts():
    def successes(formula):
        game, profile = jl.make(Ladder(), formula=formula), [jl.uniform_policy()] * 2
        return jl.evaluate_policies(game, [profile], episodes=300)[0].successes[0]

    first, negated, again = map(
        successes, ["!clash U a_top", "!(!clash U a_top)", "!clash U a_top"]
    )

    assert first == again == 300 - negated != negated
