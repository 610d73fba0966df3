"""Training a deviation for every agent of every profile, in one compiled program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxmarl_ltl._batching import take
from jaxmarl_ltl._devices import SEEDS, fetch, mesh_for, place, sharding, tracing_for
from jaxmarl_ltl._random import indexed_keys
from jaxmarl_ltl.errors import TrainingError
from jaxmarl_ltl.games import Game, Policy
from jaxmarl_ltl.games.deviation import Deviation
from jaxmarl_ltl.games.match import Match
from jaxmarl_ltl.learners import memory
from jaxmarl_ltl.learners.layout import state_shardings
from jaxmarl_ltl.learners.learner import Learner
from jaxmarl_ltl.learners.pacing import Pace
from jaxmarl_ltl.learners.policies import network_of, sharpened

Attacker = Callable[[Game], Learner]
"""Builds a learner, with its settings and budget, for a game."""


class Candidate(NamedTuple):
    start: str  # "cold": from fresh networks; "warm": from the agent's own
    greedy: bool
    policy: Policy


class Search:
    """Each (profile, agent, start) is one member of a batch, with a fresh optimiser and critic.

    The profiles must have the same architectures. Devices share them out as they do seeds.
    """

    def __init__(self, attacker: Attacker, matches: Sequence[Match]) -> None:
        self._attacker, self._count, first = attacker, len(matches), matches[0]
        self._matches = jax.tree.map(lambda *leaves: jnp.stack(leaves), *matches)
        self._learners = [self._learner(first, agent) for agent in range(len(first.profile))]
        self.budget = self._learners[0].budget
        self.starts = ("cold", "warm") if self._can_start_warm(first) else ("cold",)

    def train(
        self, key: PRNGKeyArray, report: Callable[[int], None]
    ) -> list[list[list[Candidate]]]:
        """The candidates, by profile and agent. `report` hears the steps that each has spent."""
        keys = indexed_keys(key, len(self._learners) * 2).reshape(-1, 2)[:, : len(self.starts)]
        keys = jnp.broadcast_to(keys, (self._count, *keys.shape))  # no profile affects another
        mesh = mesh_for(self._count, self.budget.num_envs)
        matches = place(self._matches, sharding(mesh, SEEDS))
        with tracing_for(mesh):
            init = jax.jit(self._for_all(self._init))
            layout = state_shardings(mesh, init.eval_shape(matches, keys, 0), batch_axes=3)
            init = jax.jit(init, out_shardings=layout)
            advance = jax.jit(self._for_all(self._advance), out_shardings=layout, donate_argnums=1)
            chunk = advance.lower(matches, init.eval_shape(matches, keys, 0), 0).compile()
            memory.check_fits(memory.peak_bytes(chunk))
            states = init(matches, keys, 0)

        done, pace = 0, Pace()
        while updates := min(pace.updates, self.budget.updates - done):
            with pace.timing(updates):
                states = jax.block_until_ready(chunk(matches, states, updates))
            done += updates
            report(done * self.budget.steps_per_update)

        params = fetch(states.params)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
            raise TrainingError("The search for deviations diverged. Try a lower learning_rate.")
        return [
            [self._candidates(take(take(params, p), i), i) for i in range(len(self._learners))]
            for p in range(self._count)
        ]

    def _candidates(self, by_start: Any, agent: int) -> list[Candidate]:
        policies = (
            self._learners[agent].policy(take(by_start, i), 0) for i in range(len(self.starts))
        )
        return [
            Candidate(start, greedy, sharpened(policy, greedy))
            for start, policy in zip(self.starts, policies, strict=True)
            for greedy in (False, True)
        ]

    def _learner(self, match: Match, agent: Any) -> Learner:
        return self._attacker(Deviation.of(match, agent))

    def _for_all(self, function: Callable[..., Any]) -> Any:
        """Maps a function of (match, agent, warm, member's value, shared value) over the batch."""
        agents, warm = jnp.arange(len(self._learners)), jnp.arange(len(self.starts)) == 1
        over_starts = jax.vmap(function, (None, None, 0, 0, None))
        over_agents = jax.vmap(over_starts, (None, 0, None, 0, None))
        over_all = jax.vmap(over_agents, (0, None, None, 0, None))
        return lambda matches, own, shared: over_all(matches, agents, warm, own, shared)

    def _init(self, match: Match, agent: Array, warm: Array, key: PRNGKeyArray, _: int) -> Any:
        learner = self._learner(match, agent)
        state = learner.init(key)
        if "warm" not in self.starts:
            return state
        networks = map(network_of, match.profile)
        own = jax.tree.map(lambda *each: jnp.stack(each)[agent][None], *networks)
        params = dataclasses.replace(state, episodes=None, key_data=None)
        chosen = jax.tree.map(
            lambda a, b: jnp.where(warm, a, b), learner.with_networks(params, own), params
        )
        return dataclasses.replace(chosen, episodes=state.episodes, key_data=state.key_data)

    def _advance(self, match: Match, agent: Array, _: Array, state: Any, updates: Array) -> Any:
        learner = self._learner(match, agent)
        return jax.lax.fori_loop(0, updates, lambda _, state: learner.update(state)[0], state)

    def _can_start_warm(self, match: Match) -> bool:
        """Whether every seat holds a network of the attacker's kind, on the same observation."""
        learner = self._learners[0]
        fresh = jax.eval_shape(
            lambda key: learner.policy(learner.init(key).params, 0), jax.random.key(0)
        )

        def form(policy: Policy) -> Any:
            return jax.tree.flatten(jax.tree.map(np.shape, policy))

        return network_of(fresh) is not None and all(form(p) == form(fresh) for p in match.profile)
