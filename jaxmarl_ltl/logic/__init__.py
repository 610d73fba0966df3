"""Finite-trace temporal logic: formulas, their meaning, automata and monitors."""

from jaxmarl_ltl.logic.automaton import Automaton
from jaxmarl_ltl.logic.compiler import compile_formula
from jaxmarl_ltl.logic.formula import Formula
from jaxmarl_ltl.logic.monitors import Monitors
from jaxmarl_ltl.logic.parser import parse_formula
from jaxmarl_ltl.logic.semantics import holds

__all__ = ["Automaton", "Formula", "Monitors", "compile_formula", "holds", "parse_formula"]
