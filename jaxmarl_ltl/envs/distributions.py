"""Chance declared once. Both a sampler and the list of all outcomes follow from it.

Any tree of distributions is one too: its parts are independent, and its other leaves certain.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxmarl_ltl.errors import UserError

MOST_OUTCOMES = 2**22


class Distribution(ABC):
    """An array of independent draws, each among the same number of options."""

    @abstractmethod
    def table(self) -> Float[Array, "*shape options"]:
        """Each draw's probabilities."""

    @abstractmethod
    def outcome(self, options: Int[Array, "*shape"]) -> Any:
        """What is drawn when those options come up."""


@dataclass(frozen=True, eq=False)
class Bernoulli(Distribution):
    """True with probability `p`, which is broadcast to `shape`."""

    p: ArrayLike
    shape: tuple[int, ...] | None = None

    def table(self) -> Float[Array, "*shape 2"]:
        both = jnp.stack([jnp.asarray(x, jnp.float32) for x in (1 - self.p, self.p)], axis=-1)
        return _broadcast(both, self.shape)

    def outcome(self, options: Int[Array, "*shape"]) -> Array:
        return options == 1


@dataclass(frozen=True, eq=False)
class Categorical(Distribution):
    """An index into the last axis of `probabilities`, whose other axes are broadcast to `shape`.

    With `values`, an array or a tree of stacked arrays, it is the value at that index.
    """

    probabilities: Any
    shape: tuple[int, ...] | None = None
    values: Any = None

    def table(self) -> Float[Array, "*shape options"]:
        return _broadcast(jnp.asarray(self.probabilities, jnp.float32), self.shape)

    def outcome(self, options: Int[Array, "*shape"]) -> Any:
        if self.values is None:
            return options
        values = jnp.asarray(self.values) if isinstance(self.values, list) else self.values
        count = self.table().shape[-1]
        if any(np.shape(leaf)[:1] != (count,) for leaf in jax.tree.leaves(values)):
            raise UserError(f"A Categorical with {count} probabilities needs {count} values.")
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[options], values)


def sample(key: PRNGKeyArray, tree: Any) -> Any:
    tables = [part.table() for part in _distributions(tree)]
    keys = jax.random.split(key, len(tables)) if len(tables) > 1 else [key]

    def draw(key: PRNGKeyArray, table: Array) -> Array:
        so_far = table.cumsum(axis=-1)
        share = so_far[..., :-1] / so_far[..., -1:]  # exactly 1 before impossible last options
        return (share <= jax.random.uniform(key, table.shape[:-1])[..., None]).sum(axis=-1)

    return _outcome(tree, list(map(draw, keys, tables)))


def support(tree: Any) -> tuple[Any, Float[Array, "outcomes"]]:
    """Every outcome, stacked, with its probability."""
    tables = [part.table() for part in _distributions(tree)]
    sizes = [table.shape[-1] for table in tables for _ in range(math.prod(table.shape[:-1]))]
    if (count := math.prod(sizes)) > MOST_OUTCOMES:
        raise UserError(
            f"{len(sizes):,} independent draws have over {MOST_OUTCOMES:,} outcomes together, too "
            "many to list. Measure it by simulation, with `evaluate`."
        )

    def one(row: Int[Array, "draws"]) -> tuple[Any, Array]:
        options, probability = [], jnp.float32(1)
        for table in tables:
            own, row = jnp.split(row, [math.prod(table.shape[:-1])])
            options.append(own.reshape(table.shape[:-1]))
            probability *= jnp.take_along_axis(table, options[-1][..., None], axis=-1).prod()
        return _outcome(tree, options), probability

    rows, stride = np.zeros((count, len(sizes)), np.int32), count
    for column, size in zip(rows.T, sizes, strict=True):
        stride //= size
        column[:] = np.arange(count) // stride % size
    return jax.vmap(one)(jnp.asarray(rows))


def _distributions(tree: Any) -> list[Distribution]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Distribution)]


def _outcome(tree: Any, options: list[Array]) -> Any:
    drawn = iter(options)

    def settle(leaf: Any) -> Any:
        if isinstance(leaf, Distribution):
            return leaf.outcome(next(drawn))
        return jnp.asarray(leaf, jnp.result_type(leaf))  # a Python number would be weakly typed

    return jax.tree.map(settle, tree)


def _broadcast(table: Array, shape: tuple[int, ...] | None) -> Array:
    if not table.ndim:
        raise UserError("A Categorical needs a probability for each option, not one number.")
    if shape is None:
        return table
    return jnp.broadcast_to(table, (*np.atleast_1d(shape).astype(int), table.shape[-1]))
