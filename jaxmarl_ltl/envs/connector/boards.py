"""The boards that an episode of Connector starts from, except for the random walks."""

import itertools
import math
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl._core.random import deal, uniforms
from jaxmarl_ltl.envs.grid.layouts import Layout

Ends = Int[Array, "2 agents"]
"""The cells of the heads, and those of the targets."""

Support = tuple[Int[np.ndarray, "outcomes 2 agents"], Float[np.ndarray, "outcomes"]]


class Boards(Protocol):
    """A distribution of heads and targets."""

    @property
    def bound(self) -> int:
        """At least the number of cases that `support` goes through."""

    def draw(self, key: PRNGKeyArray) -> Ends: ...

    def support(self) -> Support: ...


@dataclass(frozen=True)
class Reservation:
    """A map: `0` and `1` are heads, `x` and `y` their targets, and `+` is reserved for agent 0."""

    rows: str
    bound: int = 1

    @property
    def layout(self) -> Layout:
        return Layout.read(self.rows.split(), ".01xy+")

    @property
    def reserved(self) -> int:
        return self.layout.find("+").item()

    def draw(self, key: PRNGKeyArray) -> Ends:
        return jnp.asarray(self.support()[0][0])

    def support(self) -> Support:
        ends = np.concatenate([self.layout.find(symbol) for symbol in "01xy"])
        return ends.reshape(1, 2, 2), np.ones(1)


RESERVATIONS = {
    "reservation_priority_conflict": Reservation("..y.. ..... .0+x. ..1.. ....."),
    "reservation_conflict": Reservation("..y.. ..... .0+x. ..... ..1.."),
}


@dataclass(frozen=True)
class Uniform:
    """Heads and targets on any distinct cells, solvable or not."""

    cells: int
    agents: int

    @property
    def bound(self) -> int:
        return math.perm(self.cells, 2 * self.agents)

    def draw(self, key: PRNGKeyArray) -> Ends:
        dealt = deal(uniforms(key, (2 * self.agents,)), self.cells).reshape(2, -1)
        # The lookup changes nothing, but keeps XLA from dealing anew for every cell of a map.
        return lookup(np.arange(self.cells, dtype=np.int32), dealt)

    def support(self) -> Support:
        ends = np.array(list(itertools.permutations(range(self.cells), 2 * self.agents)), np.int32)
        return ends.reshape(-1, 2, self.agents), np.full(len(ends), 1 / len(ends))
