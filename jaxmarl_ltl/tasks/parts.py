"""The `[parts]` section of a task, and algorithms by name: what a user brings of their own."""

import collections.abc
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import optax

from jaxmarl_ltl._core.settings import Settings
from jaxmarl_ltl.errors import UserError, located, resolve_name
from jaxmarl_ltl.learners.algorithms import ALGORITHMS, Algorithm
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.tasks.descriptions import Description, describe, look_up, spelled
from jaxmarl_ltl.tasks.own_envs import import_member

_KINDS: Mapping[str, tuple[Any, str]] = {
    "network": (nn.Module, "a Flax module"),
    "optimizer": (optax.GradientTransformation, "an optimiser of Optax, such as optax.adam(1e-3)"),
}
AlgorithmLike = str | type[Learner]


class Unloaded(NamedTuple):
    """Stands for a stored run's part that only training needs."""

    description: Description


@dataclass(frozen=True)
class Parts(Settings):
    """A callback changes no result, so it is not stored."""

    network: Any = None
    optimizer: Any = None
    labeller: Any = None
    shaping: Any = None
    callback: Any = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Description]) -> "Parts":
        played = {"network", "labeller"} & stored.keys()
        found = {name: checked_part(name, look_up(stored[name], name)) for name in played}
        return cls(**{name: Unloaded(x) for name, x in stored.items()} | found)

    def to_json(self) -> dict[str, Description]:
        parts = {k: x for k, x in vars(self).items() if x is not None and k != "callback"}
        return {
            k: x.description if isinstance(x, Unloaded) else describe(x) for k, x in parts.items()
        }

    def loaded(self, *names: str) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in names}
        return {k: x for k, x in parts.items() if x is not None and not isinstance(x, Unloaded)}


def read_part(name: str, value: Any, folder: Path) -> Any:
    """As it was given, or imported from `module:name`. A network's class stands for an instance."""
    if isinstance(value, str):
        with located(f"'{name}'"):
            value = import_member(value, folder)
    if name == "network" and isinstance(value, type) and issubclass(value, nn.Module):
        try:
            value = value()
        except TypeError as error:
            raise UserError(f"'network' needs an instance, since {error}.") from None
    return value if value is None else checked_part(name, value)


def checked_part(name: str, value: Any) -> Any:
    kind, words = _KINDS.get(name, (collections.abc.Callable, "a function"))
    if not isinstance(value, kind):
        raise UserError(f"'{name}' must be {words}, or its name as module:name, not {value!r}.")
    return value


def algorithm_name(algorithm: AlgorithmLike, folder: Path = Path()) -> str:
    """The lasting name of a shipped algorithm, a learner's class, or `module:Class`."""
    given: Any = algorithm
    if isinstance(given, str) and ":" in given:
        with contextlib.suppress(UserError):
            if algorithm_named(given):
                return given
        given = import_member(given, folder)
    elif isinstance(given, str):
        return resolve_name("algorithm", given, ALGORITHMS)
    _learner(given)
    return spelled(describe(given))


def algorithm_named(name: str) -> Algorithm:
    """It imports nothing."""
    if ":" not in name:
        return ALGORITHMS[resolve_name("algorithm", name, ALGORITHMS)]
    description = dict(zip(("name", "digest"), name.split("#"), strict=False))
    return _learner(look_up(description, "learner"))


def _learner(kind: Any) -> Algorithm:
    if not (isinstance(kind, type) and issubclass(kind, Learner)):
        raise UserError(f"An algorithm is a name or a subclass of jl.Learner, not {kind!r}.")
    return Algorithm.of(kind)
