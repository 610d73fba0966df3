"""The published shaped rewards: functions of the labels, with a few bits of episode memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


@dataclass(frozen=True)
class Events:
    """What a shaped reward may read about one step."""

    agent: str
    labels: Mapping[str, Bool[Array, ""]]
    native_reward: Float[Array, ""]

    def __getitem__(self, atom: str) -> Bool[Array, ""]:
        return self.labels[atom.format(agent=self.agent)]


Memory = Bool[Array, "bits"]  # one agent's; all false when an episode starts


@dataclass(frozen=True)
class Shaping:
    pay: Callable[[Events, Memory], tuple[Float[Array, ""], Memory]]
    memory_bits: int = 0


def _native(events: Events, memory: Memory) -> tuple[Array, Memory]:
    return events.native_reward, memory


def _own_coin_first(events: Events, memory: Memory) -> tuple[Array, Memory]:
    """Pays for every coin, not only the first, which gives denser credit for colour choice."""
    own = events["{agent}_matched_coin_collected"]
    other = events["{agent}_mismatched_coin_collected"]
    return 1.0 * own - other, memory


def _handshake(events: Events, memory: Memory) -> tuple[Array, Memory]:
    greeted, paid = memory
    shakes = events["both_stag"] & greeted & ~paid
    reward = 0.5 * events["both_hare"] + shakes - events["unmirrored"]
    return reward, memory | jnp.stack([events["both_hare"], shakes])


def _both_modes(events: Events, memory: Memory) -> tuple[Array, Memory]:
    modes = jnp.stack([events["both_hare"], events["both_stag"]])
    return 1.0 * (modes & ~memory).any() - events["unmirrored"], memory | modes


SHAPINGS = {
    "native": Shaping(_native),
    "own_coin_first": Shaping(_own_coin_first),
    "handshake": Shaping(_handshake, memory_bits=2),
    "both_modes": Shaping(_both_modes, memory_bits=2),
}
