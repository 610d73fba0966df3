"""How a program is compiled and called.

Compiling takes longer than a short training. So an `Executable` compiles in the background. It
takes as arguments the tables that differ between similar runs, which then share a cache entry.

XLA gains little from a second core within one call, since our kernels are small. So on a CPU, work
that falls into independent parts is one call for each part, and the calls run side by side.
"""

import functools
import itertools
import os
import re
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxmarl_ltl._core import platforms
from jaxmarl_ltl._core.machine import usable_cores

T = TypeVar("T")

CORES = usable_cores()

FOR_ONE_USE: dict[str, Any] = {"xla_backend_optimization_level": 0}
"""The compiler's options that leave out the optimisations which take longer than one call."""
if jax.__version_info__ < (0, 11):  # later ones have lost the simpler code generator
    FOR_ONE_USE["xla_cpu_use_fusion_emitters"] = False
    FOR_ONE_USE["xla_cpu_parallel_codegen_split_count"] = 1  # splitting costs more than it saves
# On a CPU, the higher levels take a quarter longer to compile, and their code is no faster.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 13):  # XLA refuses an option that it no longer knows
    # Its default of 32 parts only adds work where there are fewer cores. This is part of the
    # cache's key, so it counts the whole machine's, and jobs of any size share their programs.
    _CPU_OPTIONS["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)

_TABLES = weakref.WeakValueDictionary[int, Array]()  # by their ids
_EXECUTABLES = weakref.WeakKeyDictionary[Any, "Executable"]()  # by their traces
# One compilation keeps two cores busy, and a second would delay the program that is needed first.
_COMPILERS = ThreadPoolExecutor(2 if CORES > 2 else 1, thread_name_prefix="compiler")
# JAX runs one thread's calls in turn. These only begin them, so that Ctrl-C need not wait for any.
_CALLERS = [ThreadPoolExecutor(1, thread_name_prefix="caller") for _ in range(CORES)]
_CALL_OUT = re.compile(r' fft\(|custom_call_target="(?!TopK")')  # TopK is harmless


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


def cores_for(mesh: Mesh | None) -> int | None:
    """How many calls can run side by side, or None where devices share out the work themselves."""
    return None if mesh or platforms.on_accelerator() else CORES


class Rows:
    """An array whose rows stay where their own calls left them. `fetch` joins them."""

    def __init__(self, *rows: Array) -> None:
        self.rows = rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate(self.rows, dtype=dtype)

    @classmethod
    def of(cls, array: Any) -> "Rows":
        if isinstance(array, cls):
            return array
        return cls(*(row[None].copy() for row in np.asarray(array)))  # a call may overwrite them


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
        how.setdefault("compiler_options", {} if platforms.on_accelerator() else _CPU_OPTIONS)
        if "in_shardings" in how:
            how["in_shardings"] = (*how["in_shardings"], platforms.replicated())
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

    def side_by_side(self, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The result for each tuple of arguments, with a call on each of a CPU's cores."""
        if min(len(calls), CORES) == 1 or self._calls_out:
            return [jax.block_until_ready(self(*arguments)) for arguments in calls]
        has_x64 = jax.config.values["jax_enable_x64"]  # which each thread sets for itself

        def begin(arguments: tuple[Any, ...]) -> Any:
            with jax.enable_x64(has_x64):
                return self(*arguments)

        begun = [x.submit(begin, own) for x, own in zip(itertools.cycle(_CALLERS), calls)]
        return jax.block_until_ready([call.result() for call in begun])

    def row_by_row(self, stacked: tuple[Any, ...], *shared: Any) -> Any:
        """Call a program for arrays of one row with each row of these, and give `Rows` back."""
        leaves, structure = jax.tree.flatten(stacked)
        each = zip(*(Rows.of(x).rows for x in leaves), strict=True)
        calls = [(*jax.tree.unflatten(structure, own), *shared) for own in each]
        return jax.tree.map(Rows, *self.side_by_side(calls))

    @functools.cached_property
    def _calls_out(self) -> bool:
        """A user's callback need not be safe in threads, and LAPACK's routines and Fourier
        transforms wait for XLA's threads, so that several at once can deadlock."""
        return bool(_CALL_OUT.search(self.compiled.as_text() or ""))
