"""Exact satisfaction in a temporal game, with any of its agents' policies fixed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array, vstack

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games import Game, GameState, Policy
from jaxmarl_ltl.games.match import inputs, seat
from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.distribution import StateDistribution
from jaxmarl_ltl.models.enumeration import GameModel, enumerate_env, joint_actions
from jaxmarl_ltl.models.model import ExplicitModel, rewards_by_choice
from jaxmarl_ltl.models.products import ENDED, MAX_TRANSITIONS, with_monitors
from jaxmarl_ltl.models.solutions import Solution, probability_at
from jaxmarl_ltl.models.solvers.matrix_games import optimal_strategies
from jaxmarl_ltl.models.sparse import TOLERANCE, ModelError
from jaxmarl_ltl.models.transitions import TransitionFunction

Seats = Sequence[Policy | None]
_STATES_PER_CALL = 2**14


def game_product(
    game: Game, profile: Seats | None = None, *, model: GameModel | None = None
) -> ExplicitModel:
    """The game's model × its monitors × the given policies. A seat with None stays free.

    Actions are the free agents' joint actions, so with every seat taken it is a Markov chain.
    The label `player_0_satisfied`, and likewise for the others, is the verdict after exactly the
    game's horizon of steps. If a policy depends on the clock, the states include the `step`.
    Pass `model` to use one enumeration for many questions.
    """
    game.require_objectives("A product with the monitors")
    seats = checked_seats(game, profile)
    model = _model_of(game, model)
    automata = {f"{a}_satisfied": q for a, q in zip(game.agents, game.automata, strict=True)}
    product = with_monitors(model, automata)
    return (
        product
        if all(policy is None for policy in seats)
        else _Seated(game, model, product, seats).model()
    )


def check_game(
    game: Game,
    agent: int | str = 0,
    profile: Seats | None = None,
    *,
    maximise: bool = True,
    model: GameModel | None = None,
) -> Solution:
    """The probability of one agent's formula, which all free seats join to maximise or minimise.

    They see the state, every monitor and the clock. With the agent's own seat alone free, this
    is its best response; with none free, the profile's satisfaction.
    """
    name = game.agents[game.agent_index(agent)]
    product = game_product(game, profile, model=model)
    return probability_at(product, product.labels[f"{name}_satisfied"], game.env.horizon, maximise)


def minimax(
    game: Game, agent: int | str = 0, *, maximise: bool = True, model: GameModel | None = None
) -> Solution:
    """What an agent can guarantee for its formula, with all the others united against it.

    Moves are simultaneous, so the policy is a mixture: [steps, states, the agent's actions].
    """
    game.require_objectives("A minimax value")
    checked_seats(game, None)
    me, steps, sign = game.agent_index(agent), game.env.horizon, 1 if maximise else -1
    product = with_monitors(_model_of(game, model), {"satisfied": game.automata[me]}, settle=True)
    function = product.transitions
    shape = (-1, *[game.num_actions] * game.num_agents)
    table: np.ndarray = np.full((product.n_states, product.n_actions), -1)
    table[function.states, function.actions] = np.arange(function.n_choices)
    table = np.moveaxis(table.reshape(shape), 1 + me, 1).reshape(len(table), game.num_actions, -1)
    table, mine = _without_illegal_actions(table)
    rows = function.matrix(function.values)

    def induct(policy: list[np.ndarray] | None = None) -> tuple[np.ndarray, np.ndarray]:
        lower = upper = sign * 1.0 * product.labels["satisfied"]
        for _ in range(steps):
            least, most = (rows @ lower)[table], (rows @ upper)[table]
            own, theirs = optimal_strategies(least + most)
            lower = np.einsum("si,sij->sj", own, least).min(axis=1)
            upper = np.einsum("sij,sj->si", most, theirs).max(axis=1)
            if policy is not None:
                policy.insert(0, np.einsum("si,sij->sj", own, np.eye(game.num_actions)[mine]))
        return (lower, upper) if maximise else (-upper, -lower)

    def mixtures() -> np.ndarray:
        policy: list[np.ndarray] = []
        induct(policy)
        return np.array(policy)

    lower, upper = induct()
    slack = steps * (product.n_actions + np.diff(function.entry_starts).max()) * np.finfo(float).eps
    return Solution(product, (lower - slack).clip(0, 1), (upper + slack).clip(0, 1), mixtures)


def _without_illegal_actions(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put a copy of a legal row or column in each gap, and say which row each now is."""
    legal = (table >= 0).any(axis=2), (table >= 0).any(axis=1)
    rows, columns = (np.where(x, np.arange(x.shape[1]), x.argmax(axis=1)[:, None]) for x in legal)
    return table[np.arange(len(table))[:, None, None], rows[:, :, None], columns[:, None]], rows


def _model_of(game: Game, model: GameModel | None) -> GameModel:
    if model is not None and model.env != game.env:
        raise UserError("The model was enumerated from an environment with other parameters.")
    if model is not None and model.stop_at:
        raise UserError("The model stops at some atoms, so it is not this game's. Drop `stop_at`.")
    return model or enumerate_env(game.env)


def checked_seats(game: Game, profile: Seats | None) -> Seats:
    if game.shield:
        raise ModelError("An exact product does not cover a shield. Measure it by simulation.")
    seats = [None] * game.num_agents if profile is None else profile
    fits = isinstance(seats, Sequence) and len(seats) == game.num_agents
    if not fits or not all(isinstance(policy, Policy | None) for policy in seats):
        raise UserError(f"A profile has {game.num_agents} seats, each a Policy or None.")
    seats = [policy and seat(game, i, policy) for i, policy in enumerate(seats)]
    for agent, policy in zip(game.agents, seats, strict=True):
        if policy is not None and (need := _unmet_need(game, policy)):
            raise ModelError(
                f"An exact product needs the policy of {agent} to {need}. Measure it by "
                "simulation, with evaluate_policies."
            )
    return seats


def _unmet_need(game: Game, policy: Policy) -> str | None:
    if policy.distribution is None or policy.init_carry is not None:
        return "have a `distribution` and no memory"
    own = policy.game
    if own and own.options.temporally_extended and own.automata != game.automata:
        return "observe no other monitors than this game's"
    return None


class _Seated:
    """Mixes the choices of a product by the fixed agents' probabilities."""

    def __init__(self, game: Game, model: GameModel, product: ExplicitModel, seats: Seats) -> None:
        self.game, self.product, self.function = game, product, product.transitions
        self.rows = self.function.matrix(self.function.values)
        self.fixed = [i for i, policy in enumerate(seats) if policy is not None]
        self.parts = joint_actions(game.num_agents, game.num_actions)[self.function.actions]
        free = np.delete(self.parts, self.fixed, axis=1)
        self.n_actions = game.num_actions ** free.shape[1]
        self.free_actions = free @ game.num_actions ** np.arange(free.shape[1])[::-1]

        origins = product.valuations["state"]
        self.idle = (origins == ENDED) | model.terminal[origins]  # where nobody acts any more
        monitors = [product.valuations[f"monitor_{i}"] for i in range(game.num_agents)]
        states = jax.tree.map(lambda x: x[origins], model.env_states), np.stack(monitors, axis=1)
        self.odds = _action_odds(game, [seats[i] for i in self.fixed], self.fixed, *states)

    def model(self) -> ExplicitModel:
        first, horizon = self.odds(0), self.game.env.horizon
        starts, chances = self.product.initial.support()
        if all((self.odds(step) == first)[~self.idle].all() for step in range(1, horizon)):
            everything = np.arange(self.product.n_states)
            return self._assemble([everything], [self._mix(everything, first)], starts, chances)

        layers, mixes, size = [starts], [], 0
        for step in range(horizon):
            mixes.append(self._mix(layers[-1], self.odds(step)))
            layers.append(np.unique(mixes[-1][-1].indices))
            if (size := size + mixes[-1][-1].nnz) > MAX_TRANSITIONS:
                raise ModelError(
                    f"The policies read the clock, and by step {step + 1} of {horizon} the product "
                    f"has over {MAX_TRANSITIONS:,} transitions. Use a shorter horizon."
                )
        return self._assemble(layers, mixes, np.arange(len(starts)), chances)

    def _mix(self, states: np.ndarray, odds: np.ndarray) -> tuple[Any, ...]:
        """Of each new choice: its place among `states`, its action, its weights, and its row."""
        choices, starts = sparse.select(self.function.choice_starts, states)
        places, sources = sparse.owners(starts), self.function.states[choices]
        each = odds[
            sources[:, None], np.arange(len(self.fixed)), self.parts[choices][:, self.fixed]
        ]
        weights = np.where(self.idle[sources], 1, each.prod(axis=1))
        keys = places.astype(np.int64) * self.n_actions + self.free_actions[choices]
        keys, rows = np.unique(keys, return_inverse=True)
        totals = np.bincount(rows, weights)
        if not (abs(totals - 1) < 100 * TOLERANCE).all() or (weights < 0).any():
            raise ModelError("A policy's probabilities do not sum to 1 over the legal actions.")
        mixing = csr_array((weights / totals[rows], (rows, choices)), (len(keys), len(self.parts)))
        mixing.eliminate_zeros()
        return *np.divmod(keys, self.n_actions), mixing, mixing @ self.rows

    def _assemble(
        self, layers: list[np.ndarray], mixes: list[Any], starts: np.ndarray, chances: np.ndarray
    ) -> ExplicitModel:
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
        product, origins, mixing = self.product, np.concatenate(layers), vstack(mixings, "csr")
        pay = {name: mixing @ product.choice_rewards(name) for name in product.rewards}
        valuations = {name: column[origins] for name, column in product.valuations.items()}
        return ExplicitModel(
            function,
            StateDistribution.over(offsets[-1], starts, chances),
            {name: column[origins] for name, column in product.labels.items()},
            {k: rewards_by_choice(function, states, np.concatenate(actions), pay[k]) for k in pay},
            valuations | ({"step": sparse.owners(offsets)} if unrolled else {}),
        )


def _action_odds(
    game: Game, policies: list[Any], seats: list[int], env_states: Any, monitors: np.ndarray
) -> Callable[[int], np.ndarray]:
    """Gives, for a step, the probabilities [states, policies, actions]."""

    no_memory = jnp.zeros((game.num_agents, 0), bool)

    @jax.jit
    def odds(policies: list[Any], states: Any, step: jax.Array) -> jax.Array:
        def of_state(state: Any) -> jax.Array:
            situation = GameState(state[0], state[1], no_memory, step)
            own = dict(zip(seats, policies, strict=True))
            seen = inputs(game, own, situation, {})
            return jnp.stack([p.distribution(p.params, *seen[i]) for i, p in own.items()])

        return jax.lax.map(of_state, states, batch_size=_STATES_PER_CALL)

    states = jax.device_put((env_states, monitors))
    return lambda step: np.asarray(odds(policies, states, step), np.float64)
