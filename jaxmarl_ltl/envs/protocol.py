"""What every environment provides. The optional parts are in `optional.py`."""

import dataclasses
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, UInt8

from jaxmarl_ltl._core.settings import convert_fields, field_names, from_mapping
from jaxmarl_ltl._core.spaces import ActionSpace, Discrete, JointSpace
from jaxmarl_ltl._core.spaces import Box as Box
from jaxmarl_ltl._core.user_code import is_users
from jaxmarl_ltl.envs import distributions
from jaxmarl_ltl.envs.fingerprints import as_first_seen
from jaxmarl_ltl.envs.optional import PROTOCOL_OF, Varying, provides
from jaxmarl_ltl.errors import UserError

State = TypeVar("State")
Noise = TypeVar("Noise")
Env = TypeVar("Env", bound="Environment")

NoNoise = UInt8[Array, ""]  # always 0: there is nothing to draw, but `vmap` needs an array

NO_LIMIT = 2**31 - 1
"""The `horizon` of an environment whose step limit is switched off."""

MOST_ATOMS = 1_000_000

OVERFLOW = (
    "A step needed more turns of a loop than the rules take on an accelerator. Raise the "
    "environment's 'loop_bound', or use a CPU."
)

WRAP = "To use a JaxMARL environment, return it from `make` in a subclass of jl.FromJaxMARL."

DEFINED: dict[str, type["Environment"]] = {}
"""The newest subclass of each `module:Class`, so that a name can be resolved with no import."""


@struct.dataclass
class Outcome:
    """What one step produced: rewards, labels, and whether the episode ended.

    Attributes:
        rewards: The environment's own reward for each agent.
        labels: The truth value of each atom, in the order of `Environment.atoms`.
        terminated: Whether the rules ended the episode.
        truncated: Whether the step limit ended the episode.
        overflow: Rules that cut a loop short should set this when the bound was too small. Training
            and evaluation then stop, and exact methods refuse the game.
    """

    rewards: Float[Array, "agents"]
    labels: Bool[Array, "atoms"]  # in the order of `Environment.atoms`
    terminated: Bool[Array, ""]
    truncated: Bool[Array, ""]
    overflow: Bool[Array, ""] | None = None

    @property
    def done(self) -> Bool[Array, ""]:
        return self.terminated | self.truncated

    @property
    def overflowed(self) -> Bool[Array, ""]:
        """Whether a loop was cut short. It is false for rules that bound no loop."""
        return jnp.bool_(False) if self.overflow is None else self.overflow

    def paying(self, rewards: Float[Array, "agents"]) -> "Outcome":
        """Return a copy with these rewards. After an overflow they are NaN, so that it is
        noticed."""
        paid = rewards if self.overflow is None else jnp.where(self.overflow, jnp.nan, rewards)
        return dataclasses.replace(self, rewards=paid)


@dataclass(frozen=True)
class Environment(ABC, Generic[State, Noise]):
    """The rules of a game. Subclass it as a frozen dataclass, whose fields are the parameters.

    The methods are pure functions of one episode, and arrays have the agents on their first axis.
    Chance is kept apart from the rules: `sample_noise` makes every random draw of a step, and
    `transition` is deterministic. `check_env` tests a subclass against these requirements.

    Exact values and most shields need an *enumerable* environment, whose starts and noise can be
    listed. The best way to get one is to define `noise_distribution` in place of `sample_noise`,
    and `reset_distribution` in place of a random `reset`. A sampler that ignores its key can be
    listed too.

    All other members are optional, and are described by the protocols in
    `jaxmarl_ltl.envs.optional`. Define only those that you need. A parameter can have any name that
    does not hide a method which the library calls. A parameter that a hand-written `__init__` sets
    cannot be stored in a run.
    """

    version: ClassVar[int]
    """The version of the rules, which every run stores. Raise it to set earlier runs apart."""

    _has_own_init: ClassVar[bool] = False
    _may_be_parameters: ClassVar[tuple[str, ...]] = ()  # properties that a field may replace

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _refuse_clashes(cls)
        DEFINED[f"{cls.__module__}:{cls.__name__}"] = cls
        cls._has_own_init |= "__init__" in vars(cls)  # `dataclass` has not added its own yet
        # Equal environments share compiled code, so no parameter may be left out of equality.
        derived: dict[str, Any] = {"__eq__": _equal, "__hash__": _hash}
        for declaration, methods in DERIVED.items():
            derived |= methods if declaration in vars(cls) else {}
        for name, method in derived.items():
            if vars(cls).get(name) is None:
                setattr(cls, name, method)

    def __post_init__(self) -> None:
        convert_fields(self)

    if not TYPE_CHECKING:  # the library names the protocol that it uses, as in `Drawing(env).frame`

        def __getattr__(self, name):
            if name in PROTOCOL_OF:
                return getattr(PROTOCOL_OF[name](self), name)
            if name in _HELPERS:
                return partial(_HELPERS[name], self)
            return object.__getattribute__(self, name)  # which raises the original error

    @property
    @abstractmethod
    def agents(self) -> tuple[str, ...]:
        """The names of the agents, in the order of the arrays."""

    @property
    def num_agents(self) -> int:
        return len(self.agents)

    @property
    def action_space(self) -> ActionSpace | Mapping[str, ActionSpace] | Sequence[ActionSpace]:
        """The actions of an agent: a `Discrete`, a `MultiDiscrete` or a `Box`. If agents have
        different ones, give a dictionary by name or a tuple in the order of `agents`.

        A subclass defines either this or `num_actions`.
        """
        if not implements(self, "num_actions"):
            raise UserError(f"{type(self).__name__} must define `action_space` or `num_actions`.")
        return Discrete(self.num_actions)

    @property
    def num_actions(self) -> int:
        """Each agent chooses an integer below this. It is short for a `Discrete` action space."""
        return self.joint_action_space.num_actions

    @cached_property
    def joint_action_space(self) -> JointSpace:
        """How the agents' actions lie in the array that `step` and `transition` take.

        The array has a row for each agent. If all actions have the same shape, so has a row.
        Otherwise a row holds the flattened action, followed by zeros. The array is float32 if any
        agent has a `Box`, and int32 if none has. `joint_action_space.split(actions)` gives each
        agent's action in the form of its own space, and `stack` does the reverse.
        """
        with jax.ensure_compile_time_eval():  # the first use may be inside a traced function
            return JointSpace.of(self.action_space, self.agents)

    @property
    @abstractmethod
    def atoms(self) -> tuple[str, ...]:
        """The names of the facts that formulas can use, in the order of `Outcome.labels`."""

    @property
    def horizon(self) -> int:
        """The step limit. By default it is the parameter `max_cycles`, or the one that
        `horizon_parameter` names. There, 0 or None means that there is no limit."""
        if not hasattr(self, name := Varying(self).horizon_parameter):
            raise UserError(f"{type(self).__name__} needs a `horizon`, or a parameter '{name}'.")
        return getattr(self, name) or NO_LIMIT

    def with_horizon(self, steps: int) -> Self:
        """Return the same environment with another step limit."""
        return with_parameters(self, {Varying(self).horizon_parameter: steps})

    @property
    @abstractmethod
    def observation_space(self) -> Box | dict[str, Box]:
        """The space of one agent's observation, as a `Box` or a dictionary of them."""

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> State:
        """Return the first state of an episode."""

    @abstractmethod
    def sample_noise(self, key: PRNGKeyArray, state: State) -> Noise:
        """Make every random draw of one step. The draws must not depend on the actions."""

    @abstractmethod
    def transition(self, state: State, actions: Array, noise: Noise) -> tuple[State, Outcome]:
        """Apply the rules to the joint action and the noise. Return the next state and the outcome.

        `actions` has a row for each agent, as `joint_action_space` describes.
        """

    def step(self, key: PRNGKeyArray, state: State, actions: ArrayLike) -> tuple[State, Outcome]:
        """Draw the noise and apply the rules. It never resets the episode.

        A continuous action that lies outside its box is clipped to it.

        Exact methods and shields follow an override of this method. An override may change the
        actions or the outcome, call `super().step` several times, and draw with
        `jax.random.bernoulli`. The environment cannot be enumerated if it makes any other draw,
        uses a key twice, or lets a draw's probabilities depend on the actions or on an earlier
        draw.
        """
        chosen = self.joint_action_space.checked(actions)
        return self.transition(state, chosen, self.sample_noise(key, state))

    @abstractmethod
    def observe(self, state: State) -> PyTree[Array]:
        """Return every agent's observation, stacked along the first axis."""

    def action_mask(self, state: State) -> Bool[Array, "agents actions"]:
        """Return which actions are legal for each agent. By default all are.

        For a `MultiDiscrete`, a row has the options of the first entry, then those of the second,
        and so on. A `Box` cannot be masked, and has one true column. Shorter rows are padded with
        false.
        """
        return self.joint_action_space.full_mask()

    def global_state(self, state: State) -> Array:
        """Return what a central critic reads. By default it is all the agents' observations."""
        views = jax.tree.leaves(self.observe(state))
        return jnp.concatenate([view.ravel() for view in views], dtype=jnp.float32)

    def pack_labels(self, values: Mapping[str, Array]) -> Bool[Array, "atoms"]:
        """Put a dictionary of truth values into the order of `atoms`."""
        return jnp.stack([values[atom] for atom in self.atoms])


DERIVED: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "reset_distribution": {
        "reset": lambda env, key: distributions.sample(key, env.reset_distribution()),
        "reset_support": lambda env: distributions.support(env.reset_distribution()),
    },
    "noise_distribution": {
        "sample_noise": lambda env, key, state: distributions.sample(
            key, env.noise_distribution(state)
        ),
        "noise_support": lambda env, state: distributions.support(env.noise_distribution(state)),
    },
}
"""The methods that follow from each declaration."""


def require_environment(env: object) -> None:
    if not isinstance(env, Environment):
        raise UserError(f"A {type(env).__name__} is not a jl.Environment. {WRAP}")


def parameters_of(env: Environment) -> dict[str, Any]:
    """The fields, from which an equal environment can be built."""
    fields = {name: getattr(env, name) for name in field_names(type(env))}
    if (extra := _undeclared(env)) and not _is_rebuilt_from(env, fields):
        raise UserError(
            f"{type(env).__name__} sets '{min(extra)}' in its own `__init__`, so it cannot be "
            "stored or varied. Remove `__init__`, and make each parameter a field of a "
            "`@dataclass(frozen=True)`."
        )
    return fields


def with_parameters(env: Env, changes: Mapping[str, object]) -> Env:
    """An environment of the same class, with those parameters changed."""
    return from_mapping(type(env), parameters_of(env) | dict(changes)) if changes else env


def with_view_of(env: Env, other: Env) -> Env:
    """The same rules, observed as `other` is."""
    return with_parameters(env, {x: getattr(other, x) for x in Varying(env).view_parameters})


def implements(env: Environment, method: str) -> bool:
    """Whether it has its own version of a method that is optional or that has a default."""
    usual = vars(Environment).get(method)
    return provides(env, method) if usual is None else getattr(type(env), method) is not usual


_HELPERS = {"parameters": parameters_of, "with_view_of": with_view_of, "provides": implements}
"""The functions that can also be called as methods, unless a subclass has a use for the name."""


def _refuse_clashes(kind: type[Environment]) -> None:
    """Raise if a new subclass hides a member that the library needs, or would call it wrongly."""
    annotations = inspect.get_annotations(kind)
    fields = [name for name, hint in annotations.items() if "ClassVar" not in str(hint)]
    for name in (x for x in dict.fromkeys([*fields, *vars(kind)]) if not x.startswith("__")):
        bases = (base for base in kind.__mro__[1:] if not is_users(base.__module__))
        base = next((base for base in bases if name in vars(base)), PROTOCOL_OF.get(name))
        ours, theirs = vars(base or object).get(name), vars(kind).get(name)
        if inspect.isfunction(ours) and inspect.isfunction(theirs):
            if _takes_arguments_of(theirs, ours):
                continue
            arguments = ", ".join(inspect.signature(ours).parameters)
            problem = f"is called as `{name}({arguments})`. Take those arguments, or rename it"
        elif name in fields and name not in vars(kind) and _has_code(getattr(kind, name, None)):
            problem = "would get an inherited member as its default. Give it a default or rename it"
        elif name in PROTOCOL_OF or (name not in fields and _has_code(theirs)):
            continue
        elif inspect.isfunction(ours) or (name in fields and _is_needed(kind, name, ours)):
            problem = f"hides `{base and base.__name__}.{name}`, which the library uses. Rename it"
        else:
            continue
        raise UserError(f"'{name}' of {kind.__name__} {problem}.")


def _has_code(member: object) -> bool:
    return callable(member) or hasattr(member, "__get__")


def _is_needed(kind: type[Environment], name: str, inherited: object) -> bool:
    """Whether a field cannot stand in for an inherited property, as it can for `num_agents`."""
    is_open = isinstance(vars(Environment).get(name), property) or name in kind._may_be_parameters
    is_open |= getattr(inherited, "__isabstractmethod__", False)
    return isinstance(inherited, property | cached_property) and not is_open


def _takes_arguments_of(method: Callable[..., object], other: Callable[..., object]) -> bool:
    try:
        inspect.signature(method, follow_wrapped=False).bind(*inspect.signature(other).parameters)
    except TypeError:
        return False
    return True


def _undeclared(env: Environment) -> dict[str, Any]:
    """What a hand-written `__init__` has set besides the fields."""
    kind, fields = type(env), field_names(type(env))
    return {
        name: value
        for name, value in (vars(env) if kind._has_own_init else {}).items()
        if name not in fields and not isinstance(getattr(kind, name, None), cached_property)
    }


def _is_rebuilt_from(env: Environment, fields: Mapping[str, Any]) -> bool:
    try:
        return type(env)(**fields) == env
    except TypeError:
        return False


def _values(env: Environment) -> tuple[Any, ...]:
    fields = tuple(getattr(env, name) for name in field_names(type(env)))
    if not env._has_own_init:
        return fields
    leaves, structure = jax.tree.flatten(_undeclared(env))
    return (*fields, structure, *map(_comparable, leaves))


def _comparable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.dtype, value.tobytes()
    return value if isinstance(value, Hashable) else id(value)


def _equal(env: Environment, other: Any) -> bool:
    if env is other or type(other) is not type(env):
        return env is other
    return _values(env) == _values(other) and as_first_seen(env) == as_first_seen(other)


def _hash(env: Environment) -> int:
    as_first_seen(env)  # now, before anything is cached under these rules
    return hash(_values(env))


def atom_names(*groups: Iterable[str]) -> tuple[str, ...]:
    """The groups' names in order. Given generators, it refuses too many before making them."""
    names = tuple(itertools.islice(itertools.chain(*groups), MOST_ATOMS + 1))
    if len(names) > MOST_ATOMS:
        raise UserError(
            f"The environment has over {MOST_ATOMS:,} atoms, which is the limit. Use fewer agents, "
            "a smaller map, or narrower limits."
        )
    return names


def player_names(count: int) -> tuple[str, ...]:
    return tuple(f"player_{i}" for i in range(count))


def settle_encoding(env: Any) -> None:
    """Fold `flatten_observations`, the published spelling, into the `observation` parameter."""
    flatten, encoding = env.flatten_observations, env.observation
    if flatten and encoding == "rgb":
        raise UserError(
            "RGB observations cannot be flat. Drop 'flatten_observations', or choose "
            "observation='flat' for the vector of codes."
        )
    if flatten or (flatten is False and encoding == "flat"):
        object.__setattr__(env, "observation", "flat" if flatten else "structured")
    object.__setattr__(env, "flatten_observations", None)
