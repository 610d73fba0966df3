"""An attention torso under IPPO and IQL. Each cell of the view is a token.

python scripts/attention_torso.py
"""

import flax.linen as nn
import jax.numpy as jnp
import tyro

import jaxmarl_ltl as jl


class Attention(nn.Module):
    width: int = 16

    @nn.compact
    def __call__(self, obs: jl.Observation):
        cells = obs.view.reshape(len(obs.view), -1).T.astype(jnp.float32)
        places = self.param("places", nn.initializers.normal(1.0), (len(cells), self.width))
        tokens = jnp.tanh(nn.Dense(self.width)(cells) + places)
        queries = nn.Dense(4 * self.width)(jnp.append(obs.monitor, obs.clock)).reshape(4, -1)
        seen = cells.any(axis=1)  # an empty cell says nothing
        read = nn.MultiHeadAttention(num_heads=2)(queries, tokens, mask=seen)
        return nn.relu(nn.Dense(64)(read.ravel()))


def main(algorithms: tuple[str, ...] = ("ippo", "iql"), steps: int = 400_000) -> None:
    for algorithm in algorithms:
        run = jl.train("coins", algorithm, network=Attention(), steps=steps, episodes=1000)
        print(f"{algorithm}: satisfaction {run.evaluation.seeds[0].satisfaction}, in {run.path}")


if __name__ == "__main__":
    tyro.cli(main)
