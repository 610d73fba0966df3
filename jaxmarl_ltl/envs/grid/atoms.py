"""The atoms that say who did what, now and so far."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool


def event_atoms(events: Sequence[str], agents: Sequence[str]) -> tuple[str, ...]:
    """For each event, an atom per player and one for anybody; then all again with `_ever`."""
    subjects = [*(f"{agent}_" for agent in agents), ""]
    return tuple(
        f"{subject}{event}{tense}"
        for tense in ("", "_ever")
        for event in events
        for subject in subjects
    )


def label_events(
    now: Bool[Array, "events agents"], ever: Bool[Array, "events agents"]
) -> Bool[Array, "atoms"]:
    """The values of `event_atoms`. `ever` includes this step."""
    own = jnp.concatenate([now, ever])
    return jnp.concatenate([own, own.any(axis=1, keepdims=True)], axis=1).ravel()
