"""A bonus for bringing about what few episodes have."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmarl_ltl.learners.visits import NOBODY, News


def bonuses(news: Sequence[News], agents: int) -> Float[Array, "steps envs agents"]:
    """Each surprisal goes to the agent that its entry is about, or else to all.

    Paid for what the others do, an agent in a large team could not tell what it had earned.
    """

    def earned(own: News) -> Array:
        paid = (own.owners[:, None] == np.arange(agents)) | (own.owners[:, None] == NOBODY)
        return jnp.dot(own.surprisals, paid.astype(np.float32), precision="highest")

    return jnp.add(*map(earned, news))
