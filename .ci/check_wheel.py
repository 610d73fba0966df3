"""Checks an installed wheel, given folders of Stag Hunt runs that should have learned."""

import importlib.util
import sys

import jax

import jaxmarl_ltl as jl

assert "site-packages" in jl.__file__, "the checkout was imported instead of the wheel"
for module in ("spot", "envs"):
    assert importlib.util.find_spec(module) is None, f"{module} should not be importable"
for folder in sys.argv[1:]:
    for result in jl.evaluate(folder, episodes=1000).seeds.values():
        assert min(result.satisfaction) > 0.9, (folder, result)
print(f"The wheel works on Python {sys.version.split()[0]} with JAX {jax.__version__}.")
