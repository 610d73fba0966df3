"""Coins with an atom and a shaping of one's own: meet the partner within 25 steps."""

import jax.numpy as jnp

import jaxmarl_ltl as jl

COLUMNS = jl.make_env("coins").grid.columns


def gap(state):
    return sum(jnp.abs(first - second) for first, second in jnp.divmod(state.cells, COLUMNS))


def near(before, actions, after):
    return {"near": gap(after) <= 1}


parts = {"labeller": near, "shaping": lambda before, _, after: 0.05 * (gap(before) - gap(after))}
if __name__ == "__main__":
    print(jl.train("coins", formula="F near", max_cycles=25, **parts).evaluation.summary())
