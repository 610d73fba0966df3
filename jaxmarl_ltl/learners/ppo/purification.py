"""Taking the regulariser's noise out of a frozen policy.

A barrier keeps every action in play, which learning needs, but each bad one then costs a little on
every step. Dropping the unlikely actions removes that cost, and keeps the mixing among the others.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmarl_ltl.networks.layers import masked_log_softmax


@dataclass(frozen=True)
class Purification:
    cutoff: float  # the least probability that is kept, as a share of the likeliest action's

    def kept(
        self, logits: Float[Array, "*batch actions"], mask: Bool[Array, "*batch actions"]
    ) -> Bool[Array, "*batch actions"]:
        best = jnp.max(logits, axis=-1, keepdims=True, where=mask, initial=-jnp.inf)
        return mask & (logits >= best + math.log(self.cutoff))

    def strategies(
        self, logits: Float[Array, "*batch actions"], mask: Bool[Array, "*batch actions"]
    ) -> Float[Array, "*batch actions"]:
        return jnp.exp(masked_log_softmax(logits, self.kept(logits, mask)))
