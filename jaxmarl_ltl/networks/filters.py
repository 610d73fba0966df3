"""Dynamic filters: a 1×1 convolution whose weights are made from the rest of the observation.

What an agent should look for often depends on what it holds or was asked. A dense layer has to
learn that for each cell apart, and these filters learn it once. The idea is from De Brabandere et
al., "Dynamic Filter Networks" (2016).
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmarl_ltl.networks.layers import Dense

_USUAL_SIZE, _CONTEXT_GAIN = 0.7, 0.3  # for planes of which few are set in any one cell


class DynamicFilters(nn.Module):
    count: int

    @nn.compact
    def __call__(
        self, grid: Float[Array, "*batch planes height width"], context: Float[Array, "*batch _"]
    ) -> Float[Array, "*batch count height width"]:
        """An empty cell gives 0, so that the many empty cells do not drown the others."""
        *batch, planes, height, width = grid.shape
        usual = self.param("kernel", nn.initializers.normal(_USUAL_SIZE), (self.count, planes))
        made = Dense(self.count * (planes + 1), _CONTEXT_GAIN)(context)
        change, bias = jnp.split(made.reshape(*batch, self.count, -1), [planes], axis=-1)
        cells = (usual + change) @ grid.reshape(*batch, planes, -1)
        return (nn.relu(cells + bias) - nn.relu(bias)).reshape(*batch, -1, height, width)
