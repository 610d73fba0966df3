"""Spaces of observations and actions, and how a team's actions lie in one array."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxmarl_ltl._core.random import categorical, uniforms
from jaxmarl_ltl._core.settings import Count, convert
from jaxmarl_ltl.errors import UserError, suggest

_HUGE = 1e30  # other libraries write the largest float for a bound that is infinite


@dataclass(frozen=True, eq=False)
class Box:
    """The arrays of one shape and dtype whose entries lie between `low` and `high`.

    Each bound is a number, or an array with a number for each entry, and may be infinite. Dense
    layers skip the entries of an observation whose two bounds are equal. As an `action_space`, a
    box must have a floating-point dtype, and its actions are float32.
    """

    shape: tuple[int, ...]
    dtype: Any
    low: Any = 0
    high: Any = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(np.atleast_1d(self.shape).tolist()))
        for name in ("low", "high"):
            if not isinstance(bound := getattr(self, name), int | float | jax.core.Tracer):
                object.__setattr__(self, name, _checked_bound(name, bound, self.shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def contains(self, value: ArrayLike) -> bool:
        array = np.asarray(value)
        if array.shape != self.shape or array.dtype != self.dtype:
            return False
        precision = array.dtype if array.dtype.kind == "f" else None
        low, high = (np.asarray(bound, precision) for bound in (self.low, self.high))
        return bool(np.all((low <= array) & (array <= high)))

    @property
    def hull(self) -> "Box":
        """The smallest box around this one whose entries all have the same bounds."""
        return Box(self.shape, self.dtype, np.min(self.low), np.max(self.high))

    @property
    def _identity(self) -> tuple[object, ...]:
        bounds = (tuple(np.ravel(bound).tolist()) for bound in (self.low, self.high))
        return self.shape, np.dtype(self.dtype), *bounds


def _checked_bound(name: str, bound: Any, shape: tuple[int, ...]) -> Any:
    """A number if all entries have the same bound, and otherwise a read-only array."""
    try:
        each = np.broadcast_to(np.array(bound), shape)
    except ValueError:
        raise UserError(
            f"'{name}' has the shape {np.shape(bound)}, which does not fit a Box of shape {shape}."
        ) from None
    return distinct.item() if len(distinct := np.unique(each)) == 1 else each


@dataclass(frozen=True)
class Discrete:
    """The actions 0 to `n` - 1."""

    n: int

    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[DTypeLike] = jnp.int32

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", convert("n", np.asarray(self.n).tolist(), Count))

    def contains(self, value: ArrayLike) -> bool:
        return _is_below(np.asarray(value), np.asarray(self.n))


@dataclass(frozen=True)
class MultiDiscrete:
    """Several choices at once. An action is a vector whose entry `i` is below `nvec[i]`."""

    nvec: tuple[int, ...]

    dtype: ClassVar[DTypeLike] = jnp.int32

    def __post_init__(self) -> None:
        nvec = convert("nvec", np.asarray(self.nvec).tolist(), tuple[Count, ...])
        if not nvec:
            raise UserError("A MultiDiscrete needs at least one entry.")
        object.__setattr__(self, "nvec", nvec)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.nvec),)

    def contains(self, value: ArrayLike) -> bool:
        return _is_below(np.asarray(value), np.asarray(self.nvec))


def _is_below(value: np.ndarray, limits: np.ndarray) -> bool:
    fits = value.shape == limits.shape and value.dtype.kind in "iu"
    return fits and bool(np.all((value >= 0) & (value < limits)))


ActionSpace = Discrete | MultiDiscrete | Box


def counts_of(space: ActionSpace) -> tuple[int, ...]:
    """How many options each discrete entry of an action has. A box has no such entry."""
    if isinstance(space, Box):
        return ()
    return (space.n,) if isinstance(space, Discrete) else space.nvec


def options_of(space: ActionSpace) -> int:
    """How many columns of a mask are the agent's own."""
    return sum(counts_of(space)) or 1


class Entries(NamedTuple):
    """Describes each entry of each agent's flattened action. Padding lies between 0 and 0."""

    low: Float[Array, "*agents width"]
    high: Float[Array, "*agents width"]
    is_real: Bool[Array, "*agents width"]
    middle: Float[Array, "*agents width"]  # of a real entry's range, or 1 inside its only bound
    radius: Float[Array, "*agents width"]  # half of that range, or 1 if it is unbounded
    options: Bool[Array, "*agents width options"]  # the columns of a mask that a discrete one has
    first: Int[Array, "*agents width"]  # the first of those columns


@dataclass(frozen=True)
class JointSpace:
    """The action `spaces` of a team, whose joint action is one array with a row for each agent.

    If all actions have the same shape, so has a row. Otherwise a row holds the flattened action,
    and then zeros. The array is float32 if any agent has a `Box`, and int32 if none has.

    A row of a mask has a column for each option of each discrete entry, one entry after another.
    For a `Box`, the first column is true and means nothing.

    With a `seat`, which may be traced, the rows keep that layout but there is only that agent's.
    """

    spaces: tuple[ActionSpace, ...]
    seat: Int[ArrayLike, ""] | None = None

    @classmethod
    def of(cls, declared: Any, agents: Sequence[str]) -> "JointSpace":
        """From one space for all agents, or one for each: by name, in order, or from a function."""
        if isinstance(declared, Mapping):
            if unknown := [name for name in declared if name not in agents]:
                hint = suggest(str(unknown[0]), agents)
                raise UserError(f"`action_space` names the unknown agent '{unknown[0]}'. {hint}")
            declared = [declared.get(agent) for agent in agents]
        elif callable(declared):
            declared = [declared(agent) for agent in agents]
        elif not isinstance(declared, tuple | list):
            declared = [declared] * len(agents)
        if len(declared) != len(agents):
            raise UserError(f"`action_space` has {len(declared)} spaces for {len(agents)} agents.")
        return cls(tuple(map(_checked_space, declared, agents)))

    @cached_property
    def is_discrete(self) -> bool:
        """Whether every action is one integer."""
        return all(isinstance(space, Discrete) for space in self.spaces)

    @cached_property
    def has_reals(self) -> bool:
        return any(isinstance(space, Box) for space in self.spaces)

    @cached_property
    def has_choices(self) -> bool:
        return any(map(counts_of, self.spaces))

    @property
    def kind(self) -> str:
        """What a message calls these actions."""
        finite = "discrete" if self.is_discrete else "multi-discrete"
        return "continuous" if self.has_reals else finite

    @property
    def rows(self) -> int:
        return len(self.spaces) if self.seat is None else 1

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row."""
        shapes = {space.shape for space in self.spaces}
        return shapes.pop() if len(shapes) == 1 else (max(map(math.prod, shapes)),)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> DTypeLike:
        return jnp.float32 if self.has_reals else jnp.int32

    @cached_property
    def options(self) -> int:
        """The number of columns in a mask."""
        return max(map(options_of, self.spaces))

    @property
    def num_actions(self) -> int:
        """The most actions that any agent has, if all are `Discrete`."""
        self.require_discrete("Whatever reads `num_actions`")
        return self.options

    def require_discrete(self, subject: str, advice: str = "") -> None:
        """Refuse, in the name of the `subject`, unless every action is one integer."""
        if not self.is_discrete:
            raise self.refusal(subject, advice)

    def refusal(self, subject: str, advice: str = "") -> UserError:
        return UserError(
            f"{subject} needs a finite list of discrete actions, but this environment's actions "
            f"are {self.kind}. {advice}".strip()
        )

    def only(self, seat: Int[ArrayLike, ""]) -> "JointSpace":
        """The space of that agent's row. Agents with equal spaces get equal results."""
        if self.seat is not None:
            return self
        distinct = tuple(dict.fromkeys(self.spaces))
        if isinstance(seat, int):
            return JointSpace(distinct, distinct.index(self.spaces[seat]))
        return JointSpace(self.spaces, seat) if len(distinct) > 1 else JointSpace(distinct, 0)

    @property
    def entries(self) -> Entries:
        if self.seat is None:
            return self._entries
        return jax.tree.map(lambda x: jnp.asarray(x)[self.seat][None], self._entries)

    def full_mask(self) -> Bool[Array, "agents options"]:
        """The mask that allows every action."""
        counts = np.array([*map(options_of, self.spaces)])
        if (counts == self.options).all():
            return jnp.ones((len(counts), self.options), bool)
        return jnp.arange(self.options) < counts[:, None]

    def filled(self, value: ArrayLike = 0) -> Array:
        """The joint action that is nearest to this number, row or array of rows."""
        rows = jnp.full((self.rows, *self.shape), value, self.dtype)
        return rows if self.is_discrete else self.clip(rows)

    def checked(self, actions: ArrayLike) -> Array:
        """A joint action as the rules take it, with every real entry within its bounds."""
        rows, count = jnp.asarray(actions), len(self.spaces)
        is_whole = jnp.issubdtype(rows.dtype, jnp.integer)
        if rows.shape != (count, *self.shape) or not (is_whole or self.has_reals):
            kind = "numbers" if self.has_reals else "integers"
            each = f"arrays of {kind} with shape {self.shape}" if self.shape else kind
            raise UserError(
                f"Actions must be {count} {each}, one per agent, not {rows.dtype} of shape "
                f"{rows.shape}. To step many episodes, use jax.vmap."
            )
        return rows.astype(jnp.int32) if self.is_discrete else self.clip(rows)

    def stack(self, actions: Sequence[ArrayLike]) -> Array:
        """The joint action, from each agent's action in the form that its own space has."""
        if self.is_discrete:
            return jnp.stack([jnp.asarray(action) for action in actions])
        return jnp.stack([self._row(*pair) for pair in zip(self.spaces, actions, strict=True)])

    def split(self, rows: Array) -> tuple[Array, ...]:
        """Each agent's action of one joint action, in the form that its own space has."""
        return tuple(self.own(agent, row) for agent, row in enumerate(rows))

    def own(self, agent: int, row: Array) -> Array:
        """That agent's row, in the form that its own space has."""
        space = self.spaces[agent if self.seat is None else np.asarray(self.seat).item()]
        return JointSpace((space,)).taken_from(self, row)

    def taken_from(self, other: "JointSpace", rows: Array) -> Array:
        """Rows that have another team's layout, in this one. Any leading axes are kept."""
        if self.shape != other.shape:
            flat = other.flat(rows)[..., : self.width]
            padding = [(0, 0)] * (flat.ndim - 1) + [(0, self.width - flat.shape[-1])]
            rows = self.unflat(jnp.pad(flat, padding))
        return rows.astype(self.dtype)

    def flat(self, rows: Array) -> Array:
        """The rows, each as a vector."""
        return rows.reshape(*rows.shape[: rows.ndim - len(self.shape)], self.width)

    def unflat(self, vectors: Array) -> Array:
        return vectors.reshape((*vectors.shape[:-1], *self.shape)).astype(self.dtype)

    def where(self, chosen: Bool[Array, "*batch agents"], rows: Array, others: Array) -> Array:
        """The `rows` of the chosen agents, and the `others` of the rest."""
        return jnp.where(chosen.reshape(chosen.shape + (1,) * len(self.shape)), rows, others)

    def clip(self, rows: Array) -> Array:
        entries = self.entries
        return self.unflat(jnp.clip(self.flat(rows), entries.low, entries.high))

    def is_unknown(self, rows: Array) -> Bool[Array, "agents"]:
        """Which agents chose an option that they do not have, or a number that is not finite."""
        entries, flat = self.entries, self.flat(rows)
        nearest = jnp.clip(flat, entries.low, entries.high)
        return jnp.where(entries.is_real, ~jnp.isfinite(nearest), nearest != flat).any(axis=-1)

    def chosen(self, rows: Array) -> Bool[Array, "*batch agents options"]:
        """The columns of a mask that the discrete entries stand for."""
        entries = self.entries
        columns = (self.flat(rows) + entries.first)[..., None] == jnp.arange(self.options)
        return (columns & entries.options).any(axis=-2)

    def features(self, rows: Array) -> Float[Array, "*batch agents features"]:
        """The actions as a network can read them: options one-hot, and reals around -1 to 1."""
        entries, chosen = self.entries, self.chosen(rows).astype(jnp.float32)
        if not self.has_reals:
            return chosen
        reals = (self.flat(rows) - entries.middle) / jnp.maximum(entries.radius, 1 / _HUGE)
        return jnp.concatenate([chosen, jnp.where(entries.is_real, reals, 0)], axis=-1)

    def allows(self, mask: Bool[Array, "agents options"], rows: Array) -> Bool[Array, "agents"]:
        """Whether each agent's action is one that it has, and that the mask allows."""
        return ~self.is_unknown(rows) & (mask | ~self.chosen(rows)).all(axis=-1)

    def sample(self, key: PRNGKeyArray, mask: Bool[Array, "agents options"]) -> Array:
        """A uniformly random joint action that the mask allows.

        As in Gymnasium, an entry with one bound is exponential and one with none is normal.
        """
        entries = self.entries
        choice_key, real_key = jax.random.split(key) if self.has_reals else (key, key)
        logits = jnp.where(entries.options & mask[:, None], 0.0, -jnp.inf)
        flat = jnp.maximum(categorical(choice_key, logits) - entries.first, 0)
        if self.has_reals:
            draws = jnp.maximum(uniforms(real_key, flat.shape), 2.0**-24)
            below, above = entries.low > -_HUGE, entries.high < _HUGE
            kinds = [below & above, below, above]
            values = [2 * draws - 1, -jnp.log(draws) - 1, jnp.log(draws) + 1]
            reals = entries.middle + entries.radius * jnp.select(kinds, values, ndtri(draws))
            flat = jnp.where(entries.is_real, jnp.clip(reals, entries.low, entries.high), flat)
        return self.unflat(flat)

    def _row(self, space: ActionSpace, action: ArrayLike) -> Array:
        own = jnp.asarray(action)
        is_whole = jnp.issubdtype(own.dtype, jnp.integer)
        if own.shape != space.shape or not (is_whole or isinstance(space, Box)):
            raise UserError(f"An action of {space} cannot be {own.dtype} of shape {own.shape}.")
        return self.taken_from(JointSpace((space,)), own)

    @cached_property
    def _entries(self) -> Entries:
        each = {space: _entries_of(space, self.width, self.options) for space in set(self.spaces)}
        return Entries(*jax.tree.map(lambda *rows: np.stack(rows), *map(each.get, self.spaces)))


def _entries_of(space: ActionSpace, width: int, options: int) -> tuple[np.ndarray, ...]:
    def padded(values: Any) -> np.ndarray:
        return np.pad(np.ravel(values).astype(float), (0, width - np.size(values)))

    counts = padded(counts_of(space))
    low, high = 0 * counts, np.maximum(counts - 1, 0)
    if isinstance(space, Box):
        low, high = (padded(np.broadcast_to(x, space.shape)) for x in (space.low, space.high))
    below, above = low > -_HUGE, high < _HUGE
    start = np.select([below, above], [low, high - 2], -1)
    end = np.select([above, below], [high, low + 2], 1)
    low, high = np.where(below, low, -np.inf), np.where(above, high, np.inf)
    is_real = (np.arange(width) < math.prod(space.shape)) & isinstance(space, Box)
    first = np.cumsum(counts) - counts
    place = np.arange(options) - first[:, None]
    floats = (x.astype(np.float32) for x in (low, high, (start + end) / 2, (end - start) / 2))
    low, high, middle, radius = floats
    columns = (place >= 0) & (place < counts[:, None])
    return low, high, is_real, middle, radius, columns, first.astype(np.int32)


def _checked_space(space: object, agent: str) -> ActionSpace:
    subject = f"The `action_space` of {agent}"
    if not isinstance(space, ActionSpace):
        raise UserError(
            f"{subject} must be a jl.Discrete, a jl.MultiDiscrete or a jl.Box, not {space!r}."
        )
    if not isinstance(space, Box):
        return space
    if not jnp.issubdtype(space.dtype, jnp.floating):
        raise UserError(f"{subject} is a Box of integers. Use jl.MultiDiscrete for those.")
    if not math.prod(space.shape):
        raise UserError(f"{subject} has no entries. An agent with no choice has jl.Discrete(1).")
    if not np.all((space.low <= space.high) & (space.low < np.inf) & (space.high > -np.inf)):
        raise UserError(f"{subject} is empty: 'low' is {space.low} and 'high' is {space.high}.")
    return dataclasses.replace(space, dtype=jnp.float32)
