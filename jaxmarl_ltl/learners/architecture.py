"""The networks that a learner's settings, or a torso of the user's, describe."""

from dataclasses import dataclass
from functools import cached_property

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.playable import Playable
from jaxmarl_ltl.learners.settings import NetworkSettings
from jaxmarl_ltl.networks.network import Network, Team, WithCost
from jaxmarl_ltl.networks.torsos import MLP, FlaxTorso, Torso


@dataclass(frozen=True)
class Architecture:
    """Of `size` agents' networks."""

    game: Playable
    settings: NetworkSettings
    module: nn.Module | None
    size: int

    def __post_init__(self) -> None:
        convolves = self.settings.channels and self.module is None
        boxes = jax.tree.leaves(self.game.env.observation_space) if convolves else []
        if boxes and not any(len(box.shape) == 3 for box in boxes):
            raise UserError(
                "'channels' adds convolutions, but this observation has no grid. Choose another "
                "'observation', or set channels=[]."
            )

    @cached_property
    def torso(self) -> Torso:
        if self.module is not None:
            return FlaxTorso(self.module)
        own, last = self.settings, self.game.env.channels_last
        return MLP(own.hidden, own.activation, own.recurrent, own.channels, last, own.layer_norm)

    @property
    def recurrent(self) -> bool:
        return self.torso.memory_width > 0

    def network(self, outputs: int, output_gain: float) -> Network:
        identities = self.game.env.num_agents if self.settings.share_parameters else 0
        return Network(self.torso, outputs, output_gain, identities, self.settings.log_inputs)

    def team(self, network: Network | WithCost) -> Team:
        seat = self.game.objectives.seat
        return Team(network, self.size, 0 if seat is None else seat)

    def keys(self, key: PRNGKeyArray) -> PRNGKeyArray:
        """Agents that share parameters start from the same ones."""
        numbers = jnp.arange(self.size) * (not self.settings.share_parameters)
        return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, numbers)
