"""Algorithms by name. Each is a learner with its options, and perhaps a shield and defaults."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from jaxmarl_ltl._core.settings import Settings
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.timestep import Playable
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.learners.nash.learner import NashSettings, nash_q, nash_q_parts, representation
from jaxmarl_ltl.learners.ppo.centre import Centre
from jaxmarl_ltl.learners.ppo.constraints import Lagrangian, TrustRegion
from jaxmarl_ltl.learners.ppo.learner import IPPO, PPOSettings
from jaxmarl_ltl.learners.q.learner import IQL, QSettings
from jaxmarl_ltl.learners.q.mixing import MixedValues
from jaxmarl_ltl.learners.q.updates import FromRollout
from jaxmarl_ltl.learners.q.values import PricedValues, TeamValues
from jaxmarl_ltl.learners.settings import FlatSettings, read_by

Sections = Mapping[str, Mapping[str, Any]]

SECTIONS: Mapping[str, type[FlatSettings]] = {
    "ppo": PPOSettings,
    "q": QSettings,
    "nashq": NashSettings,
}
"""The sections of a task file that hold the settings of the shipped algorithms."""


@dataclass(frozen=True)
class Algorithm:
    summary: str
    sections: tuple[str, ...]  # of a task file, which hold its settings
    build: Callable[..., Learner]  # from the game, those settings, `steps=` and any options
    parts: Callable[..., list[Callable[..., object]]] | None = None  # from the same options
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    handcrafted: bool = False
    seeks_equilibria: bool = False
    shield: str | None = None  # the kind that its name promises
    defaults: Sections = dataclasses.field(default_factory=dict)
    own: type[Learner] | None = None  # a user's learner

    @classmethod
    def of(cls, learner: type[Learner]) -> "Algorithm":
        """Make the algorithm of a user's learner, whose settings are under `[learner]`."""
        if missing := sorted(learner.__abstractmethods__):
            raise UserError(f"{learner.__name__} does not define {', '.join(missing)}.")
        return cls(learner.__name__, ("learner",), learner, own=learner)

    @property
    def section_types(self) -> Mapping[str, type[Settings]]:
        """Its own sections, and those of the algorithms that may search for deviations from it."""
        return (
            {**SECTIONS, "learner": get_type_hints(self.own)["settings"]} if self.own else SECTIONS
        )

    @property
    def is_plain_ippo(self) -> bool:
        """Whether it is `ippo`, with or without a shield."""
        differs = self.options or self.handcrafted or self.seeks_equilibria
        return self.sections == ("ppo",) and not differs

    @property
    def counterfactual(self) -> bool:
        return "counterfactual" in self.options

    @property
    def reads(self) -> frozenset[str]:
        """The settings that its parts read. Those of a user's learner are not known."""
        return read_by(*self.parts(**self.options)) if self.parts else frozenset()

    @property
    def keeps_limits(self) -> bool:
        """Whether it learns to keep a task's constraints and its `cost_limit`."""
        return "cost_limit" in self.reads

    def ignores(self, given: Collection[str] = ()) -> frozenset[str]:
        """The settings that none of its parts reads, if the user has `given` those parts."""
        if self.parts is None:
            return frozenset()
        own = self.parts(**self.options, **dict.fromkeys(given, True))
        return frozenset().union(*(SECTIONS[section].unread_by(own) for section in self.sections))

    def learner(
        self, game: Playable, learning: Mapping[str, Any], steps: int, **given: Any
    ) -> Learner:
        """Build it from the `learning` settings, by section, and any `given` parts."""
        if self.own and (extra := given.keys() - {x.name for x in dataclasses.fields(self.own)}):
            raise UserError(f"{self.summary} has no field '{min(extra)}', so it would ignore one.")
        settings = (learning[section] for section in self.sections)
        return self.build(game, *settings, steps=steps, **self.options, **given)

    def settled(
        self, game: Playable, learning: Mapping[str, Any], steps: int, **given: Any
    ) -> dict[str, Any]:
        """The settings with each "auto" replaced by what it means in this training game, so that
        a stored run never depends on it."""
        if "nashq" in self.sections:
            form = {"representation": representation(game, learning["nashq"], given)}
            learning = {**learning, "nashq": dataclasses.replace(learning["nashq"], **form)}
        return {**learning, self.sections[0]: self.learner(game, learning, steps, **given).settings}


def _ppo(summary: str, defaults: Mapping[str, Any] | None = None, **options: object) -> Algorithm:
    tables = {"ppo": defaults} if defaults else {}
    return Algorithm(summary, ("ppo",), IPPO, IPPO.parts, options, defaults=tables)


def _q(summary: str, defaults: Mapping[str, Any] | None = None, **options: object) -> Algorithm:
    tables = {"q": defaults} if defaults else {}
    return Algorithm(summary, ("q",), IQL, IQL.parts, options, defaults=tables)


def _variants(name: str, family: Algorithm) -> dict[str, Algorithm]:
    def variant(change: str, **flags: Any) -> Algorithm:
        return dataclasses.replace(family, summary=f"{family.summary}, {change}", **flags)

    relabelling = {**family.options, "counterfactual": True}
    return {
        name: family,
        f"{name}_cer": variant("with counterfactual replay", options=relabelling),
        f"hc_{name}": variant("on the handcrafted reward", handcrafted=True),
    }


def _shielded(kind: str, family: Algorithm) -> Algorithm:
    # Masks change with the profile, so agents who did not see it would face a shifting game.
    defaults = {"game": {"show_shield": True}} if kind == "contract" else {}
    summary = f"{family.summary}, under a {kind} shield"
    return dataclasses.replace(family, summary=summary, shield=kind, defaults=defaults)


_REGULARISED = {
    "num_envs": 256,
    "rollout_steps": 64,
    "epochs": 1,
    "minibatches": 16,
    "gae_lambda": 0.3,
    "learning_rate": 4e-3,
    "regulariser": "log_barrier",
    "entropy_weight": 0.1,
    "final_entropy_weight": 0.002,
    "activation": "relu",
    "bounded_value": True,
}
_ICPO = {"hidden": (64, 32), "cost_gae_lambda": 0.5}
# Uncut traces would estimate the value of the exploring team, in which agents miscoordinate.
_FACTORISED = {"share_parameters": True, "cut_traces": True}
_PQN = {
    "hidden": (256, 256),
    "layer_norm": True,
    "share_parameters": True,
    "q_lambda": 0.3,
    "final_epsilon": 0.1,
    "exploration_share": 0.1,
}

_FAMILIES = {
    "ippo": _ppo("Independent PPO"),
    "pr2_ippo": _ppo("PPO with a PR2 critic", pr2=True),
    "iql": _q("Independent Q-learning"),
    "pr2_iql": _q("Q-learning with a PR2 head", pr2=True),
    "nashq": Algorithm("Nash-Q", ("q", "nashq"), nash_q, nash_q_parts, seeks_equilibria=True),
}
_JOINT_PPO = _ppo("PPO over joint actions", chooser=Centre)

ALGORITHMS = {name: row for family in _FAMILIES.items() for name, row in _variants(*family).items()}
ALGORITHMS |= {
    "ippo_reg": dataclasses.replace(
        _ppo("PPO with a fading barrier, for competitive games", _REGULARISED),
        seeks_equilibria=True,
    ),
    "shielded_ippo": _shielded("factorised", _FAMILIES["ippo"]),
    "shielded_iql": _shielded("factorised", _FAMILIES["iql"]),
    "contract_ippo": _shielded("contract", _FAMILIES["ippo"]),
    "contract_iql": _shielded("contract", _FAMILIES["iql"]),
    "joint_ppo": _JOINT_PPO,
    "shielded_joint_ppo": _shielded("joint", _JOINT_PPO),
    "lagrangian_ippo": _ppo("PPO with a price on each limit", constraint=Lagrangian),
    "lagrangian_mappo": _ppo(
        "PPO with central critics and a price on each limit",
        constraint=Lagrangian,
        central_critic=True,
    ),
    "lagrangian_iql": _q("Q-learning with a price on each limit", estimates=PricedValues),
    "icpo": _ppo("Independent Constrained Policy Optimization", _ICPO, constraint=TrustRegion),
    "mappo": _ppo("PPO with central critics", central_critic=True),
    "vdn": _q("Q-learning of the team's summed value", _FACTORISED, estimates=TeamValues),
    "qmix": _q("Q-learning of the team's value, by a mixer", _FACTORISED, estimates=MixedValues),
    "pqn_vdn": _q(
        "Q-learning of the team's summed value, without replay",
        _PQN,
        estimates=TeamValues,
        updates_from=FromRollout,
    ),
}
