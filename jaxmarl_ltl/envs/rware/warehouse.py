"""The floor plan of a warehouse."""

import numpy as np
from jaxtyping import Array, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.grid.geometry import NOWHERE, Grid
from jaxmarl_ltl.errors import UserError

_LONGEST_SIDE = 256


class Warehouse:
    """Blocks of bays, two cells wide, between highways.

    The middle block of the last row is left out. Its place is the queue to the two goals.
    """

    def __init__(self, shelf_rows: int, shelf_columns: int, column_height: int) -> None:
        height, width = (column_height + 1) * shelf_rows + 2, 3 * shelf_columns + 1
        if shelf_columns % 2 == 0:
            raise UserError(
                f"'shelf_columns' must be odd, not {shelf_columns}: the queue takes the middle one."
            )
        if max(height, width) > _LONGEST_SIDE:
            raise UserError(
                f"The warehouse would have {height:,} rows and {width:,} columns, and the limit is "
                f"{_LONGEST_SIDE}. Lower 'shelf_rows', 'column_height' or 'shelf_columns'."
            )
        if shelf_rows == shelf_columns == 1:
            raise UserError("The queue leaves no shelves. Raise 'shelf_rows' or 'shelf_columns'.")

        self.grid = Grid(height, width)
        self.x, self.y = x, y = self.grid.coordinates
        goal_columns = (x == width // 2 - 1) | (x == width // 2)
        self.is_goal = goal_columns & (y == height - 1)
        self.queue_zone = goal_columns & (y > height - column_height - 3)
        self.delivery_zone = self.queue_zone & (y >= height - 3)
        self.lanes = self.queue_zone & ~self.is_goal
        self.first_goal_column = x == width // 2 - 1
        aisles = (x % 3 == 0) | (y % (column_height + 1) == 0) | (y == height - 1)
        self.highway = aisles | self.queue_zone

        self.goals = np.flatnonzero(self.is_goal).astype(np.int32)
        self.bays = np.flatnonzero(~self.highway).astype(np.int32)
        self.blocks = self.grid.offset(np.tile([-1, 0, 1], 3), np.repeat([-1, 0, 1], 3))
        reached = self.grid.offset([0, 0, -1, 1], [-1, 1, 0, 0])
        self.neighbours = np.where(reached == NOWHERE, self.grid.offset([0], [0]), reached)

    def ahead(
        self, cells: Int[Array, "agents"], headings: Int[Array, "agents"]
    ) -> Int[Array, "agents"]:
        """The cells that robots face, or at the border their own."""
        return lookup(self.neighbours.ravel(), 4 * cells + headings)
