"""The map of Pursuit Evasion."""

from collections.abc import Sequence

import numpy as np

from jaxmarl_ltl.envs.grid.geometry import NOWHERE
from jaxmarl_ltl.envs.grid.layouts import Layout, check_seats
from jaxmarl_ltl.errors import UserError

LEFT, RIGHT, UP, DOWN, STAY = range(5)


class Arena:
    """`#` wall, `.` floor, `=` gap, `g` goal, and a digit for each player's start.

    A start between two goal cells of its row is a goal cell. Without digits, players start
    anywhere off the walls and goals. Without `=`, the gaps are the open cells of the most-walled
    interior row that has any, the topmost on ties.
    """

    def __init__(self, rows: Sequence[str], players: int) -> None:
        layout = Layout.read(rows, "#.=g012")
        self.grid, self.walls = layout.grid, layout.has("#")

        marked = np.append(layout.has("g"), False)  # so that `NOWHERE` is no goal
        flanked = marked[self.grid.offset([-1, 1], [0, 0])].all(axis=1)
        self.goals = layout.has("g") | (layout.has("012") & flanked)
        self.gaps = layout.has("=") if layout.has("=").any() else self._narrowest_row()

        self.open_cells = np.flatnonzero(~self.walls & ~self.goals).astype(np.int32)
        self.starts = _starts(layout, players) if layout.has("012").any() else None
        if self.starts is None:
            check_seats(players, len(self.open_cells))

        reached = self.grid.offset([-1, 1, 0, 0, 0], [0, 0, -1, 1, 0])
        blocked = (reached == NOWHERE) | self.walls[reached]
        self.moves = np.where(blocked, reached[:, STAY:], reached)  # by cell and action
        self.ways_out = ~blocked[:, :STAY]

    def _narrowest_row(self) -> np.ndarray:
        walls = self.walls.reshape(self.grid.rows, -1)
        rows = [y for y in range(1, self.grid.rows - 1) if not walls[y].all()]
        narrowest = max(rows, key=lambda y: walls[y].sum(), default=NOWHERE)
        return ~self.walls & (self.grid.coordinates[1] == narrowest)


def _starts(layout: Layout, players: int) -> np.ndarray:
    starts = [layout.find(str(player)) for player in range(players)]
    for player, cells in enumerate(starts):
        if len(cells) != 1:
            raise UserError(
                f"The layout has {len(cells)} starts '{player}'. Mark one for each of the "
                f"{players} agents, or none at all for random starts."
            )
    return np.concatenate(starts)
