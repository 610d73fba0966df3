"""Which agent an atom is about."""

from collections.abc import Iterable


def agent_of(atom: str, agents: Iterable[str]) -> str | None:
    """The longest name that it begins with, since one agent's may begin with another's."""
    return max((agent for agent in agents if atom.startswith(f"{agent}_")), key=len, default=None)
