"""Solving a Markov chain by eliminating one state at a time.

Nothing is ever subtracted (Grassmann, Taksar and Heyman), so each result has a small relative
error, however slow the chain and however tiny the value. That error is bounded as O'Cinneide's is:
a value is a ratio of polynomials with positive terms, each with one factor from every row.
"""

import decimal
import heapq
from decimal import Decimal

import numpy as np

from jaxmarl_ltl.models.solvers.choices import Choices

_MOST_OPERATIONS = 5_000_000
_DIGITS = decimal.Context(prec=34, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


def eliminate(chain: Choices, known: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Bounds on the values of the states that have a row, or None if that is too much work.

    The last states have the `known` values. No value or reward may be negative.
    """
    count = len(chain.states)
    if 4 * chain.rows.nnz > _MOST_OPERATIONS:
        return None
    with decimal.localcontext(_DIGITS):
        rows: list[dict[int, Decimal]] = [{} for _ in range(count)]
        into: list[set[int]] = [set() for _ in range(chain.n_states)]
        entries = chain.sources.tolist(), chain.rows.indices.tolist(), chain.rows.data.tolist()
        for source, target, chance in zip(*entries, strict=True):
            rows[source][target] = rows[source].get(target, 0) + Decimal(chance)
            into[target].add(source)
        rewards = list(map(Decimal, chain.rewards.tolist()))
        if (order := _eliminate_all(rows, into, rewards)) is None:
            return None
        values = [Decimal(0)] * count + list(map(Decimal, known.tolist()))
        for state in reversed(order):
            later = (chance * values[target] for target, chance in rows[state].items())
            values[state] = sum(later, rewards[state])
    # The rounding here is nothing beside that of the rows, which came as doubles.
    error = 2 * count * (8 + np.diff(chain.rows.indptr).max()) * np.finfo(float).eps
    found = np.array(values[:count], float)
    return found * (1 - error), found * (1 + error) + np.finfo(float).tiny


def _eliminate_all(
    rows: list[dict[int, Decimal]], into: list[set[int]], rewards: list[Decimal]
) -> list[int] | None:
    """The order, cheapest first. Each row then leads only to states that come after it."""

    def cost(state: int) -> int:
        return len(rows[state]) * len(into[state])

    waiting, order, work = sorted((cost(state), state) for state in range(len(rows))), [], 0
    while waiting:
        expected, state = heapq.heappop(waiting)
        if cost(state) > 2 * expected + 2:
            heapq.heappush(waiting, (cost(state), state))
            continue
        if (work := work + cost(state)) > _MOST_OPERATIONS:
            return None
        order.append(state)
        rows[state].pop(state, None)  # a loop is repeated until play leaves it
        total = sum(rows[state].values())
        row = rows[state] = {target: chance / total for target, chance in rows[state].items()}
        rewards[state] /= total
        for target in row:
            into[target].discard(state)
        for source in into[state] - {state}:
            through = rows[source].pop(state)
            rewards[source] += through * rewards[state]
            for target, chance in row.items():
                rows[source][target] = rows[source].get(target, 0) + through * chance
                into[target].add(source)
    return order
