"""How a program is compiled and called.

Compiling takes longer than a short training. So an `Executable` compiles in the background. It
takes as arguments the tables that differ between similar runs, which then share a cache entry.
"""

import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from jaxmarl_ltl._core.platforms import on_accelerator, replicated

T = TypeVar("T")

FOR_ONE_USE: dict[str, Any] = {"xla_backend_optimization_level": 0}
"""The compiler's options that leave out the optimisations which take longer than one call."""
if jax.__version_info__ < (0, 11):  # later ones have lost the simpler code generator
    FOR_ONE_USE["xla_cpu_use_fusion_emitters"] = False
    FOR_ONE_USE["xla_cpu_parallel_codegen_split_count"] = 1  # splitting costs more than it saves
# On a CPU, the higher levels take a quarter longer to compile, and their code is no faster.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 13):  # XLA refuses an option that it no longer knows
    # Its default of 32 parts only adds work where there are fewer cores.
    _CPU_OPTIONS["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)

_TABLES = weakref.WeakValueDictionary[int, Array]()  # by their ids
_EXECUTABLES = weakref.WeakKeyDictionary[Any, "Executable"]()  # by their traces
_COMPILERS = ThreadPoolExecutor(2, thread_name_prefix="compiler")


def compiled_for_one_use(function: Callable[..., T], **how: Any) -> Any:
    return jax.jit(function, compiler_options=FOR_ONE_USE, **how)


def as_argument(values: np.ndarray | np.generic) -> Array:
    """A constant that an `Executable` takes as an argument, so that other values compile nothing.

    It stays a constant in any other compiled code, and inside a `jit` that is not `inlined`.
    """
    with jax.core.eval_context():
        table = jax.device_put(values)
    _TABLES[id(table)] = table
    return table


def inlined(function: Callable[..., T], **how: Any) -> Any:
    """`jit`, for a function that is traced once and then becomes part of its caller's program."""
    kinds = getattr(jax, "Inline", None)  # where JAX has these, `True` keeps the constants inside
    return jax.jit(function, inline=kinds.JAX_EARLY if kinds else True, **how)


class Executable:
    """A traced function, which compiles in the background. A call waits for that.

    It is called with the traced arguments. The keywords are those of `jit`.
    """

    def __init__(self, traced: jax.stages.Traced, **how: Any) -> None:
        closed: Any = traced.jaxpr
        self._tables = [x for x in closed.consts if id(x) in _TABLES]

        def run(*arguments: Any) -> Any:
            tables = iter(arguments[-1])
            constants = [next(tables) if id(x) in _TABLES else x for x in closed.consts]
            results = jax.core.eval_jaxpr(closed.jaxpr, constants, *jax.tree.leaves(arguments[:-1]))
            return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

        run.__name__ = traced.fun_name
        how.setdefault("compiler_options", {} if on_accelerator() else _CPU_OPTIONS)
        if "in_shardings" in how:
            how["in_shardings"] = (*how["in_shardings"], replicated())
        arguments, _ = jax.tree.unflatten(traced.in_tree, closed.in_avals)
        with jax.core.eval_context():
            lowered = jax.jit(run, **how).lower(*arguments, self._tables)
        self._compiling = _COMPILERS.submit(lowered.compile)

    @classmethod
    def of(cls, traced: jax.stages.Traced) -> "Executable":
        """The program of a trace, which is kept for as long as JAX keeps that trace."""
        if traced.jaxpr not in _EXECUTABLES:
            _EXECUTABLES[traced.jaxpr] = cls(traced)
        return _EXECUTABLES[traced.jaxpr]

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self._compiling.result()

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments, self._tables)
