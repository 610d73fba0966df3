import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.executables import Executable
from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl.shields import ShieldSettings
from jaxmarl_ltl.shields.team_models import team_models_of


def true_atoms(env, labels):
    return {atom for atom, value in zip(env.atoms, labels.tolist(), strict=True) if value}


def play(game, actions, seed=0):
    """The stacked time steps of one auto-resetting episode stream."""

    def run(key, actions):
        keys = jax.random.split(key, len(actions) + 1)
        start, _ = game.reset(keys[0])
        return jax.lax.scan(lambda s, x: game.step(x[0], s, x[1]), start, (keys[1:], actions))[1]

    return jax.device_get(jax.jit(run)(jax.random.key(seed), jnp.array(actions)))


def rounds(text):
    """Stag Hunt joint actions: H and S for agreement, U for Stag against Hare."""
    return [{"H": [0, 0], "S": [1, 1], "U": [1, 0]}[letter] for letter in text]


def verdicts(task, trace):
    """What the task's automata say of a trace of true atoms."""
    return [automaton.accepts(trace) for automaton in jl.make(task).automata]


def shaped(task, trace, native=0.0):
    """The task's handcrafted rewards, by step and agent, along a trace that ends an episode."""
    game = jl.make(task, reward_mode="handcrafted")
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(game.reset, jax.random.key(0))[0])
    state, follow, rewards = dataclasses.replace(state, env=None), jax.jit(game.follow), []
    for t, atoms in enumerate(trace, start=1):
        labels = np.array([atom in atoms for atom in game.env.atoms])
        outcome = jl.Outcome(np.full(game.num_agents, native), labels, False, t == len(trace))
        state, outcome = follow(state, None, outcome)
        rewards.append(outcome.rewards.tolist())
    return rewards


def default_model(env):
    """By way of the shields' cache, so that each process enumerates it once."""
    return team_models_of(env, ShieldSettings("joint"))[0].model


@contextlib.contextmanager
def programs_made():
    """The names of the `Executable`s that are made inside, each of which is one compilation."""
    names, make = [], Executable.__init__

    def recording(self, traced, **how):
        names.append(traced.fun_name)
        make(self, traced, **how)

    with mock.patch.object(Executable, "__init__", recording):
        yield names


def waits(function, *arguments):
    """The branches and the loops of unknown length that an accelerator would get."""

    def of(program):
        for equation in program.eqns:
            yield from {equation.primitive.name} & {"cond", "while"}
            for inner in jaxprs_in_params(equation.params):
                yield from of(inner)

    with tracing_for("gpu"):
        return list(of(jax.make_jaxpr(function)(*arguments).jaxpr))
