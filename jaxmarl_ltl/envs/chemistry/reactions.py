"""The compounds and reactions of each Chemistry variant."""

from typing import NamedTuple

SYMBOLS = {  # in the order of their ids; `activated` cannot be drawn on a map
    "empty": ".",
    "activated": "",
    "ax": "a",
    "bx": "b",
    "cx": "c",
    "food1": "1",
    "energy": "*",
    "x": "x",
    "iy": "I",
    "ay": "A",
    "by": "B",
    "cy": "C",
    "food2": "2",
    "y": "y",
    "ix": "i",
    "az": "p",
    "bz": "q",
    "cz": "r",
    "food3": "3",
    "distractor": "d",
}
EMPTY, ACTIVATED = 0, 1
STABLE = ("x", "y", "food1", "food2", "food3", "distractor")

VARIANTS = (
    "two_metabolic_cycles",
    "two_metabolic_cycles_with_distractors",
    "three_metabolic_cycles",
    "three_metabolic_cycles_with_plentiful_distractors",
)


class Reaction(NamedTuple):
    """The k-th product replaces the k-th reactant in its slot."""

    name: str
    reactants: tuple[str, ...]
    products: tuple[str, ...]


def _parse(table: str) -> tuple[Reaction, ...]:
    rows = (line.replace("_", "empty").split() for line in table.strip().splitlines())
    return tuple(
        Reaction(row[0], tuple(row[1 : row.index("->")]), tuple(row[row.index("->") + 1 :]))
        for row in rows
    )


_TWO_CYCLES = _parse("""
    R1x              ax bx _       ->  bx cx food1
    R2x              bx cx energy  ->  cx ax energy
    R3x              cx ax _ _     ->  ax bx x iy
    R1y              ay by _       ->  by cy food2
    R2y              by cy energy  ->  cy ay energy
    R3y              cy ay _ _     ->  ay by y ix
    MetabolizeFood1  food1         ->  _
    MetabolizeFood2  food2         ->  _
    MetabolizeXY     x y           ->  energy energy
    SpawnFood1       _             ->  food1
    SpawnFood2       _             ->  food2
    InhibitX         x ix          ->  _ _
    InhibitY         y iy          ->  _ _
    DissipateIX      ix ix         ->  _ _
    DissipateIY      iy iy         ->  _ _
    DissipateEnergy  energy        ->  _
""")
_THIRD_CYCLE = _parse("""
    R1z              az bz _       ->  bz cz food3
    R2z              bz cz energy  ->  cz az _
    R3z              cz az _ _     ->  az bz food1 food2
    MetabolizeFood3  food3         ->  _
""")
_HOLDING = _parse("Holding  distractor  ->  distractor")


def reactions_of(variant: str) -> tuple[Reaction, ...]:
    return _TWO_CYCLES + _THIRD_CYCLE * ("three" in variant) + _HOLDING * ("distractor" in variant)


def compounds_of(reactions: tuple[Reaction, ...]) -> tuple[str, ...]:
    """A variant numbers its compounds consecutively."""
    used = {"activated"}.union(*(reaction.reactants for reaction in reactions))
    return tuple(name for name in SYMBOLS if name in used)
