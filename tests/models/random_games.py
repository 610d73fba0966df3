"""Small random environments, given by tables, and a plain reading of those tables."""

import functools
import itertools
import random
from collections import Counter
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxmarl_ltl as jl

PLACES, HORIZON = 6, 4
JOINT = list(itertools.product(range(2), repeat=2))
QUIRKS = (
    "late_rules",
    "late_label",
    "last_label",
    "sees_clock",
    "truncates",
    "hides",
    "counts_down",
)
NAMES = ("timeout", "terminal", "stochastic_termination", "a_satisfied", "safety_satisfied", "step")


@dataclass(frozen=True)
class Tables(jl.Environment):
    """The third atom is the hazard. `tally` grows without bound, and nothing reads it."""

    seed: int
    quirks: tuple[str, ...]

    version = 1
    agents = ("a", "b")
    num_actions = 2
    observation_space = jl.Box((PLACES + 1,), jnp.float32, 0, HORIZON)
    horizon = HORIZON

    @functools.cached_property
    def atoms(self):
        return tuple(random.Random(self.seed).sample(NAMES, 3))

    @functools.cached_property
    def tables(self):
        rng = np.random.default_rng(self.seed)
        moves = rng.integers(0, PLACES, (2, PLACES, 2, 2, 2))  # [late, place, actions, noise]
        moves[:, :, 0, 1] %= PLACES - 1  # so that the hazard can always be avoided
        labels = np.column_stack([rng.random((PLACES, 2)) < 0.5, np.arange(PLACES) == PLACES - 1])
        labels[:2, :2] = np.eye(2)
        return moves, labels, rng.uniform(0.1, 0.9, PLACES), rng.integers(0, 5, PLACES)

    def rules(self, place, t, first, second, noise, xp=np):
        """The place, labels, reward, termination and truncation after step `t`, from 0."""
        moves, labels, _, pay = map(xp.asarray, self.tables)
        has = self.quirks.__contains__
        place = moves[1 * (t >= 2) if has("late_rules") else 0, place, first, second, 1 * noise]
        flips = [
            t == 1 if has("late_label") else False,
            t == HORIZON - 1 if has("last_label") else False,
        ]
        truncated = (t == HORIZON - 1) | ((place == 3) & has("truncates"))
        return (
            place,
            labels[place] ^ xp.array([*flips, False]),
            pay[place] * t,
            place == 4,
            truncated,
        )

    def view(self, place, t, xp=np):
        shown = place // 2 if "hides" in self.quirks else place
        return xp.append(xp.arange(PLACES) == shown, t if "sees_clock" in self.quirks else 0) * 1.0

    def time(self, state):
        return HORIZON - state["timer"] if "counts_down" in self.quirks else state["timer"]

    def reset_distribution(self):
        timer = HORIZON if "counts_down" in self.quirks else 0
        return {"place": jl.Categorical([0.3, 0.7]), "timer": timer, "tally": 0}

    def noise_distribution(self, state):
        return jl.Bernoulli(jnp.asarray(self.tables[2], jnp.float32)[state["place"]])

    def transition(self, state, actions, noise):
        place, labels, pay, *ending = self.rules(
            state["place"], self.time(state), *actions, noise, jnp
        )
        timer = state["timer"] + (-1 if "counts_down" in self.quirks else 1)
        after = {"place": place, "timer": timer, "tally": state["tally"] + place}
        return after, jl.Outcome(jnp.full(2, pay, jnp.float32), labels, *ending)

    def initial_labels(self, state):
        return jnp.asarray(self.tables[1])[state["place"]]

    def observe(self, state):
        return jnp.tile(self.view(state["place"], self.time(state), jnp), (2, 1))


def linear_policy(weights):
    """A softmax of everything that the seat observes."""
    return jl.Policy(_act, jnp.asarray(weights, jnp.float32), distribution=_probabilities)


def _probabilities(weights, obs, mask):
    return jax.nn.softmax(obs.vector()[: len(weights)] @ weights, where=mask)


def _act(weights, carry, obs, mask, key):
    return jax.random.categorical(key, jnp.log(_probabilities(weights, obs, mask))), carry


def plain_value(env, formula, weights, best=max):
    """By recursion over whole histories. A seat whose weights are None sees all, and is `best`."""
    parsed = jl.parse_formula(formula, env.atoms)

    @functools.cache
    def value(place, trace):
        t, shares = len(trace), []
        for own in weights:
            scores = None if own is None else np.exp(env.view(place, t) @ own)
            shares.append(None if own is None else scores / scores.sum())
        by_choice = Counter()
        for joint, noise in itertools.product(JOINT, (0, 1)):
            after, labels, _, *ending = env.rules(place, t, *joint, noise)
            longer = (*trace, frozenset(itertools.compress(env.atoms, labels)))
            later = jl.holds(parsed, longer) if any(ending) else value(int(after), longer)
            chance = env.tables[2][place] if noise else 1 - env.tables[2][place]
            for share, action in zip(shares, joint, strict=True):
                chance *= 1 if share is None else share[action]
            choice = tuple(a for share, a in zip(shares, joint, strict=True) if share is None)
            by_choice[choice] += chance * later
        return best(by_choice.values())

    return 0.3 * value(0, ()) + 0.7 * value(1, ())
