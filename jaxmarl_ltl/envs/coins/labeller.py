"""The atoms of Coins. All describe the current step only."""

from jaxtyping import Array, Bool

_COLLECTIONS = ("coin_collected", "matched_coin_collected", "mismatched_coin_collected")
_EVENTS = (*_COLLECTIONS, "harmed_by_partner")

ATOMS = (*(f"player_{i}_{event}" for i in range(2) for event in _EVENTS), *_COLLECTIONS)


def label(matched: Bool[Array, "agents"], mismatched: Bool[Array, "agents"]) -> dict[str, Array]:
    """Name what happened, given who took their own colour and who took the other."""
    by_player = (matched | mismatched, matched, mismatched, mismatched[::-1])
    events = dict(zip(_EVENTS, by_player, strict=True))
    own = {f"player_{i}_{event}": events[event][i] for i in range(2) for event in _EVENTS}
    return own | {event: events[event].any() for event in _COLLECTIONS}
