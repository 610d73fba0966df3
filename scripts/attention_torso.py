"""An attention torso under IPPO and IQL. Each plane of the view is a token.

python scripts/attention_torso.py
"""

import flax.linen as nn
import jax.numpy as jnp
import tyro

import jaxmarl_ltl as jl


class Attention(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, obs: jl.Observation):
        planes = obs.view.reshape(len(obs.view), -1).astype(jnp.float32)
        kinds = self.param("kinds", nn.initializers.normal(0.3), (len(planes), self.width))
        progress = nn.Dense(self.width)(jnp.append(obs.monitor, obs.clock))
        tokens = nn.relu(jnp.vstack([nn.Dense(self.width)(planes) + kinds, progress]))
        tokens += nn.MultiHeadAttention(num_heads=1)(tokens)
        return nn.relu(nn.Dense(64)(tokens.ravel()))


def main(algorithms: tuple[str, ...] = ("ippo", "iql"), steps: int = 400_000) -> None:
    for algorithm in algorithms:
        run = jl.train("coins", algorithm, network=Attention(), steps=steps, episodes=1000)
        print(f"{algorithm}: satisfaction {run.evaluation.seeds[0].satisfaction}, in {run.path}")


if __name__ == "__main__":
    tyro.cli(main)
