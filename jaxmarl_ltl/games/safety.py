"""What must never happen."""

import warnings
from collections.abc import Sequence

from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._settings import convert
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.errors import ObjectiveWarning, located
from jaxmarl_ltl.games.specs import describe_fixed_verdict
from jaxmarl_ltl.logic import Automaton, compile_safety, parse_formula, specialise


@struct.dataclass
class SafetyState:
    monitors: Int[Array, "formulas"]
    reported: Bool[Array, ""]  # a time step has shown this episode's violation


def safety_formulas(templates: Sequence[str], env: Environment) -> tuple[str, ...]:
    """The instances of the templates. Their conjunction is the global formula."""
    return specialise(convert("safety", templates, tuple[str, ...]), env.agents, env.placeholders)


def compile_instance(formula: str, env: Environment) -> Automaton:
    """Its monitor, with a warning if play cannot affect the verdict."""
    with located("In the safety formula"):
        automaton = compile_safety(parse_formula(formula, env.atoms))
    if problem := describe_fixed_verdict(automaton):
        warnings.warn(f"The safety formula {formula} {problem}.", ObjectiveWarning, stacklevel=4)
    return automaton
