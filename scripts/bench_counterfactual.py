"""How many steps counterfactual replay saves on a formula of many stages.

python scripts/bench_counterfactual.py

In Stag Hunt, both players must hunt a given sequence of prey in consecutive rounds.
"""

import jax
import tyro

import jaxmarl_ltl as jl


def sequence_formula(prey: str) -> str:
    atoms = [{"S": "both_stag", "H": "both_hare"}[letter] for letter in prey]
    return "F (" + " & X (".join(atoms) + ")" * len(atoms)


def steps_to_reach(learner, seeds: range, target: float, checks: int) -> list[int | None]:
    """For each seed, the first check from which the frozen policies stay at the target."""
    updates = max(1, learner.budget.updates // checks)

    @jax.jit
    @jax.vmap
    def train(state):
        return jax.lax.scan(lambda s, _: (learner.update(s)[0], None), state, length=updates)[0]

    states = jax.jit(jax.vmap(lambda seed: learner.init(jax.random.key(seed))))(
        jax.numpy.array(seeds)
    )
    reached: list[int | None] = [None] * len(seeds)
    for check in range(1, learner.budget.updates // updates + 1):
        states = train(states)
        for i in range(len(seeds)):
            params = jax.tree.map(lambda x, i=i: x[i], states.params)
            profile = [learner.policy(params, agent) for agent in range(2)]
            [result] = jl.evaluate_policies(learner.game, [profile], episodes=256)
            steps = check * updates * learner.budget.steps_per_update
            reached[i] = (reached[i] or steps) if min(result.satisfaction) >= target else None
    return reached


def main(
    prey: str = "SHHSHSSH",
    families: tuple[str, ...] = ("ippo", "iql", "nashq"),
    steps: int = 400_000,
    seeds: int = 5,
    target: float = 0.9,
    checks: int = 48,
) -> None:
    """Print, for each seed, the steps after which satisfaction stays at `target` or above."""
    formula = sequence_formula(prey)
    states = jl.compile_formula(formula).num_states
    print(f"{formula}: {states} monitor states")
    for algorithm in (family + suffix for family in families for suffix in ("", "_cer")):
        learner = jl.make_learner("stag_hunt", algorithm, formula=formula, steps=steps)
        reached = steps_to_reach(learner, range(seeds), target, checks)
        print(f"{algorithm}: {'; '.join(f'{n:,}' if n else 'never' for n in reached)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
