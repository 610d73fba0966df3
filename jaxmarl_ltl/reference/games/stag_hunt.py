"""Stag Hunt, a repeated matrix game."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmarl_ltl.reference.games.base import Result, ScalarGame

CHOICES = ("hare", "stag")  # by action


@dataclass
class World:
    choices: list[str]  # of the latest round; none before the first
    step: int = 0


class StagHunt(ScalarGame[World]):
    def start(self, rng: random.Random) -> World:
        return World([])

    def draw(self, rng: random.Random) -> int:
        return 0

    def play(self, actions: list[int], noise: Any) -> Result:
        config, world = self.config, self.world
        world.choices = first, second = ["stag" if action == 1 else "hare" for action in actions]
        world.step += 1
        stag_payoff = config.stag_payoff if first == second else config.stag_fail_payoff
        rewards = [stag_payoff if c == "stag" else config.hare_payoff for c in world.choices]
        atoms = {f"player_0_{first}", f"player_1_{second}"}
        atoms |= {"mirrored", f"both_{first}"} if first == second else {"unmirrored"}
        return Result(rewards, atoms, False, world.step >= config.max_moves)

    def observe(self, player: int) -> np.ndarray:
        first, second = self.world.choices or (None, None)
        bits = [choice == option for choice in (first, second) for option in CHOICES]
        seen = np.array([*bits, first != second], np.uint8)
        return seen if self.config.observation == "flat" else seen.reshape(1, 1, 5)
