"""A gridworld of one's own, with a key, a door, lava and moves that can fail."""

from dataclasses import dataclass

from jaxmarl_ltl import grid


@dataclass(frozen=True)
class KeyDoor(grid.Gridworld):
    layout: tuple[str, ...] = ("0..#G", "1L.D.", "2.K#G")
    stall: float = 0.1
    max_cycles: int = 20

    tiles = {"L": "lava", "G": "goal", "K": "key", "D": "door"}  # noqa: RUF012
    slips = (grid.Direction.DOWN,)

    def first_memory(self):
        return False  # whether the key has been found

    def remember(self, state):
        return state.memory | self.on("K", state).any()

    def blocked(self, state):
        return self.plan.has("D") & ~state.memory

    def frozen(self, state):
        return self.on("G", state)

    def label(self, before, after):
        return {"has_key": after.memory, "crash": grid.sharing(after.cells).any()}

    def rewards(self, before, after):
        return self.on("G", after) & ~self.on("G", before)

    def finished(self, state):
        return self.on("G", state).all()
