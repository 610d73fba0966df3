"""A learner of your own under a contract shield, written on public names alone.

python scripts/masked_learner.py --task flatland --profile 1

It is REINFORCE with a linear policy for each agent. All that it does for safety is to keep to
`ts.mask`, and to watch `ts.fault`.
"""

import jax
import jax.numpy as jnp
import optax
import tyro

import jaxmarl_ltl as jl

ENVS, STEPS, GAMMA = 128, 32, 0.95


def log_policy(weights, obs, mask):
    logits = jnp.einsum("...af,afu->...au", obs, weights[:, 1:]) + weights[:, 0]
    return jax.nn.log_softmax(jnp.where(mask, logits, -1e9))


def rollout(game, profile, weights, key):
    def step(carry, key):
        (state, ts), (act_key, step_key) = carry, jax.random.split(key)
        actions = jax.random.categorical(act_key, log_policy(weights, ts.obs.vector(), ts.mask))
        state, after = game.step(step_key, state, actions)
        return (state, after), (ts.obs.vector(), ts.mask, actions, after)

    keys = jax.random.split(key, STEPS + 1)
    return jax.lax.scan(step, game.reset(keys[0], profile), keys[1:])[1]


def loss(weights, obs, mask, actions, ts):
    def earlier(later, step):
        rewards, done = step
        returns = rewards.sum(axis=-1) + GAMMA * later * ~done
        return returns, returns

    returns = jax.lax.scan(earlier, jnp.zeros(ENVS), (ts.rewards, ts.done), reverse=True)[1]
    chosen = jnp.take_along_axis(log_policy(weights, obs, mask), actions[..., None], axis=-1)
    return -(chosen.sum(axis=(2, 3)) * (returns - returns.mean(axis=1, keepdims=True))).mean()


def main(task: str = "flatland", profile: int = 1, updates: int = 100, shield: bool = True) -> None:
    """With --no-shield, the same learner shows what the masks prevent."""
    game, optimiser = jl.make(task, shield="contract" if shield else None), optax.adam(0.05)
    profile = profile if shield else None

    def update(carry, key):
        weights, moments = carry
        play = jax.vmap(lambda key: rollout(game, profile, weights, key), out_axes=1)
        *seen, ts = play(jax.random.split(key, ENVS))
        change, moments = optimiser.update(jax.grad(loss)(weights, *seen, ts), moments)
        figures = ts.rewards.sum(axis=-1).mean(), ts.violation.sum(), ts.fault.sum()
        return (weights + change, moments), figures

    features = game.reset(jax.random.key(0))[1].obs.vector().shape[-1]
    weights = jnp.zeros((game.num_agents, 1 + features, game.num_actions))
    keys = jax.random.split(jax.random.key(0), updates)
    _, (rewards, violations, faults) = jax.lax.scan(
        update, (weights, optimiser.init(weights)), keys
    )
    print(f"Team reward per step: {rewards[0]:.3f} at first, {rewards[-1]:.3f} at the end.")
    steps = updates * ENVS * STEPS
    print(f"{violations.sum()} violations and {faults.sum()} faults in {steps:,} steps.")


if __name__ == "__main__":
    tyro.cli(main)
