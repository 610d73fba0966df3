"""Problems small enough to solve by hand, and short ways to train on them."""

import dataclasses

import jax
import jax.numpy as jnp

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.platforms import fetch
from jaxmarl_ltl.envs.stag_hunt import StagHunt
from jaxmarl_ltl.training.loop import Seeds, Trainer

KEY = jax.random.key(0)
NATIVE = jl.GameOptions(reward_mode="handcrafted", clock=False)


class HareOnly(StagHunt):
    def action_mask(self, state):
        return jnp.array([[True, False]] * 2)


class Pennies(StagHunt):
    """Zero-sum. In the one equilibrium both play action 0 with chance 1/4, and it pays 3/4."""

    def transition(self, state, actions, noise):
        state, outcome = super().transition(state, actions, noise)
        paid = jnp.array([[3.0, 0.0], [0.0, 1.0]])[actions[0], actions[1]]
        return state, dataclasses.replace(outcome, rewards=jnp.stack([paid, -paid]))


class Cue(StagHunt):
    """Only the first observation shows which action the last step pays for."""

    def reset(self, key):
        cue = jax.random.bernoulli(key).astype(jnp.int32)
        return dataclasses.replace(super().reset(key), choices=jnp.full(2, cue))

    def transition(self, state, actions, noise):
        after, outcome = super().transition(state, actions, noise)
        rewards = 1.0 * outcome.done * (actions == state.choices)
        after = dataclasses.replace(after, choices=state.choices)
        return after, dataclasses.replace(outcome, rewards=rewards)

    def observe(self, state):
        return super().observe(state) * (state.step == 0)


class Endless(jl.Game):
    """Treats the horizon as an interruption, as a safety task does."""

    bootstraps = True


def specs(formula="both_hare"):
    return [jl.SpecPair(formula, agent_id=agent) for agent in ("player_0", "player_1")]


def trained(learner, trainable=None, key=KEY):
    """The first state, the last, and every update's metrics."""

    def run(key):
        start, updates = learner.init(key), learner.budget.updates
        return start, *jax.lax.scan(
            lambda s, _: learner.update(s, trainable), start, length=updates
        )

    return jax.jit(run)(key)


def train_seeds(learner, seeds):
    """The last state, and the curve."""
    trainer, curve = Trainer(Seeds(learner, seeds)), []
    for progress, _, point in trainer.run(trainer.start()):  # noqa: B007
        curve += [point] if point else []
    return fetch(progress.state), curve


def late_return(metrics):
    return metrics.totals.returns[-5:].sum(axis=0) / metrics.totals.episodes[-5:].sum()


def state_at(game, step=0, monitors=(0, 0), choices=(-1, -1)):
    start, _ = game.reset(KEY)
    env = dataclasses.replace(start.env, step=jnp.int32(step), choices=jnp.array(choices))
    return dataclasses.replace(start, env=env, step=jnp.int32(step), monitors=jnp.array(monitors))


def outputs(learner, team, params, **where):
    """What a team of networks says of a Stag Hunt state, with a blank memory."""

    @jax.jit
    def read(params):
        obs = learner.game.observe(state_at(learner.game, **where))
        inputs = learner.values.inputs(obs) if isinstance(learner, jl.IQL) else obs
        return team.apply(params, team.blank_memory(), inputs)[0]

    return read(params)


def differs(a, b):
    return any(jax.tree.leaves(jax.tree.map(lambda x, y: bool((x != y).any()), a, b)))


def agent_differs(a, b, agent):
    return differs(take(a, agent), take(b, agent))
