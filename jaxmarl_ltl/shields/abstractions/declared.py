"""Arenas from a relation that is written out by hand."""

import itertools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from jaxmarl_ltl.shields.arena import Arena, padded

Key = tuple[int, ...]


def arena_of_relation(
    start: Key,
    successors: Callable[[Key, tuple[int, ...]], Iterable[Key]],
    label: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    agents: int,
    actions: int,
) -> Arena:
    """Every action is always offered, and play never ends. `label` reads the stacked keys."""
    keys, numbers = [start], {start: 0}

    def number(key: Key) -> int:
        if key not in numbers:
            numbers[key] = len(keys)
            keys.append(key)
        return numbers[key]

    joint = list(itertools.product(range(actions), repeat=agents))
    # `keys` grows while this goes through it.
    rows = [[sorted({number(k) for k in successors(key, a)}) for a in joint] for key in keys]
    stacked, ended = np.array(keys, np.uint32), np.zeros(len(keys), bool)
    return Arena(agents, actions, padded(rows), np.zeros(1, int), label(stacked), ended, stacked)
