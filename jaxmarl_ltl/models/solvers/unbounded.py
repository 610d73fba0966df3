"""Play until a goal in an ordinary MDP: graph analysis first, and then certified numbers."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxmarl_ltl.models.solvers.choices import NONE, Choices
from jaxmarl_ltl.models.solvers.elimination import eliminate
from jaxmarl_ltl.models.solvers.fixed_point import Precise, enclose

_LOOSE = 1e-7  # the relative gap between two bounds


class Bounds(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    policy: np.ndarray  # each state's choice


def reach(choices: Choices, goal: np.ndarray, maximise: bool) -> Bounds:
    """The greatest or least probability of reaching the goal."""
    moving = ~goal[choices.states]
    if maximise:
        winning = choices.surely_reaching(goal)
        never, surely = ~choices.may_reach(goal, moving), goal | choices.offering(winning)
        policy = choices.toward(goal, winning)
    else:
        evading = choices.avoiding(goal, moving)
        never = choices.offering(evading)
        surely, policy = ~choices.may_reach(never, moving), choices.first(evading)
    unknown = ~(never | surely)
    allowed = unknown[choices.states]
    # A minimiser who could stay among the unknown states would have been found to have value 0.
    bounds = _solve(choices, surely.astype(Precise), allowed, allowed & maximise, maximise, policy)
    below_one = np.where(surely, 1, np.nextafter(1, 0))
    return Bounds(bounds.lower.clip(0, below_one), bounds.upper.clip(0, 1), bounds.policy)


def accumulate(choices: Choices, goal: np.ndarray, maximise: bool) -> Bounds:
    """The expected reward before the goal: infinite under a policy that may never get there.

    Rewards may be negative only if no policy can avoid the goal.
    """
    moving = ~goal[choices.states]
    if maximise:
        evading = choices.avoiding(goal, moving)
        policy = np.maximum(
            choices.first(evading), choices.toward(choices.offering(evading), moving)
        )
        allowed = moving & (policy == NONE)[choices.states]
    else:
        allowed, policy = choices.surely_reaching(goal), np.full(choices.n_states, NONE)
    values = np.where(goal, 0, Precise(np.inf))
    free = allowed & (choices.rewards == 0) & (not maximise)
    bounds = _solve(choices, values, allowed, free, maximise, policy)
    floor = 0 if (choices.rewards >= 0).all() else -np.inf
    return bounds._replace(lower=np.maximum(bounds.lower, floor))


def total(choices: Choices, maximise: bool) -> Bounds:
    """The expected sum of rewards, none negative, over a play that never ends."""
    paying, everything = choices.rewards > 0, np.ones(len(choices.states), bool)
    if not maximise:
        # The states whose every choice pays are lost to a player who would stay among the rest.
        resting = choices.avoiding(~choices.offering(~paying), ~paying)
        return accumulate(choices, choices.offering(resting), False)
    looping = choices.end_components(everything)[1] | ~choices.moving
    endless = choices.may_reach(choices.offering(looping & paying), everything)
    allowed = (choices.may_reach(choices.offering(paying), everything) & ~endless)[choices.states]
    values, policy = np.where(endless, Precise(np.inf), 0), np.full(choices.n_states, NONE)
    bounds = _solve(choices, values, allowed, allowed & ~paying, True, policy)
    return bounds._replace(lower=np.maximum(bounds.lower, 0))


def _solve(
    choices: Choices,
    values: np.ndarray,
    allowed: np.ndarray,
    free: np.ndarray,
    maximise: bool,
    policy: np.ndarray,
) -> Bounds:
    """Fill in the values and the policy of the states that have allowed choices.

    Play may stay for ever, at no cost, in an end component of the `free` choices. That would give
    Bellman's equation many solutions, so each such component becomes one state, with all its exits.
    """
    unknown, policy = choices.offering(allowed), policy.copy()
    lower, upper = values.copy(), values.copy()
    if unknown.any():
        component, inside = choices.end_components(free)
        merged, groups = np.unique(component[unknown], return_inverse=True)
        # Two more states stand for all those whose value is known to be 0 and 1.
        image = len(merged) + (values == 1)
        image[unknown] = groups
        quotient, origins = _quotient(choices, allowed, image, len(merged) + 2)
        least, most, exits = enclose(quotient, np.array([0, 1]), maximise)

        least, most = _tightened(quotient, least[: len(merged)], most[: len(merged)])
        lower[unknown], upper[unknown] = least[groups], most[groups]
        taken = np.zeros(len(allowed), bool)
        taken[origins[exits]] = True
        to_exit = np.maximum(choices.first(taken), choices.toward(choices.offering(taken), inside))
        policy[unknown] = to_exit[unknown]
    return Bounds(lower, upper, np.where(policy == NONE, choices.starts[:-1], policy))


def _tightened(choices: Choices, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, ...]:
    """A chain that is too slow for `enclose`, or whose values are too small, is eliminated."""
    is_chain = len(choices.states) == len(lower) and (choices.rewards >= 0).all()
    loose = is_chain and not (upper * (1 - _LOOSE) <= lower).all()
    if loose and (found := eliminate(choices, np.array([0, 1]))):
        return np.maximum(lower, found[0]), np.minimum(upper, found[1])
    return lower, upper


def _quotient(
    choices: Choices, allowed: np.ndarray, image: np.ndarray, size: int
) -> tuple[Choices, np.ndarray]:
    """The MDP over merged states, and the original of each of its choices.

    A choice is repeated until it leaves its state, so a loop of any probability costs no accuracy.
    """
    rows, targets = choices.rows, image[choices.rows.indices]
    leaving = np.where(targets != image[choices.sources], rows.data, 0)
    chances = np.add.reduceat(leaving, rows.indptr[:-1])
    origins = np.flatnonzero(allowed & (chances > 0))
    origins = origins[np.argsort(image[choices.states[origins]], kind="stable")]

    merged = csr_array((leaving, targets, rows.indptr), (len(allowed), size))[origins]
    merged.eliminate_zeros()
    merged.data /= np.repeat(chances[origins], np.diff(merged.indptr))
    rewards = choices.rewards[origins] / chances[origins]
    return Choices(merged, image[choices.states[origins]], rewards), origins
