"""Splitting a batch for gradient steps, so that no sample leaves its device."""

from typing import Any

import jax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import as_rows, lookup
from jaxmarl_ltl._core.random import deal, uniforms


def as_streams(samples: Any, recurrent: bool) -> Any:
    """Of leading axes [steps, streams]. Without memory each step becomes a stream of its own, so
    that all can be shuffled. An environment's steps stay together, and so on one device."""
    if recurrent:
        return samples

    def by_environment(x: Array) -> Array:
        return as_rows(x).swapaxes(0, 1).reshape(1, len(x) * x.shape[1], *x.shape[2:])

    return jax.tree.map(by_environment, samples)


def minibatches(
    key: PRNGKeyArray, samples: Any, epochs: int, most: int
) -> Int[Array, "gradient_steps groups"]:
    """Every minibatch of every epoch, for `select`. An epoch has up to `most`, of equal size.

    Each group of neighbouring streams deals one to each minibatch, in an order of its own. Unlike
    one shuffle of everything, that needs no sort and moves nothing between devices.
    """
    size = jax.tree.leaves(samples)[0].shape[1]
    count = next(n for n in range(min(most, size), 0, -1) if size % n == 0)
    draws = uniforms(key, (epochs, count, size // count))
    hands = jax.vmap(jax.vmap(lambda draws: deal(draws, count), 1, 1))(draws)
    return jax.lax.collapse(hands, 0, 2)


def select(samples: Any, minibatch: Int[Array, "groups"]) -> Any:
    """One stream of each group."""

    def of(x: Array) -> Array:
        rows = as_rows(x)
        groups = rows.reshape(len(x), len(minibatch), x.shape[1] // len(minibatch), rows.shape[2])
        chosen = jax.vmap(jax.vmap(lookup), (0, None))(groups, minibatch)
        return chosen.reshape(*chosen.shape[:2], *x.shape[2:])

    return jax.tree.map(of, samples)
