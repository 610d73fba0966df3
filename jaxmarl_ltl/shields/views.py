"""The models that shields are solved on: the environment's own, or those that it offers."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Array, UInt32

from jaxmarl_ltl._core.joint_actions import joint_actions
from jaxmarl_ltl.envs.abstractions import Abstraction, Key, LocalModel
from jaxmarl_ltl.envs.caching import remembered
from jaxmarl_ltl.envs.fingerprints import has_rules_of
from jaxmarl_ltl.envs.labellers import labeller_of
from jaxmarl_ltl.envs.protocol import Environment
from jaxmarl_ltl.envs.state_keys import Identity
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.shields.arena import Arena, TooLargeError, padded
from jaxmarl_ltl.shields.exact import Exact, View
from jaxmarl_ltl.shields.settings import ShieldSettings


def views_of(
    env: Environment,
    settings: ShieldSettings,
    atoms: frozenset[str] = frozenset(),
    stored: Identity | None = None,
) -> Sequence[View]:
    """One for the whole team, or one for each agent. They share their states and keys."""
    limit, choices = settings.max_states, list[Sequence[View]]()
    if settings.kind == "factorised" and offering(env, "local_model"):
        choices.append([Local(env, limit, agent) for agent in range(env.num_agents)])
    if offering(env, "abstractions"):
        choices += [[Declared(env, limit, own)] for own in env.abstractions()]
    else:
        choices.append([Exact(env, limit, atoms, stored)])
    for views in choices:
        if settings.abstraction in ("auto", views[0].name.lower()):
            return views
    raise UserError(
        f"A {settings.kind} shield of {type(env).__name__} has no abstraction "
        f"'{settings.abstraction}'. Choose from: {', '.join(views[0].name for views in choices)}."
    )


def view_of(views: Sequence[View], agent: int) -> View:
    return next(view for view in views if agent in view.seats)


def offering(env: Environment, hook: str) -> type[Environment] | None:
    """The class that wrote the hook, unless a subclass has changed the rules that it describes."""
    env = labeller_of(env)[0]
    author = next(kind for kind in type(env).__mro__ if hook in vars(kind))
    return author if env.provides(hook) and has_rules_of(env, author) else None


@dataclass(frozen=True)
class Declared(View):
    abstraction: Abstraction

    @property
    def name(self) -> str:
        return self.abstraction.name

    def arena(self) -> Arena:
        return _arena_of(self.abstraction, self.max_states)

    def key(self, state: Any, labels: Array, terminated: Array) -> UInt32[Array, "words"]:
        return self.abstraction.key(state).astype(np.uint32)


@dataclass(frozen=True)
class Local(View):
    agent: int

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def seats(self) -> tuple[int, ...]:
        return (self.agent,)

    def arena(self) -> Arena:
        arena = self._exact.arena()
        labels = {real: arena.labels[own] for own, real in self._model.atoms.items()}
        return dataclasses.replace(arena, labels=labels, payoffs=None)

    def key(self, state: Any, labels: Array, terminated: Array) -> UInt32[Array, "words"]:
        own = self._model.project(state)
        return self._exact.key(own, self._model.env.initial_labels(own), terminated)

    @cached_property
    def _model(self) -> LocalModel:
        return self.env.local_model(self.agent)

    @cached_property
    def _exact(self) -> Exact:
        return Exact(self._model.env, self.max_states)


@remembered(8)
def _arena_of(abstraction: Abstraction, max_states: int) -> Arena:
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
    return Arena(*sizes, padded(rows), np.zeros(1, int), abstraction.label(stacked), ended, stacked)
