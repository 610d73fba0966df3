"""A training program of your own, on the public `init` and `update`.

python scripts/train.py --task coins --seeds 2
"""

import jax
import tyro

import jaxmarl_ltl as jl


def main(task: str = "stag_hunt", seeds: int = 3, steps: int = 200_000) -> None:
    """Train several seeds in one jitted program, then evaluate each."""
    learner = jl.make_learner(task, "ippo", steps=steps)

    def train(key: jax.Array):
        def update(state, _):
            return learner.update(state)

        return jax.lax.scan(update, learner.init(key), length=learner.budget.updates)

    states, metrics = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), seeds))

    game = jl.make(task)
    for seed in range(seeds):
        params = jax.tree.map(lambda x, seed=seed: x[seed], states.params)
        profile = [learner.policy(params, agent) for agent in range(game.num_agents)]
        [result] = jl.evaluate_policies(game, [profile])
        episodes = int(metrics.totals.episodes[seed].sum())
        print(f"seed {seed}: satisfaction {result.satisfaction} after {episodes:,} episodes")


if __name__ == "__main__":
    tyro.cli(main)
