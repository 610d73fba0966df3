"""The `[game]` section of a task."""

from dataclasses import dataclass
from typing import Literal

from jaxmarl_ltl._settings import Settings
from jaxmarl_ltl.errors import resolve_name
from jaxmarl_ltl.games.handcrafted import SHAPINGS


@dataclass(frozen=True)
class GameOptions(Settings):
    """How a game pays its agents and what it adds to their observations.

    reward_mode: "objective" pays the verdict on the last step. "early" pays each change in the
        verdict so far, which sums to the same. "handcrafted" pays the shaping `handcrafted`.
    temporally_extended: agents observe their monitor's state; in a safety task, every monitor's.
    monitor_encoding: that state as a one-hot vector, or as its raw number.
    all_monitors: agents observe the others' monitors too, after their own.
    clock: agents observe the share of the horizon that has passed.
    show_shield: agents observe the shield's profile and monitors.
    """

    reward_mode: Literal["objective", "early", "handcrafted"] = "objective"
    handcrafted: str = "native"
    temporally_extended: bool = True
    monitor_encoding: Literal["one_hot", "index"] = "one_hot"
    all_monitors: bool = False
    clock: bool = True
    show_shield: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        shaping = resolve_name("handcrafted reward", self.handcrafted, SHAPINGS)
        object.__setattr__(self, "handcrafted", shaping)

    @property
    def features(self) -> tuple[object, ...]:
        """The options that shape an observation."""
        monitors = self.temporally_extended, self.monitor_encoding, self.all_monitors
        return *monitors, self.clock, self.show_shield


SAFETY_OPTIONS = GameOptions("handcrafted", "native", temporally_extended=False, clock=False)
"""A safety task's defaults: the environment's own reward and observation."""
