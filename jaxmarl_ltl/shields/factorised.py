"""Shields that each agent keeps alone, whatever its teammates do."""

import contextlib
import statistics
from collections.abc import Sequence

import numpy as np

from jaxmarl_ltl._core.batching import for_each
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.shields.exact import Exact, View
from jaxmarl_ltl.shields.monitor_tables import REJECTED, MonitorTable
from jaxmarl_ltl.shields.obligations import Obligations
from jaxmarl_ltl.shields.plans import Plan, permissiveness
from jaxmarl_ltl.shields.product import Product
from jaxmarl_ltl.shields.profile import Profile
from jaxmarl_ltl.shields.safety_game import SafetyGame
from jaxmarl_ltl.shields.settings import ShieldSettings
from jaxmarl_ltl.shields.solver import Solution
from jaxmarl_ltl.shields.views import view_of

_REPORTED_STATES = 50_000  # of the whole team, which is enumerated only for the report


def factorised_profile(
    views: Sequence[View], own: Obligations, settings: ShieldSettings
) -> Profile:
    safety_games = {view: SafetyGame(view) for view in views}
    solutions = [
        safety_games[view_of(views, i)].realize(formulas, i) for i, formulas in enumerate(own)
    ]
    controllers = [
        Plan.of(solution).controller({agent: view_of(views, agent).seats.index(agent)})
        for agent, solution in enumerate(solutions)
    ]
    reachable = best_return = None
    with contextlib.suppress(UserError):
        whole = views[0] if len(views) == 1 else Exact(views[0].env, _REPORTED_STATES)
        plan = _all_obeying(whole, views, solutions)
        reachable = plan.reaches(SafetyGame(whole).goal(settings.goal))
        best_return = plan.best_return(whole.env.horizon)
    return Profile(
        own,
        winning=[int(solution.winning.sum()) for solution in solutions],
        permissiveness=statistics.fmean(map(_permissiveness, solutions)),
        goal_reachable=reachable,
        best_return=best_return,
        controllers=tuple(controllers),
    )


def _permissiveness(solution: Solution) -> float:
    product = solution.product
    legal = product.arena.legal[product.states, solution.agent]
    return permissiveness(solution.safe, legal, solution.winning & ~product.ended)


def _all_obeying(whole: View, views: Sequence[View], solutions: Sequence[Solution]) -> Plan:
    """Every agent's masks at once, on a model of the whole team."""
    arena, monitor_tables, tables = whole.arena(), [], []
    for agent, solution in enumerate(solutions):
        product, seen_as = solution.product, _seen_as(whole, view_of(views, agent))
        table = np.zeros((*product.monitor_table.moves.shape, arena.num_actions), bool)
        table[product.monitors, product.states] = solution.safe
        monitor_tables.append(
            MonitorTable(np.where(seen_as < 0, REJECTED, product.monitor_table.moves[:, seen_as]))
        )
        tables.append(table[:, seen_as])
    product = Product.explore(
        arena, MonitorTable.all_of(monitor_tables, len(arena)), whole.max_states
    )
    monitors = np.array(product.monitor_table.members)[product.monitors].T
    each = [table[own, product.states] for table, own in zip(tables, monitors, strict=True)]
    return Plan(product, np.stack(each, axis=1))


def _seen_as(whole: View, view: View) -> np.ndarray:
    """For each state of the whole, the view's, or -1."""
    if view == whole:
        return np.arange(len(whole.arena()))
    assert isinstance(whole, Exact)
    keys = for_each(view.key, whole.model().env_states, None, whole.arena().ended)
    numbers = {key.tobytes(): i for i, key in enumerate(view.arena().keys)}
    return np.array([numbers.get(key.tobytes(), -1) for key in keys])
