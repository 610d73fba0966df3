"""Leaving out the entries of a view that never change.

To a dense layer a constant is only another bias. Where a map is fixed, most entries of a grid are
constant, and reading them would take most of the time of an update.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jaxmarl_ltl._core.spaces import Box
from jaxmarl_ltl.games.timestep import Observation, Playable


@dataclass(frozen=True)
class VaryingEntries:
    """The `entries` that can change, for each part of a view whose parts have these `shapes`.

    A view of other shapes, such as the global state, is read whole.
    """

    shapes: tuple[tuple[int, ...], ...] = ()
    entries: tuple[tuple[int, ...] | None, ...] = ()  # None for a part without constants

    @classmethod
    def of(cls, game: Playable) -> "VaryingEntries":
        """An entry is constant if its space gives it bounds of its own, and those are equal."""
        boxes = jax.tree.leaves(game.env.observation_space)
        entries = tuple(map(_varying_in, boxes))
        if not any(entries):
            return cls()
        shapes = tuple(box.shape for box in boxes)
        whole = jax.eval_shape(lambda key: game.global_state(game.start(key)), jax.random.key(0))
        return cls() if _shapes(whole) == shapes else cls(shapes, entries)

    def view_of(self, obs: Observation) -> PyTree[Array]:
        """The view, in which a part that has constants has become a vector of its other entries."""
        if _shapes(obs) != self.shapes:
            return obs.view
        (parts, structure), batch = jax.tree.flatten(obs.view), obs.clock.shape[:-1]
        kept = [
            part.reshape(*batch, -1).take(np.array(own), axis=-1, mode="clip") if own else part
            for part, own in zip(parts, self.entries, strict=True)
        ]
        return jax.tree.unflatten(structure, kept)

    def is_read(self, obs: Observation) -> Bool[np.ndarray, "entries"]:
        """For each entry of the flattened view, whether `view_of` keeps it."""
        sizes = [math.prod(shape) for shape in _shapes(obs)]
        entries = self.entries if _shapes(obs) == self.shapes else [None] * len(sizes)
        pairs = zip(sizes, entries, strict=True)
        return np.hstack([np.isin(range(size), own or range(size)) for size, own in pairs])


def _varying_in(box: Box) -> tuple[int, ...] | None:
    """The numbers of the entries that can change, or None if all can or none can."""
    differ = np.not_equal(box.low, box.high)
    return tuple(np.flatnonzero(differ).tolist()) if differ.any() and not differ.all() else None


def _shapes(obs: Observation) -> tuple[tuple[int, ...], ...]:
    return tuple(part.shape[obs.clock.ndim - 1 :] for part in jax.tree.leaves(obs.view))
