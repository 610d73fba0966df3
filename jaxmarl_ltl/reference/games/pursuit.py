"""Pursuit Evasion: a guard defends a goal area against one or two intruders."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmarl_ltl.reference.games.base import Result, ScalarGame
from jaxmarl_ltl.reference.games.gridworld import EAST, NORTH, SOUTH, WEST, Board, Cell, find

HEADINGS = (WEST, EAST, NORTH, SOUTH)  # by action
STAY = 4
NO_SLIP = -1


@dataclass
class World:
    cells: list[Cell]  # the guard's first
    ending: bool = False  # the next step terminates the episode
    collision_ever: bool = False
    step: int = 0


class Pursuit(ScalarGame[World]):
    idle_action = STAY

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        text = config.rows
        self.board = Board.of(text)
        self.walls = set(find(text, "#"))
        self.starts = [cell for i in range(config.num_agents) for cell in find(text, str(i))]
        self.goals = _goals(text)
        self.gaps = set(find(text, "=")) or _narrowest_row(text)
        self._scenery = [self.board.mask(self.walls), self.board.mask(self.goals)]

    def start(self, rng: random.Random) -> World:
        floor = [c for c in self.board.cells if c not in self.walls and c not in self.goals]
        return World(list(self.starts) or rng.sample(floor, self.config.num_agents))

    def draw(self, rng: random.Random) -> list[int]:
        slips = []
        for i, cell in enumerate(self.world.cells):
            chance = self.config.slip_intruder_prob if i else self.config.slip_guard_prob
            if rng.random() < chance:
                slips.append(rng.choice(list(self._exits(cell)) or [STAY]))
            else:
                slips.append(NO_SLIP)
        return slips

    def play(self, actions: list[int], noise: list[int]) -> Result:
        config, world = self.config, self.world
        world.cells = guard, *intruders = [
            self._exits(cell).get(action if slip == NO_SLIP else slip, cell)
            for cell, action, slip in zip(world.cells, actions, noise, strict=True)
        ]
        world.step += 1
        goal_reached = any(cell in self.goals for cell in intruders)
        collision = len(set(world.cells)) < len(world.cells)
        world.collision_ever |= collision
        timeout = world.step >= config.max_steps
        truths = {
            "goal_reached": goal_reached,
            "collision": collision,
            "collision_ever": world.collision_ever,
            "guard_intruder_collision": guard in intruders,
            "intruder_intruder_collision": collision and guard not in intruders,
            "intruder_in_gap": any(cell in self.gaps for cell in intruders),
            "timeout": timeout,
        }
        terminated = world.ending
        world.ending = (goal_reached and config.terminates_after_goal) or (
            collision and config.terminates_after_collision
        )
        atoms = {atom for atom, holds in truths.items() if holds}
        return Result(self._rewards(goal_reached), atoms, terminated, timeout and not terminated)

    def observe(self, player: int) -> np.ndarray:
        agents = [self.board.mask([cell]) for cell in self.world.cells]
        if self.config.observation == "relative":
            return np.stack([agents[player], *agents[:player], *agents[player + 1 :]])
        channels = np.stack(self._scenery + agents, axis=-1).astype(np.float32)
        return channels.ravel() if self.config.observation == "flat" else channels

    def _exits(self, cell: Cell) -> dict[int, Cell]:
        """Where each action leads that no wall or edge blocks."""
        around = self.board.neighbours[cell]
        return {
            action: around[way]
            for action, way in enumerate(HEADINGS)
            if way in around and around[way] not in self.walls
        }

    def _rewards(self, goal_reached: bool) -> list[float]:
        config, cells = self.config, self.world.cells
        guard, *intruders = cells
        rewards = [config.guard_collision_reward * intruders.count(guard)]
        if goal_reached and config.intruder_goal_reward:
            rewards[0] += config.guard_goal_reward
        return rewards + [
            config.intruder_goal_reward * (cell in self.goals)
            + config.intruder_collision_reward * (cells.count(cell) > 1)
            for cell in intruders
        ]


def _goals(text: Sequence[str]) -> set[Cell]:
    """A digit hides its cell's symbol, so a start between two goal cells of its row is one."""
    drawn = set(find(text, "g"))
    return drawn | {(x, y) for x, y in find(text, "012") if {(x - 1, y), (x + 1, y)} <= drawn}


def _narrowest_row(text: Sequence[str]) -> set[Cell]:
    """The open cells of the most-walled interior row that has any, the topmost on ties."""
    rows = [{(x, y) for x, c in enumerate(row) if c != "#"} for y, row in enumerate(text)]
    return min(filter(None, rows[1:-1]), key=len, default=set())
