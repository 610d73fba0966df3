"""Formulas with `{agent}` in place of a name."""

from collections.abc import Mapping, Sequence


def specialise(
    templates: Sequence[str], agents: Sequence[str], others: Mapping[str, Sequence[str]] = {}
) -> tuple[str, ...]:
    """Each template once per agent and each concrete formula once, in order, without repeats.

    A string on its own is one template. `others` has the names that further placeholders take.
    """
    formulas = [templates] if isinstance(templates, str) else list(templates)
    for placeholder, names in {"agent": agents, **others}.items():
        mark = f"{{{placeholder}}}"
        formulas = [
            formula.replace(mark, name)
            for formula in formulas
            for name in (names if mark in formula else [""])
        ]
    return tuple(dict.fromkeys(formulas))
