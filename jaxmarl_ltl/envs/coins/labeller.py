"""The atoms of Coins. All describe the current step only."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_MEANINGS

_COLLECTIONS = ("coin_collected", "matched_coin_collected", "mismatched_coin_collected")
_EVENTS = (*_COLLECTIONS, "harmed_by_partner")

ATOMS = (*(f"player_{i}_{event}" for i in range(2) for event in _EVENTS), *_COLLECTIONS)
MEANINGS = {
    "{agent}_coin_collected": "the player took a coin",
    "{agent}_matched_coin_collected": "the player took its own colour",
    "{agent}_mismatched_coin_collected": "the player took the partner's colour",
    "{agent}_harmed_by_partner": "the partner took the player's colour",
    "coin_collected": "either player took a coin",
    "matched_coin_collected": "either player took its own colour",
    "mismatched_coin_collected": "either player took the other's colour",
    **LIFECYCLE_MEANINGS,
}


def label(
    matched: Bool[Array, "agents"], mismatched: Bool[Array, "agents"]
) -> Bool[Array, "atoms"]:
    """The values of `ATOMS`, given who took their own colour and who took the other."""
    first, second = jnp.stack([matched | mismatched, matched, mismatched, mismatched[::-1]], axis=1)
    return jnp.concatenate([first, second, (first | second)[: len(_COLLECTIONS)]])
