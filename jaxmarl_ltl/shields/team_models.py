"""The models of a whole team on which a shield is solved: the exact one, or a declared one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, UInt32

from jaxmarl_ltl._core.batching import distinct_rows, for_each
from jaxmarl_ltl._core.cache import remembered
from jaxmarl_ltl._core.joint_actions import joint_actions
from jaxmarl_ltl._core.user_code import is_users
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.fields import Identity
from jaxmarl_ltl.envs.fingerprints import has_rules_of
from jaxmarl_ltl.envs.labellers import labeller_of
from jaxmarl_ltl.envs.optional import Abstraction, Key, Shielding, provides
from jaxmarl_ltl.envs.supports import require_enumerable
from jaxmarl_ltl.models import GameModel, ModelEnv
from jaxmarl_ltl.models.enumeration import LimitError, explore
from jaxmarl_ltl.shields.checker import CertificateError
from jaxmarl_ltl.shields.game_graph import GameGraph, TooLargeError, padded
from jaxmarl_ltl.shields.settings import ShieldSettings


@dataclass(frozen=True, eq=False)
class ShieldModel(ABC):
    """Every real step must be a step of the graph between the keys of its two states.

    The graph has only those atoms that it labels as the environment does.
    """

    env: Any
    limits: tuple[int, int]  # of states and of transitions

    @property
    def max_states(self) -> int:
        return self.limits[0]

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def players(self) -> tuple[str, ...]:
        """Who has each seat of the graph."""
        return self.env.agents

    @abstractmethod
    def graph(self) -> GameGraph: ...


@dataclass(frozen=True)
class TeamModel(ShieldModel):
    """A model of the whole team, in which every real state has one key."""

    @abstractmethod
    def key(
        self, state: Any, labels: Bool[Array, "atoms"], terminated: Bool[Array, ""]
    ) -> UInt32[Array, "words"]: ...


@dataclass(frozen=True)
class ExactModel(TeamModel):
    """The environment's own model, which stops where an atom of its `model_edge` holds.

    It has the clock if that is needed to track `atoms`. A stored shield gives the `stored`
    identity under which it knows the states.
    """

    name = "exact"

    atoms: frozenset[str] = frozenset()
    stored: Identity | None = None

    def graph(self) -> GameGraph:
        return _graph(self.model, self.identity)

    @cached_property
    def identity(self) -> Identity:
        return self.stored or _identity(self.model)

    def key(
        self, state: Any, labels: Bool[Array, "atoms"], terminated: Bool[Array, ""]
    ) -> UInt32[Array, "words"]:
        return _key(self.env, self.identity, state, labels, terminated)

    @cached_property
    def model(self) -> GameModel:
        enumerated = partial(_enumerated, self.env, self.limits)
        model = enumerated(())
        wanted = set(self.stored.fields or ()) if self.stored else set()
        if self.atoms & set(model.horizon_atoms):
            wanted |= set(model.state_fields.clock)
        if unknown := wanted - set(model.state_fields.names):
            raise CertificateError(f"The shield reads '{min(unknown)}', which the state lacks.")
        return model if wanted <= set(model.stepper.fields) else enumerated(tuple(sorted(wanted)))


@remembered(8)
def _enumerated(env: Environment, limits: tuple[int, int], keep: tuple[str, ...]) -> GameModel:
    if not has_rules_of(env, ModelEnv):
        require_enumerable(
            env,
            "A shield needs a model. To learn safety without a guarantee, use lagrangian_ippo, "
            "lagrangian_iql or icpo.",
        )
    try:
        return explore(env, limits, Shielding(env).model_edge, keep=keep)
    except LimitError as error:
        raise TooLargeError(
            f"{error.cause} Use fewer agents or a smaller map, or raise the shield's settings "
            "'max_states' and 'max_transitions'."
        ) from None


@remembered(8)
def _identity(model: GameModel) -> Identity:
    """Identify states by the environment's `state_key`, which is short, unless it merges some."""
    derived, own = (Identity(x, model.horizon_atoms) for x in (model.stepper.fields, None))
    if not provides(model.env, "state_key"):
        return derived
    counts = (len(distinct_rows(_keys(model, identity))[0]) for identity in (own, derived))
    return own if len(set(counts)) == 1 else derived


@remembered(8)
def _graph(model: GameModel, identity: Identity) -> GameGraph:
    return GameGraph.of_model(model, _keys(model, identity))


@remembered(8)
def _keys(model: GameModel, identity: Identity) -> np.ndarray:
    key = partial(_key, model.env, identity)
    return for_each(key, model.env_states, model.letters, model.ended)


def _key(env: Environment, identity: Identity, state: Any, *step: Array) -> UInt32[Array, "words"]:
    if has_rules_of(env, ModelEnv):
        return state.index[None].astype(np.uint32)
    return identity.key(env, state, *step)


def team_models_of(
    env: Environment,
    settings: ShieldSettings,
    atoms: frozenset[str] = frozenset(),
    stored: Identity | None = None,
) -> Sequence[TeamModel]:
    """List the models of the whole team, with the default first."""
    if offering(env, "abstractions"):
        return [DeclaredModel(env, settings.limits, own) for own in Shielding(env).abstractions()]
    return [ExactModel(env, settings.limits, atoms, stored)]


def offering(env: Environment, hook: str) -> type[Environment] | None:
    """The class that wrote the hook, unless a subclass has changed the rules that it describes."""
    env = labeller_of(env)[0]
    author = author_of(env, hook)
    return author if provides(env, hook) and has_rules_of(env, author) else None


def author_of(env: Environment, hook: str) -> type[Environment]:
    return next((kind for kind in type(env).__mro__ if hook in vars(kind)), Environment)


def is_users_own(env: Environment, method: str) -> bool:
    return is_users(author_of(env, method).__module__)


@dataclass(frozen=True)
class DeclaredModel(TeamModel):
    abstraction: Abstraction

    @property
    def name(self) -> str:
        return self.abstraction.name

    def graph(self) -> GameGraph:
        return _declared_graph(self.abstraction, self.max_states)

    def key(self, state: Any, labels: Array, terminated: Array) -> UInt32[Array, "words"]:
        return self.abstraction.key(state).astype(np.uint32)


@remembered(8)
def _declared_graph(abstraction: Abstraction, max_states: int) -> GameGraph:
    sizes = abstraction.env.num_agents, abstraction.env.num_actions
    keys, numbers = [abstraction.start], {abstraction.start: 0}

    def number(key: Key) -> int:
        if key not in numbers:
            if len(keys) == max_states:
                raise TooLargeError(f"The abstraction passes max_states={max_states:,}.")
            numbers[key] = len(keys)
            keys.append(key)
        return numbers[key]

    joint = list(map(tuple, joint_actions(*sizes).tolist()))
    # `keys` grows while this goes through it.
    rows = [[sorted(set(map(number, abstraction.successors(k, a)))) for a in joint] for k in keys]
    stacked, ended = np.array(keys, np.uint32), np.zeros(len(keys), bool)
    return GameGraph(
        *sizes, padded(rows), np.zeros(1, int), abstraction.label(stacked), ended, stacked
    )
