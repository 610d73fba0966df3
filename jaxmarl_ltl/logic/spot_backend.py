"""The Spot compiler, kept within bounds.

Spot has no past or counting operator, and writes bounded ones out. So it translates the plain LTL
around them, and progression runs the automaton that it gives on their values.
"""

import functools
import json
import signal
import subprocess
import sys
from typing import Any

from jaxmarl_ltl.logic import builtin, spot_worker
from jaxmarl_ltl.logic.automaton import Automaton, automaton_from_json
from jaxmarl_ltl.logic.formula import EXTENSIONS, TEMPORAL, Formula, Op
from jaxmarl_ltl.logic.fragments import not_safety_error, open_promises
from jaxmarl_ltl.logic.limits import MAX_SPOT_CPU_SECONDS, MAX_UNMINIMISED_STATES, TooLargeError
from jaxmarl_ltl.logic.minimise import minimise, reject_early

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
    return _translate(formula, safety=False)


def translate_safety(formula: Formula) -> Automaton:
    """An automaton that rejects, sooner or later, just the infinite words that break the formula.

    Raises `FormulaError` if there is none.
    """
    return _translate(formula, safety=True)


def _translate(formula: Formula, *, safety: bool) -> Automaton:
    if not any(part.op in EXTENSIONS for part in formula.subformulas()):
        if (automaton := _translate_plain(formula, safety)) is None:
            raise not_safety_error(formula, proven=True)
        return automaton

    outline, leaves = _outline(shared := builtin.sharing_memory(formula))
    hidden = {part for leaf in leaves for part in leaf.subformulas()}
    promises = (f.operands[0] if f.op is Op.NOT else f for f in open_promises(shared))
    if safety and hidden.intersection(promises):
        raise not_safety_error(formula, proven=False)
    if (draft := _translate_plain(outline, safety)) is None:
        raise not_safety_error(formula, proven=False)
    run = Formula(
        Op.AUTOMATON, leaves, automaton=minimise(reject_early(draft) if safety else draft)
    )
    return builtin.progression(run, formula.atoms, infinite=safety)


def _outline(formula: Formula) -> tuple[Formula, tuple[Formula, ...]]:
    """A plain formula, and the subformula that each of its atoms stands for."""
    leaves: dict[str, Formula] = {}

    def abstracted(part: Formula, operands: list[Formula]) -> Formula:
        if part.op is not Op.ATOM and part.op not in EXTENSIONS:
            return part.with_operands(*operands)
        leaves[name := f"p{len(leaves)}"] = part
        return Formula(Op.ATOM, name=name)

    outline = formula.fold(abstracted)
    return outline, tuple(leaves[name] for name in outline.atoms)


def _translate_plain(formula: Formula, safety: bool) -> Automaton | None:
    """None if it is no safety formula, and was to be one."""
    classifies = safety and open_promises(formula)
    max_size_in_process = _MAX_SIZE_IN_PROCESS_TO_CLASSIFY if classifies else _MAX_SIZE_IN_PROCESS
    index = {f: i for i, f in enumerate(formula.subformulas())}
    program = [(f.op.value, f.name, [index[g] for g in f.operands]) for f in index]
    size = len(formula.atoms) + sum(f.op in TEMPORAL for f in index)
    run = spot_worker.translate if size <= max_size_in_process else _translate_in_subprocess
    tables = run(program, list(formula.atoms), MAX_UNMINIMISED_STATES, safety)
    if tables == "not safety":
        return None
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
