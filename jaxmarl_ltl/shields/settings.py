"""The `[shield]` section of a task."""

from dataclasses import dataclass
from typing import Annotated, Literal

from jaxmarl_ltl._core.settings import Between, Count, Settings

Kind = Literal["factorised", "joint", "contract"]


@dataclass(frozen=True)
class ShieldSettings(Settings):
    """Formulas here are templates, as `safety` is.

    goal: a condition on one state, which the masks should leave within reach.
    rectangles: "goal" keeps a shortest way to the goal open, and "largest" ignores it.
    abstraction: what the shield knows of the state. "auto" is the finest there is.
    factorised: what agents enforce alone, in place of their parts of the safety formula.
    profiles: obligations to certify, in place of a search.
    entailment: whether obligations must imply the safety formula, or only ensure it in the model.
    alphabets, alphabet: the atoms of extra obligations; a list replaces every agent's.
    depth, weak_until: how deep extra obligations nest, and whether they may use `W`.
    max_candidates, max_extras, max_profiles: how many extra obligations the search considers,
        how many it adds to one profile, and how many profiles it tries.
    duplicates: on which states two profiles' masks are compared.
    max_states: of the model, and of its product with any profile's monitors.
    """

    kind: Literal[Kind, None] = None
    goal: tuple[str, ...] = ()
    rectangles: Literal["goal", "largest"] = "goal"
    abstraction: str = "auto"
    factorised: tuple[str, ...] = ()
    profiles: tuple[tuple[str, ...], ...] = ()
    entailment: Literal["logical", "model"] = "logical"
    alphabets: Literal["local", "diagnostic"] = "local"
    alphabet: tuple[str, ...] = ()
    depth: Annotated[int, Between(1, 3)] = 1
    weak_until: bool = False
    max_candidates: Count = 256
    max_extras: Annotated[int, Between(0)] = 2
    max_profiles: Count = 64
    duplicates: Literal["reachable", "winning"] = "reachable"
    max_states: Count = 500_000

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "abstraction", self.abstraction.lower())
