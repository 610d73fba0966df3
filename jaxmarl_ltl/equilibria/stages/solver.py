"""Sending each game to the cheapest method that is sure of its best equilibrium."""

from typing import Literal

import numpy as np
from jaxtyping import Bool

from jaxmarl_ltl.equilibria.stages import games, reduction
from jaxmarl_ltl.equilibria.stages.bimatrix import best_nash
from jaxmarl_ltl.equilibria.stages.correlated import best_correlated
from jaxmarl_ltl.equilibria.stages.games import Criteria, Joint, Payoffs
from jaxmarl_ltl.equilibria.stages.many_players import best_found
from jaxmarl_ltl.equilibria.stages.reduction import Masks
from jaxmarl_ltl.models.solvers.matrix_games import optimal_strategies

Concept = Literal["nash", "correlated"]
Attempt = tuple[Joint, Bool[np.ndarray, "games"]]
"""Distributions, and which of them are sure to be the best equilibrium."""


def best_equilibria(payoffs: Payoffs, masks: Masks, concept: Concept, criteria: Criteria) -> Joint:
    """Over the allowed actions. Payoffs of the others are not read."""
    joint, is_open = np.zeros(payoffs[:, 0].shape), np.ones(len(payoffs), bool)
    for alike, cells in reduction.by_shape(masks):
        joint[cells], settled = _unbeatable_pure(reduction.at(payoffs, cells), criteria)
        is_open[alike] = ~settled
    if is_open.any():
        joint[is_open] = _reduced(payoffs[is_open], masks[is_open], concept, criteria)
    return joint


def team_optima(payoffs: Payoffs, masks: Masks) -> Joint:
    """The first allowed joint action of the greatest sum, whoever would rather deviate."""
    values = games.flattened(payoffs, 2).swapaxes(1, 2)
    allowed = games.flattened(games.independently(*masks.swapaxes(0, 1)), 1)
    return games.certainly(Criteria().best(values, 1.0 * ~allowed), payoffs.shape[2:])


def _reduced(payoffs: Payoffs, masks: Masks, concept: Concept, criteria: Criteria) -> Joint:
    two_players = payoffs.shape[1] == 2
    nash = best_nash if two_players else best_found
    in_full = nash if concept == "nash" else best_correlated
    joint = np.zeros(payoffs[:, 0].shape)
    masks = reduction.without_needless(payoffs, masks, criteria.tolerance)
    for _, cells in reduction.by_shape(masks):
        own = reduction.at(payoffs, cells)
        found, settled = _unbeatable_pure(own, criteria)
        settled |= own[0, 0].size == 1
        if two_players:
            found[~settled], settled[~settled] = _constant_sum(own[~settled], criteria)
        if not settled.all():
            found[~settled] = in_full(own[~settled], criteria)
        joint[cells] = found
    return joint


def _unbeatable_pure(payoffs: Payoffs, criteria: Criteria) -> Attempt:
    """A pure equilibrium is the best if no distribution at all could be better."""
    values, regrets = games.pure_candidates(payoffs)
    chosen, sums = criteria.best(values, regrets), values.sum(axis=2)
    own = np.arange(len(values)), chosen
    sure = (regrets[own] <= criteria.tolerance) & (sums[own] >= sums.max(axis=1) - games.ROUNDING)
    if criteria.select == "fair":
        sure &= np.ptp(values[own], axis=1) <= games.EQUAL_SPREAD
    return games.certainly(chosen, payoffs.shape[2:]), sure


def _constant_sum(payoffs: Payoffs, criteria: Criteria) -> Attempt:
    """All equilibria of such a game, correlated ones too, have the minimax payoffs."""
    joint = np.zeros(payoffs[:, 0].shape)
    opposed = np.ptp(payoffs.sum(axis=1), axis=(1, 2)) <= criteria.tolerance
    mixtures = optimal_strategies(payoffs[opposed, 0])
    joint[opposed] = games.independently(*(own * (own > games.ROUNDING) for own in mixtures))
    return joint, opposed & (games.regret(payoffs, joint) <= criteria.tolerance)
