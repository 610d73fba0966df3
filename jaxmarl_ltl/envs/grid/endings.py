"""How a gridworld episode ends, and the atoms that say so."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

LIFECYCLE_MEANINGS = {
    "timeout": "the horizon is reached",
    "terminal": "the episode ends",
    "stochastic_termination": "the episode ends before the horizon",
}
LIFECYCLE_ATOMS = tuple(LIFECYCLE_MEANINGS)


@dataclass(frozen=True)
class Ending:
    """From step `minimum`, every `interval` steps, a draw may terminate the episode.

    Failing that, step `horizon` truncates it.
    """

    horizon: int
    minimum: int
    interval: int
    probability: float

    def flags(
        self, step: Int[Array, ""], draw: Float[Array, ""]
    ) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
        """Whether the episode is terminated, and whether it is truncated."""
        terminated = (
            (step >= self.minimum) & (step % self.interval == 0) & (draw < self.probability)
        )
        return terminated, ~terminated & (step >= self.horizon)

    def label(self, step: Int[Array, ""], terminated: Bool[Array, ""]) -> Bool[Array, "3"]:
        """The values of `LIFECYCLE_ATOMS`."""
        timeout = step >= self.horizon
        return jnp.stack([timeout, terminated | timeout, terminated & ~timeout])
