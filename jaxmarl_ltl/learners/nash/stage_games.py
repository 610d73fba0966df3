"""Nash equilibria of one-shot games, in float32 on the device. Use `vmap` for many."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.platforms import by_platform
from jaxmarl_ltl.learners.nash.mixed_equilibria import action_payoffs, lemke_howson, newton_search
from jaxmarl_ltl.learners.settings import NashSettings

Payoffs = Float[Array, "players *actions"]
Mask = Bool[Array, "players most_actions"]

_ACCURACY = 4e-6  # what float32 can reach, as a share of the payoffs' range


class Equilibrium(NamedTuple):
    strategies: Float[Array, "players most_actions"]
    regret: Float[Array, ""]  # the most that any player gains by deviating alone


def solve_stage_game(payoffs: Payoffs, mask: Mask | None, settings: NashSettings) -> Equilibrium:
    """One equilibrium over the allowed actions, chosen by a fixed rule.

    A pure one comes first. "payoff_dominant" takes the highest sum of payoffs, then the highest
    least payoff, then the earliest joint action; "first" takes the earliest. Otherwise it is the
    first mixed one that numbered attempts find, or failing that the attempt of least regret.
    """
    payoffs, mask = _as_cube(payoffs.astype(jnp.float32), mask)
    players = len(payoffs)
    along = [
        jnp.expand_dims(mask[i], [j for j in range(players) if j != i]) for i in range(players)
    ]
    allowed = functools.reduce(jnp.logical_and, along)
    pure = _best_pure(payoffs, allowed, settings)
    if players == 1:
        return pure

    # The searches work on payoffs in [1, 2], where a blocked action is strictly dominated.
    axes = tuple(range(1, payoffs.ndim))
    low = payoffs.min(axes, where=allowed, initial=jnp.inf, keepdims=True)
    spread = payoffs.max(axes, where=allowed, initial=-jnp.inf, keepdims=True) - low
    scaled = jnp.where(allowed, 1 + (payoffs - low) / jnp.where(spread > 0, spread, 1), 1)
    scaled = jnp.stack([jnp.where(own, s, 0.5) for own, s in zip(along, scaled, strict=True)])
    search = functools.partial(lemke_howson if players == 2 else newton_search, scaled)

    def attempt(number: Array) -> Equilibrium:
        weights = jnp.where(mask, search(number), 0).clip(min=0)
        strategies = weights / weights.sum(axis=1, keepdims=True)
        return Equilibrium(strategies, regret(payoffs, strategies, mask))

    enough = jnp.maximum(settings.tolerance, _ACCURACY * spread.max())
    attempts = settings.solver_attempts or (mask.size if players == 2 else 2)
    return _first_good(attempt, pure, enough, attempts)


def regret(payoffs: Payoffs, strategies: Array, mask: Mask) -> Float[Array, ""]:
    values = jnp.where(mask, action_payoffs(payoffs, strategies), -jnp.inf)
    shortfall = jnp.where(mask, values.max(axis=1, keepdims=True) - values, 0)
    return (strategies * shortfall).sum(axis=1).max()


def _as_cube(payoffs: Payoffs, mask: Mask | None) -> tuple[Payoffs, Mask]:
    """Give everyone the same number of actions, with the added ones blocked."""
    counts = np.array(payoffs.shape[1:])
    real = jnp.asarray(np.arange(counts.max()) < counts[:, None])
    cube = jnp.pad(payoffs, [(0, 0), *((0, counts.max() - count) for count in counts)])
    if mask is None:
        return cube, real
    return cube, real & (mask | ~mask.any(axis=1, keepdims=True))  # training reports an empty one


def _best_pure(payoffs: Payoffs, allowed: Array, settings: NashSettings) -> Equilibrium:
    """The selected pure equilibrium, or else a joint action of least regret."""
    gains = [
        own.max(axis=i, where=allowed, initial=-jnp.inf, keepdims=True) - own
        for i, own in enumerate(payoffs)
    ]
    regrets = jnp.where(allowed, functools.reduce(jnp.maximum, gains), jnp.inf).ravel()
    candidates = regrets <= jnp.maximum(settings.tolerance, regrets.min())
    if settings.equilibrium_selection == "payoff_dominant":
        for score in (payoffs.sum(axis=0).ravel(), payoffs.min(axis=0).ravel()):
            best = score.max(where=candidates, initial=-jnp.inf)
            candidates &= score >= best - settings.tolerance
    choice = candidates.argmax()
    actions = jnp.stack(jnp.unravel_index(choice, allowed.shape))
    return Equilibrium(jax.nn.one_hot(actions, len(allowed), dtype=jnp.float32), regrets[choice])


def _first_good(
    attempt: Callable[[Array], Equilibrium], best: Equilibrium, enough: Array, attempts: int
) -> Equilibrium:
    """The first, from `best` on, whose regret is small enough, or else the one with the least."""

    def unsolved(carry: tuple[Array, Equilibrium]) -> Array:
        return (carry[1].regret > enough) & (carry[0] < attempts)

    def try_next(carry: tuple[Array, Equilibrium]) -> tuple[Array, Equilibrium]:
        number, best = carry
        found = attempt(number)
        better = found.regret < best.regret  # false if the attempt broke down into NaN
        return number + 1, jax.tree.map(lambda new, old: jnp.where(better, new, old), found, best)

    def in_turn() -> Equilibrium:
        return jax.lax.while_loop(unsolved, try_next, (jnp.int32(0), best))[1]

    def all_at_once() -> Equilibrium:
        found = jax.vmap(attempt)(jnp.arange(attempts, dtype=jnp.int32))
        each = jax.tree.map(lambda x, later: jnp.concatenate([x[None], later]), best, found)
        regrets = jnp.where(jnp.isnan(each.regret), jnp.inf, each.regret)
        return take(each, jnp.maximum(regrets, enough).argmin())

    return by_platform(cpu=in_turn, accelerator=all_at_once)
