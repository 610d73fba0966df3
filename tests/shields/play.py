import jax
import jax.numpy as jnp

KEY = jax.random.key(0)


def random_play(game, episodes=64, steps=120):
    """Every time step, by episode and step. The episodes take turns at the shield's profiles."""

    def step(carry, key):
        state, _ = carry
        act_key, step_key = jax.random.split(key)
        joint = jax.random.categorical(act_key, jnp.log(1.0 * game.joint_mask(state)))
        actions = jnp.stack(jnp.unravel_index(joint, [game.num_actions] * game.num_agents))
        state, timestep = game.step(step_key, state, actions)
        kept = {name: getattr(timestep, name) for name in ("violation", "fault", "done", "rewards")}
        return (state, None), kept | {"actions": actions, "state": state, "labels": timestep.labels}

    def episode(key, number):
        profile = number % game.shield.num_profiles if game.shield else None
        start_key, key = jax.random.split(key)
        start = game.start(start_key, profile), None
        return jax.lax.scan(step, start, jax.random.split(key, steps))[1]

    play = jax.jit(jax.vmap(episode))
    return jax.device_get(play(jax.random.split(KEY, episodes), jnp.arange(episodes)))
