"""The defaults of all tasks, where they differ from those of the sections' classes."""

from collections.abc import Mapping
from typing import Any

from jaxmarl_ltl.evaluation import EvaluationSettings
from jaxmarl_ltl.games.specs import CONSTRAINT_OPTIONS, SAFETY_OPTIONS
from jaxmarl_ltl.tasks.parts import MODEL_ENV, algorithm_named

Values = Mapping[str, Any]
"""Settings by their full names, such as "ppo.gamma"."""

FORMULA, CONSTRAINTS = "objective.formula", "objective.constraints"

FORMULA_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "game": {"reward_mode": "early", "monitor_encoding": "summarised"},
    "ppo": {"gamma": 0.99, "activation": "relu", "scale_inputs": True, "entropy_weight": 0.03},
    "q": {"gamma": 0.98, "scale_inputs": True},
}
# A safety task bootstraps past its step limit, so its values are finite only if discounted.
SAFETY_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "game": vars(SAFETY_OPTIONS),
    "ppo": {"gamma": 0.99, "gae_lambda": 0.95, "guidance": "off"},
    "q": {"gamma": 0.99, "guidance": "off"},
    "learner": {"guidance": "off"},
    "evaluation": {"episodes": 1000},
}
# Agents who must keep constraints see how those stand, and a certificate needs many episodes.
CONSTRAINT_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "game": vars(CONSTRAINT_OPTIONS),
    "evaluation": {"episodes": EvaluationSettings.episodes},
}
# A policy that becomes certain before the prices are right never recovers, so PPO explores under a
# fading barrier. A Q-learner must soon act greedily, since its prices go by what it does.
ADAPTIVE_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "ppo": {"regulariser": "log_barrier", "entropy_weight": 0.2, "final_entropy_weight": 0.002}
    | {"activation": "relu", "epochs": 2, "gae_lambda": 0.8, "cost_value_scale": 0.1}
    | {"averaged_share": 0.2},
    "q": {"exploration_share": 0.2, "final_epsilon": 0.02, "multiplier_rate": 1},
}
# A discount would lead away from a model's exact values, and from a game's equilibria.
EXACT_DEFAULTS: Mapping[str, Mapping[str, Any]] = {"ppo": {"gamma": 1}, "q": {"gamma": 1}}
# A user's formula that needs guidance gets a long run. Late in such a run, a plain network under
# Adam stops improving, and these settings keep PPO learning. A Q-learner must stop acting at random
# while guidance still leads it.
GUIDED_STEPS = 4_000_000
GUIDED_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "ppo": {"update_rule": "muon", "learning_rate": 6e-3, "layer_norm": True}
    | {"share_torso": True, "epochs": 2, "gae_lambda": 0.8},
    "q": {"exploration_share": 0.1},
}


def default_values(env_name: str, given: Values, algorithm: str | None) -> Values:
    """The settings that a task has unless its files or the user, who have `given` some, say
    otherwise."""
    has_formula = bool(given.get(FORMULA))
    row = algorithm_named(algorithm) if algorithm else None
    values = dotted(FORMULA_DEFAULTS if has_formula else SAFETY_DEFAULTS)
    if given.get(CONSTRAINTS) and not has_formula:
        values |= dotted(CONSTRAINT_DEFAULTS)
    if has_formula and (env_name == MODEL_ENV or (row and row.seeks_equilibria)):
        values |= dotted(EXACT_DEFAULTS)
    if row and "multiplier_rule" in row.reads:
        values |= _adaptive_defaults(row.sections[0], given)
    return values | dotted(row.defaults if row else {})


def _adaptive_defaults(section: str, given: Values) -> Values:
    """The adaptive rule for multipliers, with the settings that go with it.

    A limit of 0 does not need it, because its multiplier only rises and so cannot oscillate.
    """
    is_needed = given.get(CONSTRAINTS) or given.get(f"{section}.cost_limit")
    if given.get(f"{section}.multiplier_rule", "adaptive" if is_needed else "plain") == "plain":
        return {}
    own = {"multiplier_rule": "adaptive", **ADAPTIVE_DEFAULTS[section]}
    if given.get(f"{section}.entropy_weight", 1) <= own.get("final_entropy_weight", -1):
        del own["final_entropy_weight"]  # the bonus must not grow
    return dotted({section: own})


def dotted(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{title}.{name}": x for title, table in tables.items() for name, x in table.items()}


def in_section(section: str, values: Values) -> dict[str, Any]:
    """The settings of one section, by their short names."""
    prefix = f"{section}."
    return {key.removeprefix(prefix): x for key, x in values.items() if key.startswith(prefix)}
