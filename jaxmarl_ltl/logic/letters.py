"""The steps of a trace."""

from collections.abc import Collection, Mapping

from jaxmarl_ltl.errors import UserError

Letter = Collection[str] | Mapping[str, bool]
"""One step of a trace: the atoms that are true, or a truth value for each atom."""


def true_atoms(letter: Letter) -> frozenset[str]:
    """The atoms that a letter makes true."""
    if isinstance(letter, Mapping):
        return frozenset(atom for atom, value in letter.items() if value)
    if isinstance(letter, str) or not all(isinstance(atom, str) for atom in letter):
        raise UserError(
            f"A step of a trace is a set of atom names such as {{'a'}}, not {letter!r}."
        )
    return frozenset(letter)
