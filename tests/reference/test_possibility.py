import dataclasses

import jax
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.reference import make_reference

OURS = jl.make_env("pursuit", num_agents=2, max_steps=12)
START = OURS.reset(jax.random.key(0))


def to_state(theirs):
    world = theirs.world
    cells = [row * 9 + column for column, row in world.cells]
    return dataclasses.replace(
        START,
        cells=jax.numpy.array(cells),
        ending=world.ending,
        collision_ever=world.collision_ever,
    )


def their_code(**changes):
    return make_reference(dataclasses.replace(OURS, **changes))


@pytest.mark.parametrize("changes", [{}, {"slip_guard_prob": 0.9}, {"slip_intruder_prob": 0}])
def test_other_chances_are_still_possible(changes, capsys):
    assert jl.compare(OURS, their_code(**changes), to_state, steps=400) is None
    assert "label, reward and ending was possible, in 400 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours", "theirs", "kind"),
    [
        ({"slip_guard_prob": 0}, {}, "transition"),
        ({}, {"max_steps": 11}, "label"),  # `timeout` comes early
        ({"max_steps": 100}, {"max_steps": 100, "intruder_goal_reward": 1}, "reward"),
    ],
)
def test_the_first_impossible_step_is_named(ours, theirs, kind, capsys):
    found = jl.compare(dataclasses.replace(OURS, **ours), their_code(**theirs), to_state)
    assert found.kind == kind
    assert capsys.readouterr().out.startswith(f"Impossible {kind} in episode {found.episode}, step")


def test_a_labeller_may_tell_some_atoms_alone():
    found = jl.compare(OURS, their_code(max_steps=3), to_state, lambda _: {"collision": False})
    assert (found.kind, found.step, found.observed) == ("ending", 3, "truncated")


def test_a_wrong_mapping_shows_at_the_start():
    def swapped(theirs):
        return dataclasses.replace(START, cells=to_state(theirs).cells[::-1])

    found = jl.compare(OURS, their_code(), swapped)
    assert (found.kind, found.episode, found.step) == ("start", 0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("coins", their_code(), to_state), "cannot be enumerated"),
        (("pursuit/classic_3", their_code(), to_state), "2 agents, and the other 3"),
        ((OURS, their_code(), lambda _: {"cells": 0}), "must give a PursuitState"),
        ((OURS, their_code(), to_state, lambda _: {"colision"}), "Did you mean 'collision'"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(jl.UserError, match=message):
        jl.compare(*arguments)
