import jax
import jax.numpy as jnp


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
