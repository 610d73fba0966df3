"""Digests of a user's Python code: of its source text, and of the bytecode that it can reach."""

import ast
import dis
import functools
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxmarl_ltl._core.batching import is_key

PACKAGE = Path(__file__).parents[1]
_FIRST_SEEN_EMPTY: dict[int, object] = {}  # holding each one keeps its id from being used again


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


# Source text. Stored runs are recognised by this digest under other tools, so it must not change.


def source_digest(things: Iterable[object], data: Iterable[object] = ()) -> str:
    """The digest of the user's modules that define these things, with the modules that they import
    and their constants."""
    homes = (getattr(getattr(x, "func", x), "__module__", "") for x in things)  # within a partial
    modules = _with_their_imports([sys.modules[name] for name in homes if is_users(name)])
    data = [*data]
    data += [x for module in modules for name, x in vars(module).items() if name.isupper()]
    code = sorted(map(_without_comments, modules))
    return digest(*code, *(part for value in data for part in _plain_parts(value)))


def _with_their_imports(modules: list[ModuleType]) -> list[ModuleType]:
    found = list(dict.fromkeys(modules))
    for module in found:  # which grows meanwhile
        for value in list(vars(module).values()):
            is_named = isinstance(value, ModuleType | type) or inspect.isfunction(value)
            home = inspect.getmodule(value) if is_named else None
            if home and home not in found and is_users(home.__name__) and not _is_installed(home):
                found.append(home)
    return found


def _without_comments(module: ModuleType) -> str:
    try:
        return repr(_outline(ast.parse(inspect.getsource(module))))
    except (OSError, TypeError, SyntaxError):  # it was typed at a prompt
        return ""


def _outline(node: object) -> object:
    """A syntax tree without its empty parts, in which versions of Python differ."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    parts = (_outline(part) for _, part in ast.iter_fields(node))
    return type(node).__name__, *(part for part in parts if part not in (None, []))


def _is_docstring(line: object) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _plain_parts(value: object) -> Iterator[object]:
    """Numbers, text and arrays. A path is none of them, since it differs between machines."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _plain_parts(item)
    elif isinstance(value, str):
        yield from [] if Path(value).is_absolute() else [value]
    elif isinstance(value, int | float) or _is_numeric(value):
        yield np.asarray(value).tolist()


def _is_numeric(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    return is_array and not is_key(value)


# Python code that JAX does not trace


def code_digest(code: object) -> str:
    """The digest of some functions' bytecode, and of the user's code and data that they can reach.

    Comments play no part. What a function reads from a file when it is called is missed.
    """
    return digest(*_reached(code, (), {}))


def _reached(value: object, names: tuple[str, ...], seen: dict[object, object]) -> Iterator[object]:
    """Of a module, only the attributes with these `names` can be reached."""
    if isinstance(value, str):  # a path differs between machines
        yield "" if Path(value).is_absolute() else value
    elif isinstance(value, int | float | bytes | None):
        yield value
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        yield digest(np.asarray(jax.random.key_data(value) if is_key(value) else value).tolist())  # type: ignore[arg-type]
    elif (id(value), names) not in seen:
        seen[id(value), names] = value  # which keeps its id from being used again
        if inspect.isfunction(value) and not _is_library(value):
            names = tuple(_names(value.__code__))
        for member in _members(value, names):
            yield from _reached(member, names, seen)


def _members(value: object, names: tuple[str, ...]) -> list[object]:
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, dict | list | set) and (not value or id(value) in _FIRST_SEEN_EMPTY):
        _FIRST_SEEN_EMPTY[id(value)] = value  # a cache or a log, which fills as the function runs
        return []
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, set | frozenset):
        return [*sorted(map(code_digest, value))]
    if isinstance(value, list | tuple):
        return [*value]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        enclosed = [*inspect.getclosurevars(value).nonlocals.values()]
        if _is_library(value):  # it may be a decorator's wrapper of the user's function
            return [value.__qualname__, *filter(callable, enclosed)]
        written = {x.argval for x in dis.get_instructions(value) if x.opname == "STORE_GLOBAL"}
        read = [value.__globals__.get(x) for x in _names(value.__code__) if x not in written]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *enclosed, *read]
    if inner := _wrapped(value):
        return [inner]
    if _is_library(value):
        return [getattr(value, "__name__", None)]
    if isinstance(value, ModuleType):
        return [vars(value).get(name) for name in names]
    if isinstance(value, type):
        return [*members_of_class(value).values()]
    return [type(value), *data_of(value).values()]


def members_of_class(kind: type) -> dict[str, object]:
    """The methods and data that the user wrote, without what Python and dataclasses add."""
    members = {k: x for base in users_classes(kind)[::-1] for k, x in vars(base).items()}
    return {k: x for k, x in members.items() if k[:2] != "__" or k in ("__init__", "__call__")}


def data_of(instance: object) -> dict[str, object]:
    """A cached property counts by its function, whether or not it has been computed yet."""
    return {
        name: value
        for name, value in sorted(getattr(instance, "__dict__", {}).items())
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def _wrapped(value: object) -> object:
    """The function inside a cache, a `np.vectorize`, a static method or a property."""
    if not (isinstance(value, property | functools.cached_property) or callable(value)):
        return None
    found = (getattr(value, name, None) for name in ("__wrapped__", "pyfunc", "fget", "func"))
    return next(filter(callable, found), None)


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that it mentions, also in the functions that it defines."""
    inner = [own for own in code.co_consts if isinstance(own, CodeType)]
    return [*code.co_names, *(name for own in inner for name in _names(own))]


def _is_library(value: object) -> bool:
    """Code that was typed at a prompt or in a notebook has no file, and is the user's."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    module = sys.modules.get(name or type(value).__module__)
    if module is None:
        return False
    return not is_users(module.__name__) or (hasattr(module, "__file__") and _is_installed(module))


def users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_users(base.__module__)]


def is_users(module: str) -> bool:
    """Whether the module is neither this library's nor Python's."""
    package = module.partition(".")[0] if module in sys.modules else PACKAGE.name
    return package != PACKAGE.name and package not in sys.stdlib_module_names - {"__main__"}


def _is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    folders = map(sysconfig.get_path, ("purelib", "platlib"))
    return file is None or any(Path(file).is_relative_to(folder) for folder in folders)
