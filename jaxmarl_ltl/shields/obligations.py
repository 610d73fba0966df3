"""Formulas as promises: splitting them, and saying who makes each."""

import functools
import hashlib
from collections.abc import Iterable, Sequence

from jaxmarl_ltl._core.atoms import agent_of
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.errors import FormulaError
from jaxmarl_ltl.games.safety import safety_formulas
from jaxmarl_ltl.logic import Automaton, Formula, compile_safety, reread
from jaxmarl_ltl.logic.formula import Op
from jaxmarl_ltl.logic.implication import implies

Obligations = tuple[tuple[str, ...], ...]
"""Each agent's formulas."""


@functools.lru_cache(maxsize=4096)
def monitor(formula: str) -> Automaton:
    """The built-in compiler goes first, since it starts no process and a search needs hundreds."""
    try:
        return compile_safety(reread(formula), "builtin")
    except FormulaError:
        return compile_safety(reread(formula))


def conjuncts(templates: Sequence[str], env: Environment) -> tuple[str, ...]:
    """The smallest parts of the templates' instances."""
    formulas = (reread(text, env.atoms) for text in safety_formulas(templates, env))
    return tuple(dict.fromkeys(str(part) for formula in formulas for part in _split(formula)))


def assign(formulas: Sequence[str], env: Environment, to_all: bool = False) -> Obligations:
    """Each goes to the first agent that it names. If it names none, to the first agent, or all."""

    def owners(formula: str) -> Sequence[str]:
        atoms = reread(formula).atoms
        named = [agent for atom in atoms if (agent := agent_of(atom, env.agents))]
        return named[:1] or (env.agents if to_all else env.agents[:1])

    owned = {formula: owners(formula) for formula in formulas}
    return tuple(tuple(f for f in formulas if agent in owned[f]) for agent in env.agents)


def together(obligations: Obligations) -> tuple[str, ...]:
    """Only this conjunction decides a contract's masks, and not who promises what."""
    return tuple(sorted({formula for own in obligations for formula in own}))


def atoms_of(formulas: Iterable[str]) -> frozenset[str]:
    return frozenset(atom for formula in formulas for atom in reread(formula).atoms)


def name_of(obligations: Obligations) -> str:
    return hashlib.sha256("\n".join(together(obligations)).encode()).hexdigest()[:8]


def not_entailed(promises: Sequence[str], demands: Iterable[str]) -> list[str]:
    """The demands that some infinite word breaks while it keeps every promise."""
    conjunction = " & ".join(f"({promise})" for promise in promises) or "true"
    return [
        demand
        for demand in demands
        if demand not in promises and not implies(monitor(conjunction), monitor(demand))
    ]


def _split(formula: Formula) -> list[Formula]:
    inner = formula.operands
    if formula.op is Op.AND:
        return [part for operand in inner for part in _split(operand)]
    if formula.op is Op.ALWAYS:
        return [Formula(Op.ALWAYS, (part,)) for part in _split(inner[0])]
    if formula.op is Op.NOT and inner[0].op is Op.OR:
        return [part for f in inner[0].operands for part in _split(Formula(Op.NOT, (f,)))]
    return [formula]
