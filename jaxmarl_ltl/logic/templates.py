"""Formulas with `{agent}` in place of a name."""

from collections.abc import Sequence

_PLACEHOLDER = "{agent}"


def specialise(templates: Sequence[str], agents: Sequence[str]) -> tuple[str, ...]:
    """Each template once per agent and each concrete formula once, in order, without repeats.

    A string on its own is one template.
    """
    formulas = []
    for template in [templates] if isinstance(templates, str) else templates:
        if _PLACEHOLDER in template:
            formulas += [template.replace(_PLACEHOLDER, agent) for agent in agents]
        else:
            formulas.append(template)
    return tuple(dict.fromkeys(formulas))
