"""Telling whether a user's code still behaves as it did when a result was stored.

The digest of a function is that of the program which JAX hands to its compiler, with all its
constants. So it ignores comments, names and paths, and misses no change. Two kinds of code need
more than that. A Python callback is not part of the program, so the code that it can reach is
hashed too. And other tools may lower the same code to another program, so then the source decides.

The library's own environments need no digest, since they raise `version` when their rules change.
"""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.metadata
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxmarl_ltl._core.cache import forget_rules, remembered
from jaxmarl_ltl._core.dataflow import Trace
from jaxmarl_ltl._core.platforms import tracing_for
from jaxmarl_ltl._core.settings import field_names, from_mapping
from jaxmarl_ltl._core.user_code import (
    PACKAGE,
    code_digest,
    data_of,
    digest,
    members_of_class,
    source_digest,
    users_classes,
)
from jaxmarl_ltl.envs.optional import (
    AnyEnvironment,
    Events,
    HandcraftedReward,
    Labelling,
    Learning,
    provides,
)

T = TypeVar("T")
Call = tuple[Callable[..., object], tuple[object, ...]]  # a function and its arguments

RULES, VIEW, PLACES, EXPLORING_RESET = "rules", "view", "places", "exploring_reset"
POLICY, TRAINING = "policy", "training"
LOOP_BOUND = "loop_bound"  # a parameter that can stop a run, but that changes no result

_HOOKS = ("handcrafted_rewards", "exploring_reset", "elapsed", "places", "locate")
_FUNCTION_NAME = re.compile(r'\b(?:module|private|call) @("[^"]*"|[\w.$]+)')
_CALLBACK = re.compile(r"= stablehlo.custom_call @\w*callback")  # a debugging one has no result
_EMBEDDED_BYTES = "jax_embedded_constants_max_bytes"

_FIRST_SEEN: dict[int, tuple[str, str] | None] = {}  # by the id of a living environment
_LAST_SEEN: dict[AnyEnvironment, dict[str, str]] = {}
_IS_TRACING = contextvars.ContextVar("is_tracing_rules", default=False)


class Digest(NamedTuple):
    program: str
    source: str


@dataclass(frozen=True)
class Fingerprint:
    """A digest of each piece of the user's code that a result depends on.

    The pieces of an environment are its rules, its view and the hooks that only some runs use.
    Those of a user's network, optimiser, shaping or learner are the policy and the training.
    """

    pieces: Mapping[str, Digest] = dataclasses.field(default_factory=dict, hash=False)
    tools: str = ""

    @classmethod
    def of(cls, env: AnyEnvironment) -> "Fingerprint":
        """The fingerprint of an environment's rules, its view and all its hooks."""
        if not _is_users_environment(env):
            return cls()
        usual = getattr(type(env), LOOP_BOUND, None)
        if isinstance(usual, int) and getattr(env, LOOP_BOUND) != usual:
            env = dataclasses.replace(cast(Any, env), **{LOOP_BOUND: usual})
        source = _source_of(env)
        pieces = {RULES: Digest(rules_digest(env), source), VIEW: Digest(_view_digest(env), source)}
        pieces |= _hooks_of(env, source)
        _forget_if_changed(env, {name: own.program for name, own in pieces.items()})
        return cls(pieces, _tools_digest())

    @classmethod
    def of_parts(cls, parts: Mapping[str, object], calls: Mapping[str, Call]) -> "Fingerprint":
        """The fingerprint of a user's `parts`, which are given by role. It is taken from a call of
        the policy, and perhaps from a call of training."""
        sources = {role: source_digest([part]) for role, part in parts.items()}
        digests = {
            name: program_digest(function, *arguments, code=_parts_of(name, parts))
            for name, (function, arguments) in calls.items()
        }
        return cls(_pieces_of_parts(digests, sources), _tools_digest())

    @classmethod
    def from_json(
        cls, fields: Mapping[str, Any] | None, env: AnyEnvironment
    ) -> "Fingerprint | None":
        """As stored with a run of that environment. Format 1 stored none, and format 2 had a field
        for each piece, with a digest of another kind."""
        if not fields:
            return None
        if "pieces" in fields:
            pieces = {name: Digest(*own) for name, own in fields["pieces"].items()}
        elif "sources" in fields:
            pieces = _pieces_of_parts({x: fields[x] for x in (POLICY, TRAINING)}, fields["sources"])
        else:
            pieces = {name: Digest(fields[name], fields["source"]) for name in (RULES, VIEW)}
            is_edited = _is_users_environment(env) and _source_of(env) != fields["source"]
            if is_edited and _digests_of_format_2(env) == (fields[RULES], fields[VIEW]):
                return cls.of(env).using([])
        return cls(pieces, fields["tools"])

    def using(self, hooks: Collection[str]) -> "Fingerprint":
        """Without the hooks that a run does not use."""
        pieces = {name: own for name, own in self.pieces.items() if name in (RULES, VIEW, *hooks)}
        return dataclasses.replace(self, pieces=pieces)

    @property
    def rules(self) -> str:
        """The digest of the rules' program. Like `view`, it is empty for a shipped environment."""
        return self.pieces[RULES].program if RULES in self.pieces else ""

    @property
    def view(self) -> str:
        return self.pieces[VIEW].program if VIEW in self.pieces else ""

    def matches(self, other: "Fingerprint | None", views: bool = True) -> bool:
        """Whether the pieces that both have are the same. Without `views`, only the rules count."""
        if other is None:
            return True
        shared = [x for x in self.pieces.keys() & other.pieces.keys() if views or x == RULES]
        return all(
            ours.program == theirs.program
            or (self.tools != other.tools and ours.source == theirs.source)
            for ours, theirs in ((self.pieces[name], other.pieces[name]) for name in shared)
        )


def _parts_of(piece: str, by_role: Mapping[str, T]) -> dict[str, T]:
    """A policy depends on no optimiser and no shaping."""
    played = ("network", "learner")  # a seat's role has the seat's name after it
    return {k: x for k, x in by_role.items() if piece == TRAINING or k.startswith(played)}


def _pieces_of_parts(programs: Mapping[str, str], sources: Mapping[str, str]) -> dict[str, Digest]:
    return {
        name: Digest(program, digest(sorted(_parts_of(name, sources).items())))
        for name, program in programs.items()
    }


# Programs


def program_digest(function: Callable[..., object], *arguments: object, code: object = ()) -> str:
    """The digest of the program that JAX lowers for a CPU. If the program calls back into Python,
    the digest also covers all that can be reached from `code`, the user's code behind the
    function."""

    def flat(*leaves: object) -> list[object]:  # so that the names of fields play no part
        return jax.tree.leaves(function(*leaves))

    with _plain_lowering():
        traced = jax.jit(flat, keep_unused=True).trace(*arguments)
        text = traced.lower(lowering_platforms=("cpu",)).as_text()
    numbers: dict[str, int] = {}
    text = _FUNCTION_NAME.sub(lambda name: f"@{numbers.setdefault(name[1], len(numbers))}", text)
    return digest(text, code_digest(code) if _CALLBACK.search(text) else None)


@contextlib.contextmanager
def _plain_lowering() -> Iterator[None]:
    """Pin the settings of JAX that change a program, but not the code that it came from."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        stack.enter_context(tracing_for("cpu"))  # an accelerator's code gives the same results
        stack.enter_context(jax.default_matmul_precision(None))
        stack.enter_context(jax.default_prng_impl("threefry2x32"))
        stack.enter_context(jax.threefry_partitionable(True))
        if (most := jax.config.values.get(_EMBEDDED_BYTES)) is not None:
            stack.callback(jax.config.update, _EMBEDDED_BYTES, most)
            jax.config.update(_EMBEDDED_BYTES, 2**31 - 1)  # so that every constant is in the text
        yield


def abstract_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


@functools.cache
def _tools_digest() -> str:
    """The digest of whatever else decides the program that a user's code is lowered to.

    That code calls the library's, and a processor decides the last bits of computed constants.
    """
    versions = map(importlib.metadata.version, ("jax", "jaxlib", "numpy", "flax", "optax"))
    ramp = np.linspace(0.1, 9, 1000, dtype=np.float32)
    arithmetic = [function(ramp).tobytes() for function in (np.exp, np.log, np.sin, np.tanh)]
    library = [path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))]
    machine = sys.version_info[:2], jax.default_backend(), jax.dtypes.canonicalize_dtype(float)
    return digest(*versions, *machine, *arithmetic, *library)


# Environments


def rules_digest(env: AnyEnvironment) -> str:
    """The digest of all that decides how the game goes: everything but what agents observe."""
    rules = functools.partial(_rules, env)
    return digest(program_digest(rules, *_arguments(env), code=_code_of(env)), *_names_in(env))


def _view_digest(env: AnyEnvironment) -> str:
    return program_digest(functools.partial(_view, env), _abstract_state(env), code=_code_of(env))


def _digests_of_format_2(env: AnyEnvironment) -> tuple[str, str] | None:
    """They show that an edit of the user's modules has left the rules and the view as they were."""
    with contextlib.suppress(Exception), _plain_lowering():  # if not, the source decides
        trace = Trace(lambda *xs: (_rules(env, *xs), _view(env, xs[2])), *_arguments(env))
        rules, view = map(trace.digest, trace.outputs)
        return digest(rules, *_names_in(env)), digest(view)
    return None


def _rules(
    env: AnyEnvironment, reset_key: Array, step_key: Array, state: PyTree, actions: Array
) -> PyTree:
    start = env.reset(reset_key)
    labels = Labelling(env).initial_labels(state) if provides(env, "initial_labels") else None
    return start, labels, env.action_mask(state), env.step(step_key, state, actions)


def _view(env: AnyEnvironment, state: PyTree) -> PyTree:
    return env.observe(state), env.global_state(state)


def _arguments(env: AnyEnvironment) -> tuple[object, ...]:
    space = env.joint_action_space
    actions = np.zeros((env.num_agents, *space.shape), space.dtype)
    return abstract_key(), abstract_key(), _abstract_state(env), actions


def _names_in(env: AnyEnvironment) -> list[object]:
    names = env.agents, env.atoms, env.horizon, Labelling(env).labels_its_start
    return [np.asarray(x).tolist() for x in names]


def _abstract_state(env: AnyEnvironment) -> object:
    return jax.eval_shape(env.reset, abstract_key())


def as_first_seen(env: AnyEnvironment) -> tuple[str, str] | None:
    """The digests of a user's environment, from when this object was first hashed or compared.

    Equal environments share compiled code, models and shields. Equal parameters are not enough
    for that, since the rules may read a file or a global that has changed in between.
    """
    if id(env) not in _FIRST_SEEN and _is_users_environment(env) and not _IS_TRACING.get():
        token, found = _IS_TRACING.set(True), None
        try:
            # Whatever is wrong with the rules is reported by the code that plays or checks them.
            with contextlib.suppress(Exception), jax.core.eval_context():
                found = rules_digest(env), _view_digest(env)
        finally:
            _IS_TRACING.reset(token)
        _FIRST_SEEN[id(env)] = found
        weakref.finalize(env, _FIRST_SEEN.pop, id(env), None)
    return _FIRST_SEEN.get(id(env))


def _forget_if_changed(env: AnyEnvironment, programs: dict[str, str]) -> None:
    """An environment can behave otherwise than before, as when a global that it reads changes."""
    now = programs[RULES], programs[VIEW]
    if as_first_seen(env) not in (now, None) or _LAST_SEEN.get(env, programs) != programs:
        _FIRST_SEEN[id(env)] = now
        forget_rules()
    _LAST_SEEN[env] = programs


@remembered(16)
def has_rules_of(env: AnyEnvironment, kind: type) -> bool:
    """Whether it is of that class, or of a subclass that plays just the same."""
    if type(env) is kind or not isinstance(env, kind):
        return type(env) is kind
    plain: object = from_mapping(kind, {name: getattr(env, name) for name in field_names(kind)})
    return rules_digest(env) == rules_digest(plain)


def reward_hook(name: str) -> str:
    return f"reward {name.lower()}"


def _hooks_of(env: AnyEnvironment, source: str) -> dict[str, Digest]:
    """The pieces that only some runs use."""
    offered, found = Learning(env), {}

    def add(
        name: str, function: Callable[..., object], *arguments: object, pay: object = None
    ) -> None:
        with contextlib.suppress(Exception):  # a run that uses a broken hook fails by itself
            program = program_digest(function, *arguments, code=pay or _code_of(env, without=()))
            found[name] = Digest(program, digest(source, source_digest([pay])))

    def explore(key: Array) -> object:
        return (state := offered.exploring_reset(key)), offered.elapsed(state)

    if provides(env, "exploring_reset"):
        add(EXPLORING_RESET, explore, abstract_key())
    if provides(env, "locate"):
        asked = jax.ShapeDtypeStruct((env.num_agents, 1, len(env.atoms)), bool)
        add(PLACES, offered.locate, _abstract_state(env), asked)
    for name, reward in offered.handcrafted_rewards.items():
        facts = np.zeros(len(env.atoms), bool), np.float32(0), np.False_
        memory = np.zeros(reward.memory_bits, bool)
        add(reward_hook(name), _paying(env, reward), *facts, memory, pay=reward.pay)
    return found


def _paying(env: AnyEnvironment, reward: HandcraftedReward) -> Callable[..., object]:
    def pay(labels: Array, native: Array, done: Array, memory: Array) -> object:
        named = dict(zip(env.atoms, labels, strict=True))
        return [reward.pay(Events(agent, named, native, done), memory) for agent in env.agents]

    return pay


def _is_users_environment(env: AnyEnvironment) -> bool:
    return hasattr(env, "_labeller") or bool(users_classes(type(env)))


def _code_of(env: AnyEnvironment, without: Collection[str] = _HOOKS) -> list[object]:
    """The members that the user wrote, and the data that the environment was given."""
    members = members_of_class(type(env)) | data_of(env)
    return [getattr(env, "_labeller", None), *(x for k, x in members.items() if k not in without)]


def _source_of(env: AnyEnvironment) -> str:
    classes = users_classes(type(env))
    names = [x for kind in classes for x in vars(kind) if x[:2] != "__" and x != "_has_own_init"]
    data = [getattr(env, name, None) for name in names]
    return source_digest([*classes, getattr(env, "_labeller", None)], data)
