"""The dense products in a training's networks."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmarl_ltl._core.platforms import tracing_for


def product_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Multiplications and additions in the matrix products that its results need."""
    with tracing_for("gpu"):  # where every loop has a known length
        program = jax.make_jaxpr(function)(*arguments).jaxpr
    return _flops(dce_jaxpr(program, [True] * len(program.outvars))[0])


def _flops(program: core.Jaxpr) -> int:
    total = 0
    equation: Any
    for equation in program.eqns:
        if equation.primitive.name == "dot_general":
            left, result = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
            (summed, _), _ = equation.params["dimension_numbers"]
            total += 2 * math.prod(result) * math.prod(left[axis] for axis in summed)
        inner = sum(map(_flops, core.jaxprs_in_params(equation.params)))
        total += inner * equation.params.get("length", 1)
    return total
