"""A solved shield: a source of masks that can be stored, and verified afresh."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.envs.caching import remembered
from jaxmarl_ltl.envs.labellers import labeller_of
from jaxmarl_ltl.envs.state_keys import Identity
from jaxmarl_ltl.errors import check_format, located
from jaxmarl_ltl.games.masks import Masks, MaskSource
from jaxmarl_ltl.logic import given
from jaxmarl_ltl.shields.checker import CertificateError, check_controllers
from jaxmarl_ltl.shields.controller import Controller
from jaxmarl_ltl.shields.exact import Exact, View
from jaxmarl_ltl.shields.look_ahead import LookAhead
from jaxmarl_ltl.shields.obligations import atoms_of, conjuncts, monitor, not_entailed, together
from jaxmarl_ltl.shields.profile import Profile, SearchSummary
from jaxmarl_ltl.shields.settings import ShieldSettings
from jaxmarl_ltl.shields.tables import TableMasks
from jaxmarl_ltl.shields.views import offering, views_of

FORMAT = 2
_IGNORED_IN_FORMAT_1 = ("timeout", "terminal", "stochastic_termination")


@dataclass(frozen=True, eq=False, repr=False)
class Shield(MaskSource):
    """While every agent keeps to its mask, `safety` cannot be violated.

    A factorised or a joint shield has one profile, and a contract shield any number.
    """

    env: Environment
    safety: tuple[str, ...]
    settings: ShieldSettings
    profiles: tuple[Profile, ...]
    states: int | None = None  # of the model, if there is one
    search: SearchSummary | None = None
    keys: np.ndarray | None = None  # of the states that the controllers know, sorted
    identity: Identity | None = None  # from which those come, on an exact model

    def __repr__(self) -> str:
        return f"Shield({self.kind}, {self.abstraction} model, {self.num_profiles} profiles)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shield) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    @property
    def kind(self) -> str:
        return str(self.settings.kind)

    @property
    def abstraction(self) -> str:
        return "look-ahead" if self.looks_ahead else self.views[0].name

    @cached_property
    def looks_ahead(self) -> bool:
        return bool(offering(self.env, "stand_in"))

    @cached_property
    def views(self) -> Sequence[View]:
        return views_of(self.env, self.settings, atoms_of(self._formulas), self.identity)

    @property
    def _formulas(self) -> list[str]:
        return [*self.safety, *(f for p in self.profiles for f in together(p.obligations))]

    @property
    def best_return(self) -> float | None:
        """Under any profile, where the model knows it."""
        known = [p.best_return for p in self.profiles if p.best_return is not None]
        return max(known, default=None)

    @property
    def num_profiles(self) -> int:
        return len(self.profiles)

    @property
    def distinct_profiles(self) -> tuple[int, ...]:
        """Those worth choosing: no duplicate, and none that loses a goal which another keeps."""
        originals = {i: p for i, p in enumerate(self.profiles) if p.duplicate_of is None}
        return tuple(i for i, p in originals.items() if p.goal_reachable) or tuple(originals)

    def begin(self, env_state: Any, profile: Int[Array, ""]) -> tuple[Any, Masks]:
        return self._source.begin(env_state, profile)

    def follow(
        self, memory: Any, env_state: Any, outcome: Outcome, profile: Int[Array, ""]
    ) -> tuple[Any, Masks]:
        return self._source.follow(memory, env_state, outcome, profile)

    def features(self, memory: Any) -> Float[Array, "features"]:
        return self._source.features(memory)

    def check_fits(self, env: Environment, safety: tuple[str, ...]) -> None:
        _check_fits(self, env, safety)

    def verify(self) -> None:
        """Raise `CertificateError` unless every profile keeps its obligations and `safety`.

        No game starts under a shield before this has passed.
        """
        with jax.core.eval_context():
            _ = self._verified

    @cached_property
    def _verified(self) -> None:
        demands = conjuncts(self.safety, self.env)
        if isinstance(self._source, LookAhead):
            self._source.check_start()
            for profile in self.profiles:
                if missing := not_entailed(together(profile.obligations), demands):
                    raise CertificateError(f"The shield is not safe: {missing[0]} can fail.")
            return
        for profile in self.profiles:
            controllers = self._controllers(profile)
            self._check(controllers, [*together(profile.obligations), *demands])
            if self.kind == "factorised":
                for controller, own in zip(controllers, profile.obligations, strict=True):
                    self._check([controller], own)

    def summary(self) -> dict[str, Any]:
        """Everything but the masks."""
        return {
            "kind": self.kind,
            "safety": list(self.safety),
            "abstraction": self.abstraction,
            "states": self.states,
            "winning": self.profiles[0].winning,
            "best_return": self.best_return,
            "search": self.search and dataclasses.asdict(self.search),
            "profiles": [profile.summary(self.env.agents) for profile in self.profiles],
        }

    def to_json(self) -> dict[str, Any]:
        summary = self.summary()
        for entry, profile in zip(summary["profiles"], self.profiles, strict=True):
            entry["controllers"] = [controller.to_json() for controller in profile.controllers]
        return {
            "format": FORMAT,
            "env_version": self.env.version,
            "settings": dataclasses.asdict(self.settings),
            **summary,
            **given.tables_to_json(self._formulas),
            "identity": self.identity and dataclasses.asdict(self.identity),
            "keys": None if self.keys is None else self.keys.tolist(),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], env: Environment) -> "Shield":
        """It is verified when first used. A damaged one raises whatever its damage leads to."""
        check_format(fields["format"], FORMAT)
        given.read_tables(fields)
        keys = None if fields["keys"] is None else np.array(fields["keys"], np.uint32)
        if keys is not None and not np.array_equal(keys, np.unique(keys, axis=0)):
            raise ValueError("the keys are not sorted")
        sizes = env.num_actions, 0 if keys is None else len(keys)
        profiles = [
            Profile.from_summary(
                entry, env.agents, [Controller.from_json(c, *sizes) for c in entry["controllers"]]
            )
            for entry in fields["profiles"]
        ]
        settings = ShieldSettings.from_mapping(fields["settings"])
        search = fields["search"] and SearchSummary(**fields["search"])
        safety = tuple(fields["safety"])
        tables = fields["states"], search, keys, _identity(fields, env)
        shield = cls(env, safety, settings, tuple(profiles), *tables)
        _ = shield._source, shield.profiles[0]  # so that any damage shows now
        return shield

    def _check(self, controllers: Sequence[Controller], formulas: Sequence[str]) -> None:
        assert self.keys is not None
        unchecked = {formula: monitor(formula) for formula in formulas}
        for view in self.views:
            arena = view.arena()
            if own := [c for c in controllers if c.agents[0] in view.seats]:
                tracked = [f for f, m in unchecked.items() if set(m.atoms) <= set(arena.labels)]
                monitors = {formula: unchecked.pop(formula) for formula in tracked}
                check_controllers(arena, view.seats, self.keys, own, monitors)
        for formula in unchecked:
            raise CertificateError(f"The {self.abstraction} model cannot show {formula}.")

    def _controllers(self, profile: Profile) -> tuple[Controller, ...]:
        originals = {p.name: p for p in self.profiles if p.duplicate_of is None}
        own = (originals[profile.duplicate_of] if profile.duplicate_of else profile).controllers
        if [agent for c in own for agent in c.agents] != list(range(self.env.num_agents)):
            raise ValueError("the controllers do not cover each agent once")
        return own

    @cached_property
    def _source(self) -> MaskSource:
        if self.looks_ahead:
            promises = [profile.obligations for profile in self.profiles]
            return LookAhead(self.env, promises, self.kind == "joint")
        assert self.keys is not None
        return TableMasks(self.views, self.keys, [self._controllers(p) for p in self.profiles])

    @cached_property
    def _fingerprint(self) -> tuple[Environment, bytes]:
        return self.env, hashlib.sha256(json.dumps(self.to_json()).encode()).digest()


def _identity(fields: Mapping[str, Any], env: Environment) -> Identity | None:
    if fields["abstraction"] != Exact.name:
        return None
    if fields["format"] == 1:
        return Identity(None, tuple(a for a in env.atoms if a in _IGNORED_IN_FORMAT_1))
    names, ignored = fields["identity"]["fields"], fields["identity"]["ignored"]
    return Identity(None if names is None else tuple(names), tuple(ignored))


@remembered(64)
def _check_fits(shield: Shield, env: Environment, safety: tuple[str, ...]) -> None:
    own = shield.env
    if labeller_of(own)[1] is None:  # further atoms change no rule
        env = labeller_of(env)[0]
    if type(env) is not type(own):
        raise CertificateError(f"The shield is for {type(own).__name__}, not {type(env).__name__}.")
    if (rules := env.with_view_of(own)) != own:
        if own.horizon == env.horizon or own.with_horizon(env.horizon) != rules:
            raise CertificateError(f"The shield is for other rules: {_difference(own, rules)}.")
        with located(f"With a horizon of {env.horizon}"):
            dataclasses.replace(shield, env=rules).verify()
    if set(safety) <= set(shield.safety):
        return
    if missing := not_entailed(conjuncts(shield.safety, own), conjuncts(safety, own)):
        raise CertificateError(
            f"The shield keeps {' and '.join(shield.safety)}, which does not ensure {missing[0]}. "
            "Solve one for this formula, with jl.make(..., shield=KIND)."
        )


def _difference(own: Environment, other: Environment) -> str:
    changed = [name for name in own.names() if getattr(own, name) != getattr(other, name)]
    pairs = (f"'{x}' is {getattr(own, x)!r} there and {getattr(other, x)!r} here" for x in changed)
    return next(pairs, "the parameters differ")
