"""A user's functions, classes and networks in stored files: by name, and never by their code.

Looking one up imports nothing. It finds what this process was given, or has imported.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from jaxmarl_ltl.errors import UserError

Description = Any
"""JSON. A thing has a `name`; a Flax module has `fields` too, and what is unnamed a `digest`."""

_GIVEN: dict[str, Any] = {}


def describe(thing: Any) -> Description:
    """From now on the description means this thing, even if an earlier one had the same."""
    _GIVEN[spelled(description := _description(thing))] = thing
    return description


def spelled(description: Description) -> str:
    if isinstance(description, list):
        return f"[{', '.join(map(spelled, description))}]"
    if not isinstance(description, dict):
        return repr(description)
    if "fields" in description:
        fields = (f"{name}={spelled(value)}" for name, value in description["fields"].items())
        return f"{description['name']}({', '.join(fields)})"
    return "#".join(description.values())


def look_up(description: Description, role: str) -> Any:
    if not isinstance(description, dict):
        is_list = isinstance(description, list)
        return tuple(look_up(x, role) for x in description) if is_list else description
    if (text := spelled(description)) in _GIVEN:
        return _GIVEN[text]
    home, _, name = description["name"].partition(":")
    module = sys.modules.get("__main__" if home == _script() else home)
    members = [*vars(module).values()] if module and not _is_standard(home) else []
    members += [x for kind in members if isinstance(kind, type) for x in vars(kind).values()]
    for member in filter(callable, members):
        if _name(member) != description["name"]:
            continue
        if _description(member) == description:
            return member
        if "fields" in description and isinstance(member, type) and issubclass(member, nn.Module):
            with contextlib.suppress(UserError):  # an instance may yet have a name of its own
                return member(**{k: look_up(x, role) for k, x in description["fields"].items()})
    if module is None and "<" not in name:
        how = f"If you trust it, pass --import {home}, or in Python import it first."
    else:
        how = "Define it at the top of that module, or pass it to `train` again in this program."
    raise UserError(
        f"its {role} is {text}, which is not imported, and stored files never cause an "
        f"import. {how}"
    )


def _description(thing: Any) -> Description:
    if (
        thing is None
        or isinstance(thing, str | int)
        or (isinstance(thing, float) and math.isfinite(thing))
    ):
        return thing
    if type(thing) in (tuple, list):
        return list(map(_description, thing))
    if isinstance(thing, nn.Module):
        fields = (
            x for x in dataclasses.fields(thing) if x.init and x.name not in ("name", "parent")
        )
        chosen = (x.name for x in fields if getattr(thing, x.name) is not x.default)
        return {
            "name": _name(thing),
            "fields": {x: _description(getattr(thing, x)) for x in chosen},
        }
    if "<" not in getattr(thing, "__qualname__", "<"):
        return {"name": _name(thing)}
    digest = hashlib.sha256(repr(list(_constants(thing, 32))).encode())
    return {"name": _name(thing), "digest": digest.hexdigest()[:8]}


def _name(thing: Any) -> str:
    thing = thing.func if isinstance(thing, functools.partial) else thing
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    home = getattr(named, "__module__", None)
    return f"{_script() if home == '__main__' else home}:{named.__qualname__}"


def _constants(thing: Any, depth: int) -> Iterator[Any]:
    """What tells closures apart, such as two optimisers. What can change later is left out."""
    inner: Iterable[Any] = ()
    if isinstance(thing, str | int | float):
        yield thing
    elif isinstance(thing, jax.Array):
        yield jax.random.key_data(thing).tolist() if thing.dtype.kind == "V" else thing.tolist()
    elif isinstance(thing, tuple):
        inner = thing
    elif isinstance(thing, functools.partial):
        inner = thing.func, *thing.args, *thing.keywords.items()
    elif inspect.isfunction(thing):
        yield thing.__qualname__
        code = thing.__code__
        if code.co_name == "<lambda>":
            yield [*code.co_names, *(x for x in code.co_consts if isinstance(x, str | int | float))]
        inner = *(thing.__defaults__ or ()), *(c.cell_contents for c in thing.__closure__ or ())
    for part in inner if depth else ():
        yield from _constants(part, depth - 1) if part is not thing else ()


def _script() -> str:
    """The name under which the running program's file would be imported."""
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "__main__").stem


def _is_standard(module: str) -> bool:
    return module != _script() and module.partition(".")[0] in sys.stdlib_module_names
