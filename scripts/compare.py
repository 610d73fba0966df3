"""Check a fast game against its plain-Python reference.

python scripts/compare.py --task harvest --steps 5000
"""

import sys

import tyro

import jaxmarl_ltl as jl
from jaxmarl_ltl.reference import compare


def main(task: str = "pursuit", steps: int = 2000, seed: int = 0) -> None:
    """Step both with the same start, actions and noise. Exit with status 1 if they differ."""
    result = compare(jl.make(task), steps, seed=seed)

    print(f"{result.steps} steps in {result.episodes} episodes")
    for atom, count in result.atom_counts.items():
        print(f"{count:>8}  {atom}")
    print(*result.differences or ["no difference"], sep="\n")
    sys.exit(1 if result.differences else 0)


if __name__ == "__main__":
    tyro.cli(main)
