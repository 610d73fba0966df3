"""The map of Pressure Plate."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.grid.geometry import NOWHERE
from jaxmarl_ltl.envs.grid.layouts import Layout
from jaxmarl_ltl.envs.pressure_plate.state import RUNNER

UP, DOWN, LEFT, RIGHT, STAY = range(5)

_STARTS, _PLATES, _DOORS = "012345", "abcde", "ABCDE"


class Rooms:
    """`#` wall, `.` floor, `$` goal, a digit for each start, `a` the plate of door `A`, and so on.

    Each door lies in a row of its own, and door `A` is the lowest.
    """

    def __init__(self, rows: Sequence[str], agents: int) -> None:
        starts, plates, doors = _STARTS[:agents], _PLATES[: agents - 1], _DOORS[: agents - 1]
        layout = Layout.read(rows, "#.$" + starts + plates + doors)
        self.grid, self.walls = layout.grid, layout.has("#")
        self.goal = layout.find("$").item()
        self.starts = np.concatenate([layout.find(start) for start in starts])
        self.plates = np.concatenate([layout.find(plate) for plate in plates])

        # By cell and door.
        self.in_door = np.stack([layout.has(door) for door in doors], axis=1)
        y = self.grid.coordinates[1]
        door_rows = y[self.in_door.argmax(axis=0)]
        self.before_door, self.after_door = y[:, None] > door_rows, y[:, None] < door_rows

        # By cell and action. An action that points at a wall or off the map aims at no door.
        aims = self.grid.offset([0, 0, -1, 1, 0], [-1, 1, 0, 0, 0])
        possible = (aims != NOWHERE) & ~self.walls[aims]
        self.moves = np.where(possible, aims, aims[:, STAY:])
        self.aims_at_door = possible[..., None] & self.in_door[aims]

    def open_doors(self, cells: Int[Array, "agents"]) -> Bool[Array, "doors"]:
        return cells[:RUNNER] == self.plates

    def goal_achieved(self, cells: Int[Array, "agents"]) -> Bool[Array, ""]:
        return (cells == self.goal).any()

    def rewards(self, cells: Int[Array, "agents"]) -> Float[Array, "agents"]:
        """In its own room, an agent pays for its distance to its plate or the goal."""
        x, y = self.grid.coordinates
        agents, destinations = np.arange(len(self.starts)), np.array([*self.plates, self.goal])
        distances = abs(x[:, None] - x[destinations]) + abs(y[:, None] - y[destinations])
        room = (~self.before_door).sum(axis=1, keepdims=True)
        table = np.where(room == agents, -distances / 10, room - agents[RUNNER])
        return lookup(table.astype(np.float32).ravel(), len(agents) * cells + agents)
