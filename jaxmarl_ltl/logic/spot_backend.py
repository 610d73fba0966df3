"""The Spot compiler, kept within bounds."""

import functools
import json
import signal
import subprocess
import sys
from typing import Any

from jaxmarl_ltl.logic import spot_worker
from jaxmarl_ltl.logic.automaton import Automaton, automaton_from_json
from jaxmarl_ltl.logic.formula import TEMPORAL, Formula
from jaxmarl_ltl.logic.fragments import not_safety_error, open_promises
from jaxmarl_ltl.logic.limits import MAX_SPOT_CPU_SECONDS, MAX_UNMINIMISED_STATES, TooLargeError

# Spot cannot be interrupted, so it gets a process of its own unless the formula has so few atoms
# and temporal operators that it is done sooner than a process starts.
_MAX_SIZE_IN_PROCESS = 14
_MAX_SIZE_IN_PROCESS_TO_CLASSIFY = 8  # deciding whether a formula is safe costs more


@functools.cache
def available() -> bool:
    """Whether Spot 2.14 or later can be imported. PyPI's `spot` is another project."""
    try:
        import spot
    except ImportError:
        return False
    return hasattr(spot, "ltlf_to_mtdfa")


def translate(formula: Formula) -> Automaton:
    """An automaton that is right on non-empty traces and never returns to its start."""
    return _translate(formula, _MAX_SIZE_IN_PROCESS, safety=False)


def translate_safety(formula: Formula) -> Automaton:
    """An automaton that rejects, sooner or later, just the infinite words that break the formula.

    Raises `FormulaError` if there is none.
    """
    small = _MAX_SIZE_IN_PROCESS_TO_CLASSIFY if open_promises(formula) else _MAX_SIZE_IN_PROCESS
    return _translate(formula, small, safety=True)


def _translate(formula: Formula, max_size_in_process: int, *, safety: bool) -> Automaton:
    index = {f: i for i, f in enumerate(formula.subformulas())}
    program = [(f.op.value, f.name, [index[g] for g in f.operands]) for f in index]
    size = len(formula.atoms) + sum(f.op in TEMPORAL for f in index)
    run = spot_worker.translate if size <= max_size_in_process else _translate_in_subprocess
    tables = run(program, list(formula.atoms), MAX_UNMINIMISED_STATES, safety)
    if tables == "not safety":
        raise not_safety_error(formula, proven=True)
    if tables == "too large":
        raise TooLargeError(f"has over {MAX_UNMINIMISED_STATES:,} states before minimisation")
    accepting, roots, nodes = tables
    return automaton_from_json(
        {"atoms": formula.atoms, "accepting": accepting, "roots": roots, "nodes": nodes}
    )


def _translate_in_subprocess(*arguments: Any) -> spot_worker.Result:
    worker = subprocess.run(
        [sys.executable, "-P", spot_worker.__file__, str(MAX_SPOT_CPU_SECONDS)],
        input=json.dumps(arguments),
        capture_output=True,
        text=True,
        check=False,
    )
    if -worker.returncode in (signal.SIGXCPU, signal.SIGKILL):
        raise TooLargeError(f"takes Spot over {MAX_SPOT_CPU_SECONDS} seconds")
    if "std::bad_alloc" in worker.stderr:
        raise TooLargeError("takes Spot more memory than there is")
    if worker.returncode != 0:
        raise RuntimeError(f"Spot failed with status {worker.returncode}:\n{worker.stderr}")
    return json.loads(worker.stdout)
