"""Seeded random models, and independent ways to solve them."""

import itertools

import numpy as np

from jaxmarl_ltl import models


def build(rows, goal, rewards=None, start=0):
    """`rows[state][action][successor]` is a probability or an interval."""
    entries = [value for row in rows.values() for entry in row.values() for value in entry.values()]
    count = 1 + max(*rows, *(t for row in rows.values() for entry in row.values() for t in entry))
    sizes = count, 1 + max(action for row in rows.values() for action in row)
    is_interval = isinstance(entries[0], tuple)
    kind = models.IntervalTransitionFunction if is_interval else models.TransitionFunction
    return models.ExplicitModel(
        kind(*sizes, rows),
        models.StateDistribution(count, {start: 1}),
        {"goal": np.isin(np.arange(count), goal)},
        {"cost": models.RewardFunction(*sizes, rewards)} if rewards else {},
    )


def random_model(seed, states=30, actions=3, slack=None, optional=False):
    """The last state is the goal and the one before a trap. Many actions go to one near state, so
    end components abound. With `optional`, lower bounds may be 0."""
    rng, rows, rewards = np.random.default_rng(seed), {}, {}
    for state in range(states - 2):
        rows[state], rewards[state] = {}, {}
        for action in range(rng.integers(1, actions + 1)):
            targets = rng.choice(states, rng.integers(2, 4), replace=False)
            if rng.random() < 0.3:
                targets = [(state + rng.integers(-1, 2)) % (states - 2)]
            chances = rng.dirichlet([2] * len(targets))
            if slack:
                lower = chances * (1 - slack) * (rng.random(len(targets)) > 0.5 * optional)
                chances = zip(lower, np.minimum(chances + slack * rng.random(), 1), strict=True)
            rows[state][action] = dict(zip(map(int, targets), chances, strict=True))
            rewards[state][action] = rng.choice([0, 0, 1, 2.5])
    rows[states - 1] = {0: {states - 1: (1, 1) if slack else 1}}
    return build(rows, [states - 1], rewards)


def slow_chain(depth, slack=0.0):
    """After Haddad and Monmege: either end takes `depth` lucky steps in a row, and a miss starts
    over. The goal's side is chosen with probability 0.7, which is therefore the value."""

    def coin(chance, first, second):
        odds = {first: chance, second: 1 - chance}
        return {0: {t: (p - slack, p + slack) if slack else p for t, p in odds.items()}}

    rows = {0: coin(0.7, 1, depth + 1)}
    for side in (0, depth):
        rows |= {side + i: coin(0.5, side + i + 1, 0) for i in range(1, depth)}
    return build(rows, [depth])


def storm_values(stormpy, model, question, nature=None):
    """Storm's value of every state of one of its models, to well within 1e-6."""
    options = {}
    if not model.is_exact:
        environment = stormpy.Environment() if nature else stormpy.environments.sound()
        for solver in (environment.solver().min_max(), environment.solver().native()):
            solver.precision = stormpy.environments.Rational("1/1000000000000")
        options["environment"] = environment
    if nature:
        mode = stormpy.UncertaintyResolutionMode
        options["uncertainty_resolution_mode"] = (
            mode.ROBUST if nature == "hostile" else mode.COOPERATIVE
        )
    result = stormpy.model_checking(model, stormpy.parse_property(question), **options)
    return np.array([float(result.get_value(state)) for state in range(model.nr_states)])


def through_drn(stormpy, model, folder):
    models.write_drn(model, folder / "model.drn")
    kind = stormpy.Interval if model.transitions.is_interval else float
    return stormpy.build_model_from_drn[kind](folder / "model.drn")


def vertices(row):
    """Every corner of the distributions that a row of intervals admits."""
    corners = set()
    for order in itertools.permutations(row):
        left, corner = 1 - sum(lower for lower, _ in row.values()), {}
        for successor in order:
            lower, upper = row[successor]
            corner[successor] = lower + (share := min(max(left, 0), upper - lower))
            left -= share
        corners.add(tuple(sorted((t, p) for t, p in corner.items() if p > 1e-12)))
    return corners


def by_enumeration(model, maximise, nature_maximises, policy=None):
    """The least fixed point of reaching the goal, approached from below over all corners."""
    function, goal = model.transitions, model.labels["goal"]
    corners = np.zeros((model.n_states, model.n_actions, 6, model.n_states))
    for state in range(model.n_states):
        actions = list(function[state]) if policy is None else [policy[state]]
        for slot, action in zip(range(model.n_actions), itertools.cycle(actions)):
            row = {
                t: p if function.is_interval else (p, p) for t, p in function[state, action].items()
            }
            for i, corner in zip(range(6), itertools.cycle(vertices(row))):
                corners[state, slot, i, [t for t, _ in corner]] = [p for _, p in corner]
    values, states, actions = 1.0 * goal, np.arange(len(goal)), np.arange(model.n_actions)
    for sweep in range(1, 10_000):
        picks = (np.argmax if nature_maximises else np.argmin)(corners @ values, axis=2)
        rows = corners[states[:, None], actions, picks]
        chain = rows[states, (np.argmax if maximise else np.argmin)(rows @ values, axis=1)]
        chain[goal] = np.eye(len(goal))[goal]
        values, before = chain @ values, values
        if abs(values - before).max() < 1e-14:
            return values
        if sweep % 2000 == 0:  # by now both sides have settled, and only the chain is slow
            for _ in range(30):
                chain = chain @ chain / (chain @ chain).sum(axis=1, keepdims=True)
            values = chain @ values
    raise AssertionError("no convergence")
