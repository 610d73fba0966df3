"""A shield that tries each action out, for a game that is too large to tabulate.

Idling never makes one of an agent's local atoms true, or one of its `_ok` atoms false. So if
obligations are invariants that such changes cannot break, an agent who keeps them now can keep
them for ever, and looking one step ahead is exact.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl._core.joint_actions import joint_actions
from jaxmarl_ltl.envs import Outcome
from jaxmarl_ltl.envs.protocol import Environment
from jaxmarl_ltl.errors import ConformanceError, UserError
from jaxmarl_ltl.games.masks import Masks, MaskSource
from jaxmarl_ltl.shields.obligations import Obligations, monitor
from jaxmarl_ltl.shields.safety_game import UnrealizableError


class LookAhead(MaskSource):
    """An agent's mask has the actions that keep its obligations whatever the others do."""

    def __init__(self, env: Environment, profiles: Sequence[Obligations], joint: bool) -> None:
        self._env, self._joint, alphabets = env, joint, env.local_alphabets or ()
        if not alphabets or not env.provides("initial_labels"):
            raise ConformanceError.of("`stand_in` needs `local_alphabets` and `initial_labels`")
        every = list(map(tuple, joint_actions(env.num_agents, env.num_actions).tolist()))
        stand_ins = [[env.stand_in(i, actions) for actions in every] for i in range(env.num_agents)]
        self._trials = sorted({trial for own in stand_ins for trial in own if trial})
        numbers = {trial: number for number, trial in enumerate([*self._trials, None])}
        self._trial_of = np.array([[numbers[trial] for trial in own] for own in stand_ins])
        tables = [list(map(_invariant, obligations, alphabets)) for obligations in profiles]
        size = 2 ** max(map(len, alphabets))
        self._keeps = np.array([[np.resize(own, size) for own in row] for row in tables])
        # Only the atoms that matter are read, so that the compiler can drop every other.
        self._columns = [
            {bit: env.atoms.index(a) for bit, a in enumerate(own) if _depends_on(bit, keeps)}
            for own, keeps in zip(alphabets, self._keeps.swapaxes(0, 1), strict=True)
        ]

    def check_start(self) -> None:
        """Of one start. At any other that breaks an obligation, the shield faults."""
        labels = self._env.initial_labels(self._env.reset(jax.random.key(0)))
        if not all(self._kept(labels, profile).all() for profile in range(len(self._keeps))):
            raise UnrealizableError("The shield is unrealizable: an obligation fails at the start.")

    def begin(self, env_state: Any, profile: Int[Array, ""]) -> tuple[None, Masks]:
        return None, self._masks(env_state, self._env.initial_labels(env_state), profile)

    def follow(
        self, memory: None, env_state: Any, outcome: Outcome, profile: Int[Array, ""]
    ) -> tuple[None, Masks]:
        return None, self._masks(env_state, outcome.labels, profile)

    def _masks(self, state: Any, labels: Array, profile: Array) -> Masks:
        def try_out(actions: Array) -> Array:
            outcome = self._env.step(jax.random.key(0), state, actions)[1]
            return self._kept(outcome.labels, profile)

        now, agents, actions = (
            self._kept(labels, profile),
            self._env.num_agents,
            self._env.num_actions,
        )
        tried = jnp.vstack([jax.vmap(try_out)(jnp.array(self._trials, jnp.int32)), now])
        kept = [tried[self._trial_of[i], i].reshape(actions**i, actions, -1) for i in range(agents)]
        each = jnp.stack([own.all(axis=(0, 2)) for own in kept])
        joint = jnp.stack([own.ravel() for own in kept]).all(axis=0) if self._joint else None
        return Masks(each, joint, now.all())

    def _kept(self, labels: Array, profile: Array | int) -> Bool[Array, "agents"]:
        letters = [
            sum((labels[at].astype(jnp.int32) << bit for bit, at in own.items()), jnp.int32(0))
            for own in self._columns
        ]
        _, agents, size = self._keeps.shape
        rows = profile * agents + np.arange(agents)
        return lookup(self._keeps.ravel(), rows * size + jnp.stack(letters))


def _depends_on(bit: int, keeps: Bool[np.ndarray, "profiles letters"]) -> bool:
    return bool((keeps != keeps[:, np.arange(keeps.shape[1]) ^ 1 << bit]).any())


def _invariant(formulas: Sequence[str], alphabet: Sequence[str]) -> Bool[np.ndarray, "letters"]:
    """Which letters keep an agent's obligations, once these are seen to meet the precondition."""
    codes = np.arange(2 ** len(alphabet))
    letters = [{atom for bit, atom in enumerate(alphabet) if code >> bit & 1} for code in codes]
    keeps = np.ones(len(codes), bool)
    for formula in formulas:
        automaton = monitor(formula)
        own = np.array([automaton.accepts([letter]) for letter in letters])
        calmer = [
            codes | 1 << bit if atom.endswith("_ok") else codes & ~(1 << bit)
            for bit, atom in enumerate(alphabet)
        ]
        is_local = set(automaton.atoms) <= set(alphabet)
        if not is_local or sum(automaton.accepting) > 1 or (own > own[calmer]).any():
            raise UserError(
                f"A look-ahead shield cannot enforce {formula}. It needs `G` of a "
                "condition on one agent's local alphabet, which asks only that `_ok` atoms hold "
                f"and that the others do not: {', '.join(alphabet)}."
            )
        keeps &= own
    return keeps
