"""Errors and warnings that are addressed to the user."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class UserError(ValueError):
    """A mistake in the input. The command prints the message alone and exits with status 2."""


class FormulaError(UserError):
    """A formula that cannot be read, is past a limit, or names an unknown atom."""


class ConformanceError(UserError):
    """An environment breaks the protocol."""

    @classmethod
    def of(cls, problem: str) -> "ConformanceError":
        return cls(f"The environment breaks the protocol: {problem}.")


class TrainingError(UserError):
    """Training cannot go on: it diverged, or a checkpoint could not be written."""


class ObjectiveWarning(UserWarning):
    """An objective whose verdict cannot depend on what the agents do."""


class EvaluationWarning(UserWarning):
    """A profile of a batch could not be played."""


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Start the message of any `UserError` with where the mistake is, keeping its class."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"{place}: {error}") from None


def check_format(found: object, newest: int) -> None:
    """Every format up to the newest can be read."""
    if found not in range(1, newest + 1):
        raise UserError(
            f"it has format {found}, and this release reads up to {newest}. Upgrade jaxmarl-ltl."
        )


def nearest(name: str, valid: Iterable[str]) -> str | None:
    """The valid name most like `name`, or None if there are none."""
    by_lower = {candidate.lower(): candidate for candidate in valid}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0)
    return by_lower[matches[0]] if matches else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, and all of them when they are few."""
    names = list(valid)
    if not names:
        return "There are none to choose from."
    choices = f" Choose from: {', '.join(names)}." if 1 < len(names) <= 8 else ""
    return f"Did you mean '{nearest(name, names)}'?{choices}"


def resolve_name(kind: str, name: str, valid: Iterable[str]) -> str:
    """The valid name that `name` spells, in any letter case."""
    names = list(valid)
    for candidate in names:
        if candidate.lower() == str(name).lower():
            return candidate
    raise UserError(f"Unknown {kind} '{name}'. {suggest(str(name), names)}")
