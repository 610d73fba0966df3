"""The models that shields are solved on. All but RWARE's come from `transition` itself."""

import dataclasses
from collections.abc import Sequence

from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.car_platoon import CarPlatoon
from jaxmarl_ltl.envs.fingerprints import has_rules_of
from jaxmarl_ltl.envs.rware import Rware
from jaxmarl_ltl.envs.state_keys import Identity
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.shields.abstractions.base import Abstraction, Exact
from jaxmarl_ltl.shields.abstractions.platoon import Pairwise, whole_platoon
from jaxmarl_ltl.shields.abstractions.warehouse import Projection, Relative
from jaxmarl_ltl.shields.settings import ShieldSettings

__all__ = ["Abstraction", "Exact", "abstractions", "view_of", "whole_platoon"]


def abstractions(
    env: Environment,
    settings: ShieldSettings,
    atoms: frozenset[str] = frozenset(),
    stored: Identity | None = None,
) -> Sequence[Abstraction]:
    """One for the whole team, or one for each agent. They share their states and keys.

    Those that are written by hand describe the shipped rules, and not a subclass's.
    """
    limit = settings.max_states
    choices: list[Sequence[Abstraction]] = [[Exact(env, limit, (), atoms, stored)]]
    if has_rules_of(env, Rware):
        choices = [[Relative(env, limit)], [Projection(env, limit)]]
    elif isinstance(env, CarPlatoon):
        pairs = [Pairwise(env, limit, follower) for follower in range(env.num_agents)]
        offered = settings.kind == "factorised" and has_rules_of(env, CarPlatoon)
        whole = dataclasses.replace(whole_platoon(env, limit), atoms=atoms, stored=stored)
        choices = [*[pairs] * offered, [whole]]
    for views in choices:
        if settings.abstraction in ("auto", views[0].name):
            return views
    raise UserError(
        f"A {settings.kind} shield of {type(env).__name__} has no abstraction "
        f"'{settings.abstraction}'. Choose from: {', '.join(views[0].name for views in choices)}."
    )


def view_of(views: Sequence[Abstraction], agent: int) -> Abstraction:
    return next(view for view in views if agent in view.seats)
