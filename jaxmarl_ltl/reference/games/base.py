"""What the scalar games have in common: PettingZoo's interface around rules that take noise."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from jaxmarl_ltl.adapters.pettingzoo import SimultaneousEnv
from jaxmarl_ltl.errors import UserError

World = TypeVar("World")


class Result(NamedTuple):
    rewards: list[float]
    atoms: set[str]  # the true ones
    terminated: bool
    truncated: bool


class ScalarGame(SimultaneousEnv, ABC, Generic[World]):
    """A game in plain Python, whose whole situation is the dataclass `world`.

    `config` is the fast environment. It supplies parameters, the text of the map and the spaces,
    and none of its rules are called.
    """

    idle_action = 0
    world: World

    def __init__(self, config: Any) -> None:
        if config.observation == "rgb":
            raise UserError("The reference games draw no pixels. Choose another 'observation'.")
        super().__init__(config, config.observation_space, self.idle_action)
        self.config = config
        self.metadata = {"name": f"Reference{type(config).__name__}", "render_modes": []}
        self.render_mode = None
        self.next_noise: Any = None
        """Set this to decide the chance of the next step, in the fast environment's format."""
        self._rng = random.Random()

    @abstractmethod
    def start(self, rng: random.Random) -> World:
        """A fresh episode."""

    @abstractmethod
    def draw(self, rng: random.Random) -> Any:
        """The noise of one step, with the fields of the fast environment's, as Python values."""

    @abstractmethod
    def play(self, actions: list[int], noise: Any) -> Result:
        """The rules. They change `world` in place."""

    @abstractmethod
    def observe(self, player: int) -> Any:
        """NumPy arrays, in the encoding and the view that `config` asks for."""

    def reset(
        self, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[dict, dict]:
        """`options={"world": …}` chooses the start."""
        if seed is not None:
            self._rng.seed(int(seed))
        self.world = (options or {}).get("world") or self.start(self._rng)
        self.agents = list(self.possible_agents)
        return self._observations(), {agent: {"labels": frozenset()} for agent in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        joint = self._joint_action(actions)
        noise = self.draw(self._rng) if self.next_noise is None else self.next_noise
        self.next_noise = None
        result = self.play(joint, noise)
        rewards = dict(zip(self.agents, map(float, result.rewards), strict=True))
        infos = {agent: {"labels": frozenset(result.atoms)} for agent in self.agents}
        terminations, truncations = self._endings(result.terminated, result.truncated)
        return self._observations(), rewards, terminations, truncations, infos

    def _observations(self) -> dict[str, Any]:
        return {agent: self.observe(i) for i, agent in enumerate(self.possible_agents)}
