"""The atoms that say who did what, now and so far."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxmarl_ltl._core.batching import any_along


def event_atoms(events: Sequence[str], agents: Sequence[str]) -> tuple[str, ...]:
    """For each event, an atom per player and one for anybody; then all again with `_ever`."""
    subjects = [*(f"{agent}_" for agent in agents), ""]
    return tuple(
        f"{subject}{event}{tense}"
        for tense in ("", "_ever")
        for event in events
        for subject in subjects
    )


def event_meanings(deeds: Mapping[str, str]) -> dict[str, str]:
    """Of `event_atoms`, given what a player did in each event."""
    return {
        f"{prefix}{event}{tense}": f"{subject} {deed}{when}"
        for event, deed in deeds.items()
        for prefix, subject in (("{agent}_", "the player"), ("", "some player"))
        for tense, when in (("", ""), ("_ever", ", now or earlier"))
    }


def label_events(
    now: Bool[Array, "events agents"], ever: Bool[Array, "events agents"]
) -> Bool[Array, "atoms"]:
    """The values of `event_atoms`. `ever` includes this step."""
    own = jnp.concatenate([now, ever])
    return jnp.concatenate([own, any_along(own, 1)[:, None]], axis=1).ravel()
