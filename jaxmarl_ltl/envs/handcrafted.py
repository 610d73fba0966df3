"""Rewards that an environment offers beside its own: functions of labels and a few bits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jaxtyping import Array, Bool, Float


@dataclass(frozen=True)
class Events:
    """What a handcrafted reward may read about one step."""

    agent: str
    labels: Mapping[str, Bool[Array, ""]]
    native_reward: Float[Array, ""]
    done: Bool[Array, ""]

    def __getitem__(self, atom: str) -> Bool[Array, ""]:
        return self.labels[atom.format(agent=self.agent)]


Memory = Bool[Array, "bits"]  # one agent's; all false when an episode starts


@dataclass(frozen=True)
class HandcraftedReward:
    """`pay` gives one agent's reward, and its memory after the step."""

    pay: Callable[[Events, Memory], tuple[Float[Array, ""], Memory]]
    memory_bits: int = 0
