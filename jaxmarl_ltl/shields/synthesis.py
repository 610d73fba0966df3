"""From a safety formula to a verified shield."""

import dataclasses
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.caching import remembered
from jaxmarl_ltl.errors import UserError, located
from jaxmarl_ltl.games.safety import safety_formulas
from jaxmarl_ltl.logic import parse_formula
from jaxmarl_ltl.shields.contracts import Library
from jaxmarl_ltl.shields.exact import Exact
from jaxmarl_ltl.shields.factorised import factorised_profile
from jaxmarl_ltl.shields.obligations import (
    Obligations,
    assign,
    conjuncts,
    monitor,
    not_entailed,
    together,
)
from jaxmarl_ltl.shields.profile import Profile
from jaxmarl_ltl.shields.safety_game import SafetyGame
from jaxmarl_ltl.shields.settings import ShieldSettings
from jaxmarl_ltl.shields.shield import Shield
from jaxmarl_ltl.shields.trial import try_out


@remembered(16)
def solve_shield(env: Environment, safety: tuple[str, ...], settings: ShieldSettings) -> Shield:
    """Raises `UnrealizableError` if there is none. What it returns has passed the checker."""
    if not safety:
        raise UserError(
            "A shield enforces a safety formula, and this task has none. Give 'safety'."
        )
    written = [*safety, *settings.goal, *settings.factorised, *chain(*settings.profiles)]
    for text in safety_formulas(written, env):
        parse_formula(text, env.atoms)  # refuses what could be read in two ways
    promises = _promises(env, safety, settings)
    shield = Shield(env, safety_formulas(safety, env), settings, tuple(map(Profile, promises)))
    if not shield.looks_ahead:
        shield = _tabulated(shield, promises)
    elif settings.abstraction != "auto":
        raise UserError(
            f"{type(env).__name__}'s shield looks ahead, and has no 'abstraction' to choose."
        )
    shield.verify()
    try_out(shield)
    return shield


def _promises(
    env: Environment, safety: Sequence[str], settings: ShieldSettings
) -> list[Obligations]:
    """The profiles that are written out, or else the safety formula shared among the agents."""
    demands, alone = conjuncts(safety, env), settings.kind == "factorised"
    written = {"factorised": [settings.factorised], "contract": settings.profiles}
    profiles = {}
    for templates in filter(None, written.get(settings.kind or "", ())):
        with located(f"In the obligations {list(templates)}"):
            formulas = conjuncts(templates, env)
            list(map(monitor, formulas))  # refuses what is no safety formula
            if settings.entailment == "logical" and (missing := not_entailed(formulas, demands)):
                raise UserError(
                    f"they do not imply {missing[0]}. If they ensure it in this game, set "
                    "entailment='model'."
                )
        profiles[frozenset(formulas)] = assign(formulas, env, alone)
    return list(profiles.values()) or [assign(demands, env, alone)]


def _tabulated(draft: Shield, promises: Sequence[Obligations]) -> Shield:
    settings, search = draft.settings, None
    views = draft.views
    if settings.kind == "factorised":
        profiles = [factorised_profile(views, promises[0], settings)]
    else:
        library = Library(SafetyGame(views[0]), settings)
        if settings.kind == "contract" and not settings.profiles:
            search = library.search(promises[0])
        else:
            for promised in promises:
                library.add(promised, library.safety_game.realize(together(promised)))
        profiles = library.profiles

    arena = views[0].arena()
    keys, profiles = _only_used_states(arena.keys, profiles)
    identity = views[0].identity if isinstance(views[0], Exact) else None
    found: dict[str, Any] = {"states": len(arena), "search": search, "identity": identity}
    return dataclasses.replace(draft, profiles=tuple(profiles), keys=keys, **found)


def _only_used_states(
    keys: np.ndarray, profiles: Sequence[Profile]
) -> tuple[np.ndarray, list[Profile]]:
    """Numbered in the order of their keys, which a step can search."""
    used = np.unique(np.concatenate([c.entries[:, 1] for p in profiles for c in p.controllers]))
    numbers = np.full(len(keys), -1)
    ordered, numbers[used] = np.unique(keys[used], axis=0, return_inverse=True)
    return ordered, [
        dataclasses.replace(p, controllers=tuple(c.renumbered(numbers) for c in p.controllers))
        for p in profiles
    ]
