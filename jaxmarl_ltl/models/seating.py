"""A product in which some seats play fixed policies."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array, vstack

from jaxmarl_ltl._core.batching import take
from jaxmarl_ltl._core.joint_actions import joint_actions, places
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game, GameState, Policy
from jaxmarl_ltl.games.match import inputs, seat
from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.distribution import StateDistribution
from jaxmarl_ltl.models.game_product import Private, Product
from jaxmarl_ltl.models.model import ExplicitModel, rewards_by_choice
from jaxmarl_ltl.models.precision import precision_of
from jaxmarl_ltl.models.products import MAX_TRANSITIONS
from jaxmarl_ltl.models.sparse import TOLERANCE, ModelError
from jaxmarl_ltl.models.transitions import TransitionFunction

Seats = Sequence[Policy | None]
_CHECKED_NODES, _CHECKED_DRAWS = 32, 4096


@dataclass(frozen=True, eq=False)
class Seated:
    """Its actions are the joint actions of the `free` seats."""

    model: ExplicitModel
    nodes: Int[np.ndarray, "states"]  # of the product
    free: tuple[int, ...]


def checked_seats(game: Game, profile: Seats | None) -> Seats:
    seats = [None] * game.num_agents if profile is None else profile
    fits = isinstance(seats, Sequence) and len(seats) == game.num_agents
    if not fits or not all(isinstance(policy, Policy | None) for policy in seats):
        raise UserError(f"A profile has {game.num_agents} seats, each a Policy or None.")
    seats = [policy and seat(game, i, policy) for i, policy in enumerate(seats)]
    for agent, policy in zip(game.agents, seats, strict=True):
        if policy and (policy.distribution is None or policy.init_carry is not None):
            raise ModelError(
                f"An exact product needs the policy of {agent} to have a `distribution` and no "
                "memory. Measure it by simulation, with evaluate_policies."
            )
    return seats


def probabilities(
    game: Game, state: GameState, private: Private, policies: Mapping[int, Any]
) -> Float[Array, "policies actions"]:
    seen = inputs(game, policies, state, private)
    return jnp.stack([p.distribution(p.params, *seen[i]) for i, p in policies.items()])


def seat_policies(product: Product, policies: Mapping[int, Policy]) -> Seated:
    """If a policy reads the clock, the states include the `step`."""
    free = tuple(i for i in range(product.monitored.game.num_agents) if i not in policies)
    if not policies:
        return Seated(product.model, np.arange(product.model.n_states), free)
    return Seated(*_Mixer(product, policies).model(), free)


def check_distributions(product: Product, policies: Mapping[int, Policy]) -> None:
    """Raise if, in a sample of nodes, a policy draws otherwise than its `distribution` says."""
    game = product.monitored.game

    def drawn_and_declared(state: GameState, private: Private, policies: Any) -> Any:
        seen = inputs(game, policies, state, private)
        keys = jax.random.split(jax.random.key(0), _CHECKED_DRAWS)
        draws = [
            jax.vmap(partial(p.apply, p.params, None, *seen[i]))(keys)[0]
            for i, p in policies.items()
        ]
        counts = jax.nn.one_hot(jnp.stack(draws), game.num_actions).sum(axis=1)
        return counts, probabilities(game, state, private, policies)

    some = np.unique(np.linspace(0, len(product.acting) - 1, _CHECKED_NODES).astype(int))
    sample = product.restricted(some)
    for counts, declared in itertools.islice(sample.tabulate(drawn_and_declared, policies), 64):
        expected = _CHECKED_DRAWS * declared
        wrong = (abs(counts - expected) > 7 * np.sqrt(abs(expected)) + 7).any(axis=(0, 2))
        if wrong.any():
            raise ModelError(
                f"The policy of {game.agents[list(policies)[wrong.argmax()]]} acts otherwise than "
                "its `distribution` says. Make that agree with `apply`."
            )


class _Mixer:
    """Mixes the choices of a product by the fixed agents' probabilities."""

    def __init__(self, product: Product, policies: Mapping[int, Policy]) -> None:
        game, self.function = product.monitored.game, product.model.transitions
        self.product, self.policies, self.fixed = product, dict(policies), list(policies)
        self.rows = self.function.matrix(self.function.values)
        self.parts = joint_actions(game.num_agents, game.num_actions)[self.function.actions]
        free = np.delete(self.parts, self.fixed, axis=1)
        self.n_actions = game.num_actions ** free.shape[1]
        self.free_actions = free @ places(free.shape[1], game.num_actions)
        self.places = np.full(self.function.n_states, -1)  # among the acting nodes
        self.places[product.acting] = np.arange(len(product.acting))
        self.precision = 0.0

    def model(self) -> tuple[ExplicitModel, np.ndarray]:
        starts, chances = self.product.model.initial.support()
        tables, repeats = self._tables(), 1
        first = next(tables)
        for other in tables:
            if (other != first).any():
                break
            repeats += 1
        else:
            everything = np.arange(self.function.n_states)
            return self._assemble([everything], [self._mix(everything, first)], starts, chances)

        layers, mixes, size = [starts], [], 0
        for step, table in enumerate(itertools.chain([first] * repeats, [other], tables)):
            mixes.append(self._mix(layers[-1], table))
            layers.append(np.unique(mixes[-1][-1].indices))
            if (size := size + mixes[-1][-1].nnz) > MAX_TRANSITIONS:
                raise ModelError(
                    f"The policies read the clock, and by step {step + 1} the product has over "
                    f"{MAX_TRANSITIONS:,} transitions. Use a shorter horizon."
                )
        return self._assemble(layers, mixes, np.arange(len(starts)), chances)

    def _tables(self) -> Iterator[np.ndarray]:
        function = partial(probabilities, self.product.monitored.game)
        for table in self.product.tabulate(function, self.policies):
            each = sum(precision_of(own) for own in table.swapaxes(0, 1))
            self.precision = max(self.precision, each)
            yield table.astype(np.float64)

    def _mix(self, states: np.ndarray, table: np.ndarray) -> tuple[Any, ...]:
        """Of each new choice: its place among `states`, its action, its weights, and its row."""
        choices, starts = sparse.select(self.function.choice_starts, states)
        places, acting = sparse.owners(starts), self.places[self.function.states[choices]]
        each = table[
            acting[:, None], np.arange(len(self.fixed)), self.parts[choices][:, self.fixed]
        ]
        weights = np.where(acting < 0, 1, each.prod(axis=1))
        keys = places.astype(np.int64) * self.n_actions + self.free_actions[choices]
        keys, rows = np.unique(keys, return_inverse=True)
        totals = np.bincount(rows, weights)
        if not (abs(totals - 1) < 100 * TOLERANCE).all() or (weights < 0).any():
            raise ModelError("A policy's probabilities do not sum to 1 over the allowed actions.")
        mixing = csr_array((weights / totals[rows], (rows, choices)), (len(keys), len(self.parts)))
        mixing.eliminate_zeros()
        return *np.divmod(keys, self.n_actions), mixing, mixing @ self.rows

    def _assemble(
        self, layers: list[np.ndarray], mixes: list[Any], starts: np.ndarray, chances: np.ndarray
    ) -> tuple[ExplicitModel, np.ndarray]:
        """With several layers, each leads into the next, and the last stays where it is."""
        places, actions, mixings, rows = zip(*mixes, strict=True)
        offsets, unrolled = sparse.pointers(np.array([len(x) for x in layers])), len(layers) > 1
        states = np.concatenate([offsets[t] + own for t, own in enumerate(places)])
        successors = [
            offsets[t] + np.searchsorted(layers[t], own.indices)
            for t, own in enumerate(rows, start=unrolled)
        ]
        function = TransitionFunction.from_rows(
            offsets[-1],
            self.n_actions,
            states,
            np.concatenate(actions),
            sparse.pointers(np.concatenate([np.diff(own.indptr) for own in rows])),
            np.concatenate(successors),
            np.concatenate([own.data for own in rows]),
        )
        whole, nodes, mixing = self.product.model, np.concatenate(layers), vstack(mixings, "csr")
        pay = {name: mixing @ whole.choice_rewards(name) for name in whole.rewards}
        model = ExplicitModel(
            function,
            StateDistribution.over(offsets[-1], starts, chances),
            take(dict(whole.labels), nodes),
            {k: rewards_by_choice(function, states, np.concatenate(actions), pay[k]) for k in pay},
            take(dict(whole.valuations), nodes)
            | ({"step": sparse.owners(offsets)} if unrolled else {}),
            precision=whole.precision + self.precision,
        )
        return model, nodes
