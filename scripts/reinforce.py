"""REINFORCE as a learner of one's own. Kill it and start it again, and it resumes.

python scripts/reinforce.py
"""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import tyro

import jaxmarl_ltl as jl


@dataclass(frozen=True, kw_only=True)
class Settings(jl.LearnerSettings):
    learning_rate: float = 0.02


class Actor(nn.Module):
    @nn.compact
    def __call__(self, obs, mask):
        logits = nn.Dense(len(mask))(nn.tanh(nn.Dense(32)(obs.vector())))
        return nn.softmax(jnp.where(mask, logits, -1e9))


def sample(params, memory, obs, mask, key):
    return jax.random.categorical(key, jnp.log(Actor().apply(params, obs, mask))), memory


@dataclass(frozen=True)
class Reinforce(jl.Learner):
    settings: Settings

    def initialise(self, key):
        game, (start_key, network_key, key) = self.game, jax.random.split(key, 3)
        start, keys = game.start(start_key), jax.random.split(network_key, game.num_agents)
        params = jax.vmap(Actor().init)(keys, game.observe(start), game.action_mask(start))
        return self.new_state(key, params, optax.adam(self.settings.learning_rate).init(params))

    def learn(self, state, trainable):
        def act(memory, now, key):
            return self.act(state.params, now, key)[0], memory, None

        def to_go(later, step):
            return (step[0] + later * ~step[1][:, None],) * 2

        episodes, window, totals = self.collect(state, act, state.update_keys(1)[0])
        steps = window.result.rewards, window.result.done
        returns = jax.lax.scan(to_go, 0 * steps[0][0], steps, reverse=True)[1]

        def loss(params):
            everyone = jax.vmap(Actor().apply)
            chances = jax.vmap(jax.vmap(lambda *x: everyone(params, *x)))(window.obs, window.mask)
            taken = jnp.take_along_axis(chances, window.actions[..., None], -1)[..., 0]
            return -(jnp.log(taken) * (returns - returns.mean(axis=(0, 1))) * trainable).mean()

        value, grads = jax.value_and_grad(loss)(state.params)
        moves, optimiser = optax.adam(self.settings.learning_rate).update(grads, state.optimiser)
        params = optax.apply_updates(state.params, moves)
        state = state.replace(params=params, optimiser=optimiser, episodes=episodes)
        return state, jl.Metrics(totals, {"loss": value})

    def make_policy(self, params, agent):
        own = jax.tree.map(lambda x: x[agent], params)
        return jl.Policy(sample, own, distribution=Actor().apply)


def main(out: str = "exports/reinforce", steps: int = 400_000) -> None:
    how = {"steps": steps, "checkpoint_steps": steps // 4, "resume": True}
    run = jl.train("stag_hunt", Reinforce, out=out, **how)
    print(f"satisfaction {run.evaluation.seeds[0].satisfaction}; see {jl.write_report([out])}")


if __name__ == "__main__":
    tyro.cli(main)
