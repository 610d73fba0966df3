"""Telling whether an environment's rules are the same as they were."""

import ast
import functools
import hashlib
import importlib.metadata
import inspect
import platform
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmarl_ltl._core.dataflow import Trace
from jaxmarl_ltl.envs.caching import forget_rules, remembered
from jaxmarl_ltl.envs.labellers import labeller_of
from jaxmarl_ltl.envs.protocol import Environment

_PACKAGE = Path(__file__).parent.parent
_PROGRAMS: dict[Environment, str] = {}  # as last seen in this process


@dataclass(frozen=True)
class Fingerprint:
    """Digests of the rules and of their `view`, as traced programs with all their constants.

    Those ignore comments and names, and miss no change, but other `tools` may trace the same code
    otherwise. The `source` then decides: the user's modules without their comments, and the data
    that the class and those modules hold.
    """

    rules: str
    view: str
    tools: str
    source: str

    @classmethod
    def of(cls, env: Environment) -> "Fingerprint":
        rules, view = _programs(env)
        if _PROGRAMS.setdefault(env, rules + view) != rules + view:  # as when a map's file changed
            _PROGRAMS[env] = rules + view
            forget_rules()
        return cls(rules, view, tools_digest(), _source(env))

    def matches(self, other: "Fingerprint | None", views: bool = True) -> bool:
        """Nothing is known against a missing one."""
        if other is None or (self.rules == other.rules and (self.view == other.view or not views)):
            return True
        return self.tools != other.tools and self.source == other.source


@remembered(16)
def has_rules_of(env: Environment, kind: type[Environment]) -> bool:
    """Whether it is of that class, or of a subclass that plays just the same."""
    if type(env) is kind or not isinstance(env, kind):
        return type(env) is kind
    plain = kind.from_mapping({name: getattr(env, name) for name in kind.names()})
    return env.atoms == plain.atoms and _programs(env)[0] == _programs(plain)[0]


def _programs(env: Environment) -> tuple[str, str]:
    def play(reset_key: Any, step_key: Any, state: Any, actions: Any) -> tuple[Any, Any]:
        start = env.reset(reset_key)
        labels = env.initial_labels(state) if env.provides("initial_labels") else None
        rules = start, labels, env.action_mask(state), env.step(step_key, state, actions)
        return rules, (env.observe(state), env.global_state(state))

    with jax.default_matmul_precision(None), jax.default_prng_impl("threefry2x32"):
        key = jax.eval_shape(jax.random.key, 0)
        state, actions = jax.eval_shape(env.reset, key), np.zeros(env.num_agents, np.int32)
        trace = Trace(play, key, key, state, actions)
    rules, view = map(trace.digest, trace.outputs)
    names = env.agents, env.atoms, env.horizon, env.labels_its_start
    return _digest(rules, *(np.asarray(x).tolist() for x in names)), _digest(view)


@functools.cache
def tools_digest() -> str:
    """The library is among them: its environments raise `version` when their rules change."""
    files = sorted(_PACKAGE.rglob("*.py"))
    # The instructions of the processor decide the last bits of computed constants.
    machine = platform.machine(), np.show_config(mode="dicts").get("SIMD Extensions")
    versions: tuple[Any, ...] = jax.__version__, np.__version__, jax.default_backend(), machine
    versions += tuple(map(importlib.metadata.version, ("flax", "optax")))
    return _digest(*versions, jnp.result_type(float), *(path.read_bytes() for path in files))


def _source(env: Environment) -> str:
    classes = [kind for kind in type(env).__mro__ if is_users(kind.__module__)]
    members = [name for kind in classes for name in vars(kind) if not _is_internal(name)]
    data = [getattr(env, name, None) for name in members]
    return source_digest([*classes, labeller_of(env)[1]], data)


def source_digest(things: Iterable[Any], data: Iterable[Any] = ()) -> str:
    """Of the user's modules that define these, with those that they import and their constants."""
    homes = (getattr(getattr(x, "func", x), "__module__", "") for x in things)  # within a partial
    modules = _with_their_imports([sys.modules[name] for name in homes if is_users(name)])
    data = [*data]
    data += [x for module in modules for name, x in vars(module).items() if name.isupper()]
    code = sorted(map(_without_comments, modules))
    return _digest(*code, *(part for value in data for part in _plain_parts(value)))


def _is_internal(member: str) -> bool:
    return member.startswith("__") or (member.startswith("_") and hasattr(Environment, member))


def _with_their_imports(modules: list[ModuleType]) -> list[ModuleType]:
    found = list(dict.fromkeys(modules))
    for module in found:  # which grows meanwhile
        for value in list(vars(module).values()):
            is_named = isinstance(value, ModuleType | type) or inspect.isfunction(value)
            home = inspect.getmodule(value) if is_named else None
            if home and home not in found and is_users(home.__name__) and not _is_installed(home):
                found.append(home)
    return found


def is_users(module: str) -> bool:
    package = module.partition(".")[0] if module in sys.modules else _PACKAGE.name
    return package != _PACKAGE.name and package not in sys.stdlib_module_names - {"__main__"}


def _is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    folders = map(sysconfig.get_path, ("purelib", "platlib"))
    return file is None or any(Path(file).is_relative_to(folder) for folder in folders)


def _without_comments(module: ModuleType) -> str:
    try:
        return repr(_outline(ast.parse(inspect.getsource(module))))
    except (OSError, TypeError, SyntaxError):  # it was typed at a prompt
        return ""


def _outline(node: Any) -> Any:
    """A syntax tree without its empty parts, in which versions of Python differ."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    parts = (_outline(part) for _, part in ast.iter_fields(node))
    return type(node).__name__, *(part for part in parts if part not in (None, []))


def _is_docstring(line: Any) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def _plain_parts(value: Any) -> Iterator[Any]:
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
    return is_array and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
