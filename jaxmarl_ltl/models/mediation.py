"""A mediator draws a joint action, and tells each seat its own part and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from jaxmarl_ltl._core.joint_actions import places

Integers = TypeVar("Integers", np.ndarray, Array)


@dataclass(frozen=True)
class Mediation:
    """The `followers` play what they are told. The `listeners` hear their parts together, as one
    signal, and are free. With neither, there is one signal and one draw, and nothing is mediated.
    """

    agents: int
    actions: int
    followers: Sequence[int]
    listeners: Sequence[int] = ()

    @property
    def signals(self) -> int:
        return self.actions ** len(self.listeners)

    def draws(self, parts: Integers) -> Integers:
        """From every agent's action, on the last axis, the number of the followers' joint one."""
        return parts[..., list(self.followers)] @ places(len(self.followers), self.actions)

    def chances(
        self, joint: Float[np.ndarray, "nodes joint_actions"]
    ) -> Float[np.ndarray, "nodes signals draws"]:
        """Without followers, `joint` has one certain draw."""
        if not self.followers:
            return joint[:, None]
        told = [1 + seat for seat in (*self.listeners, *self.followers)]
        cube = joint.reshape(len(joint), *[self.actions] * self.agents)
        cube = np.moveaxis(cube, told, range(1, 1 + len(told)))
        draws = self.actions ** len(self.followers)
        return cube.reshape(len(joint), self.signals, draws, -1).sum(axis=3)

    def hearing(self, chances: np.ndarray, acting: np.ndarray, nodes: int) -> csr_array:
        """From each node to its pairs with a signal, which are numbered node × signals + signal."""
        heard = np.zeros((nodes, self.signals))
        heard[:, 0] = 1
        heard[acting] = chances.sum(axis=2) / chances.sum(axis=(1, 2))[:, None]
        pairs = np.flatnonzero(heard)
        return csr_array(
            (heard.ravel()[pairs], (pairs // self.signals, pairs)), (nodes, heard.size)
        )
