"""An environment's model, found by running its own `transition` on every possibility."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, UInt32

from jaxmarl_ltl._settings import Count, convert
from jaxmarl_ltl.envs import Environment
from jaxmarl_ltl.envs.grid.endings import LIFECYCLE_ATOMS
from jaxmarl_ltl.errors import UserError, suggest
from jaxmarl_ltl.models import sparse
from jaxmarl_ltl.models.distribution import StateDistribution
from jaxmarl_ltl.models.environment import ModelEnv
from jaxmarl_ltl.models.model import ExplicitModel, rewards_by_choice
from jaxmarl_ltl.models.sparse import TOLERANCE, ModelError
from jaxmarl_ltl.models.state_table import StateTable
from jaxmarl_ltl.models.transitions import TransitionFunction

MAX_STATES = 2_000_000
MAX_TRANSITIONS = 30_000_000
_OUTCOMES_PER_CALL = 2**17
_MAX_OUTCOMES_PER_STATE = 2**22


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GameModel(ExplicitModel):
    """All agents' choices as one joint action, with agent 0's as its most significant digit.

    A state is an environment state without its clock, together with the labels of the step that
    led there. The lifecycle atoms are left to the solvers. Each agent has a reward function.
    """

    env: Environment
    env_states: Any = field(repr=False)  # an example of each state, stacked
    terminal: np.ndarray  # the episode terminated there, or an atom of `stop_at` holds; it loops
    keys: np.ndarray
    stop_at: tuple[str, ...] = ()


def lifecycle_atoms(terminated: bool, timeout: bool) -> set[str]:
    values = (timeout, terminated or timeout, terminated and not timeout)
    return set(itertools.compress(LIFECYCLE_ATOMS, values))


def joint_actions(agents: int, actions: int) -> np.ndarray:
    """Each joint action's parts, as [joint actions, agents]."""
    return np.array(list(itertools.product(range(actions), repeat=agents)), np.int32)


def enumerate_env(
    env: Environment,
    *,
    stop_at: Sequence[str] = (),
    max_states: int = MAX_STATES,
    max_transitions: int = MAX_TRANSITIONS,
) -> GameModel:
    """Search breadth first, in batches on the device. Past a limit, say how far it got.

    A state where any atom of `stop_at` holds counts as terminal, so the model is that of a game
    which ends there. This can make an infinite game finite.
    """
    stop_at = convert("stop_at", stop_at, tuple[str, ...])
    if isinstance(env, ModelEnv):
        if stop_at:
            raise UserError("This model is explicit already, so `stop_at` has no search to stop.")
        return _of_model_env(env)
    if not isinstance(env, Environment):
        raise UserError(f"Expected an Environment, such as game.env, not {type(env).__name__}.")
    if not all(map(env.provides, ["reset_support", "noise_support", "state_key"])):
        raise UserError(
            f"{type(env).__name__} cannot be enumerated: it does not list its starts and its "
            "noise. Measure it by simulation, with `evaluate`."
        )
    timeless = [atom for atom in env.atoms if atom not in LIFECYCLE_ATOMS]
    for atom in stop_at:
        if atom not in timeless:
            raise UserError(f"Cannot stop at '{atom}': no state has it. {suggest(atom, timeless)}")
    search = _Search(
        env,
        stop_at,
        convert("max_states", max_states, Count),
        convert("max_transitions", max_transitions, Count),
    )
    while search.expanded < len(search.table):
        search.expand_batch()
    return search.model()


def identify(
    env: Environment, state: Any, labels: Bool[Array, "atoms"], terminated: Array
) -> UInt32[Array, "words"]:
    """The environment's key, followed by the bits of the ending and of the labels."""
    timeless = np.array([atom not in LIFECYCLE_ATOMS for atom in env.atoms], bool)
    return jnp.concatenate([env.state_key(state), _packed(terminated, labels & timeless)])


def _packed(terminated: ArrayLike, labels: ArrayLike) -> UInt32[Array, "words"]:
    bits = jnp.append(terminated, labels).astype(jnp.uint32)
    words = jnp.pad(bits, (0, -len(bits) % 32)).reshape(-1, 32) << np.arange(32, dtype=np.uint32)
    return words.sum(axis=1, dtype=jnp.uint32)


class _Outcomes(NamedTuple):
    """Of a batch of states, by [state, joint action, noise] as far as each depends on those."""

    states: Any
    keys: Any
    rewards: Any
    chances: Any
    legal: Any


@functools.partial(jax.jit, static_argnums=0)
def _outcomes(env: Environment, states: Any) -> _Outcomes:
    joint = joint_actions(env.num_agents, env.num_actions)

    def of_state(state: Any) -> _Outcomes:
        def of_pair(actions: Array, noise: Any) -> tuple[Any, Array, Array]:
            after, outcome = env.transition(state, actions, noise)
            return after, identify(env, after, outcome.labels, outcome.terminated), outcome.rewards

        noises, chances = env.noise_support(state)
        results = jax.vmap(jax.vmap(of_pair, (None, 0)), (0, None))(jnp.asarray(joint), noises)
        legal = env.action_mask(state)[np.arange(env.num_agents), joint].all(axis=1)
        return _Outcomes(*results, chances, legal)

    return jax.vmap(of_state)(states)


@functools.partial(jax.jit, static_argnums=0)
def _start_keys(env: Environment, starts: Any) -> Array:
    def key(state: Any) -> Array:
        labelled = env.provides("initial_labels")
        labels = env.initial_labels(state) if labelled else jnp.zeros(len(env.atoms), bool)
        return identify(env, state, labels, jnp.bool_(False))

    return jax.vmap(key)(starts)


class _Search:
    def __init__(
        self, env: Environment, stop_at: tuple[str, ...], max_states: int, max_transitions: int
    ) -> None:
        self.env, self.max_states, self.max_transitions = env, max_states, max_transitions
        self.stop_at = stop_at
        stops = np.array([atom in stop_at for atom in env.atoms], bool)
        self.ending_bits = np.asarray(jax.jit(_packed)(True, stops))
        starts, chances = jax.device_get(env.reset_support())
        starts = jax.tree.map(lambda x: x[chances > 0], starts)
        example = jax.tree.map(lambda x: x[0], starts)
        self.words = len(jax.eval_shape(env.state_key, example))
        self.choices = env.num_actions**env.num_agents
        outcomes = self.choices * len(jax.eval_shape(env.noise_support, example)[1])
        if outcomes > _MAX_OUTCOMES_PER_STATE:
            raise ModelError(
                f"Each state has {outcomes:,} combinations of actions and noise, and the limit is "
                f"{_MAX_OUTCOMES_PER_STATE:,}. Use fewer agents."
            )
        self.batch = min(max(_OUTCOMES_PER_CALL // outcomes, 1), 1024)

        self.table = StateTable()
        self.starts = self.table.add(np.asarray(_start_keys(env, starts)), starts)
        self.chances = _normalised(chances[chances > 0], "reset_support")
        self.expanded = self.transitions = 0
        self.live_found, self.live_expanded = self._live_from(0), 0  # not counting terminal states
        # The first part is empty, so that there is one even if every start is terminal.
        self.parts: list[tuple[TransitionFunction, np.ndarray, np.ndarray]] = [
            (TransitionFunction(1, self.choices), self.starts[:0], np.zeros((0, env.num_agents)))
        ]

    def expand_batch(self) -> None:
        waiting = np.arange(self.expanded, len(self.table))[: 16 * self.batch]
        sources = waiting[~self._terminal(waiting)][: self.batch]
        self.expanded = 1 + (sources if len(sources) == self.batch else waiting)[-1]
        if len(sources):
            self._expand(sources)
        self._check_size()

    def model(self) -> GameModel:
        env, count = self.env, len(self.table)
        functions, sources, rewards = zip(*self.parts, strict=True)
        states = np.concatenate([own[f.states] for f, own in zip(functions, sources, strict=True)])
        actions, successors, values = (
            np.concatenate([getattr(function, name) for function in functions])
            for name in ("actions", "successors", "values")
        )
        starts = sparse.pointers(np.concatenate([np.diff(f.entry_starts) for f in functions]))
        function = TransitionFunction.from_rows(
            count, self.choices, states, actions, starts, successors, values
        )
        keys, env_states = self.table.rows(np.arange(count))
        bits = np.unpackbits(keys[:, self.words :].copy().view(np.uint8), axis=1, bitorder="little")
        labels = dict(zip(env.atoms, bits[:, 1:].T.astype(bool), strict=False))
        pay = dict(zip(env.agents, np.concatenate(rewards).T, strict=True))
        return GameModel(
            function,
            StateDistribution.over(count, self.starts, self.chances),
            {atom: column for atom, column in labels.items() if atom not in LIFECYCLE_ATOMS},
            {agent: rewards_by_choice(function, states, actions, r) for agent, r in pay.items()},
            env=env,
            env_states=env_states,
            terminal=self._terminal(np.arange(count)),
            keys=keys,
            stop_at=self.stop_at,
        )

    def _terminal(self, states: np.ndarray) -> np.ndarray:
        return (self.table.rows(states)[0][:, self.words :] & self.ending_bits).any(axis=1)

    def _live_from(self, first: int) -> int:
        return int((~self._terminal(np.arange(first, len(self.table)))).sum())

    def _expand(self, sources: np.ndarray) -> None:
        _, padded = self.table.rows(np.resize(sources, self.batch))
        found = jax.tree.map(lambda x: np.asarray(x)[: len(sources)], _outcomes(self.env, padded))
        chances = _normalised(found.chances, "noise_support")[:, None]
        possible = found.legal[:, :, None] & (chances > 0)
        after = jax.tree.map(lambda x: x[possible], found.states)
        known = len(self.table)
        successors = self.table.add(found.keys[possible], after)
        self.live_found += self._live_from(known)
        self.live_expanded += len(sources)

        starts = sparse.pointers(possible.sum(axis=2)[found.legal])
        values = np.broadcast_to(chances, possible.shape)[possible]
        states, actions = np.nonzero(found.legal)
        function = TransitionFunction.from_rows(
            len(self.table), self.choices, states, actions, starts, successors, values
        )
        rewards = np.einsum("sn,sjna->sja", chances[:, 0], found.rewards)[found.legal]
        self.parts.append((function, sources, rewards))
        self.transitions += function.n_transitions

    def _check_size(self) -> None:
        # The states that are waiting will have about as many transitions as those before them.
        expected = self.transitions * self.live_found // max(self.live_expanded, 1)
        if len(self.table) > self.max_states:
            limit = f"{self.max_states:,} states"
        elif max(self.transitions, expected // 2) > self.max_transitions:
            limit = f"{self.max_transitions:,} transitions"
        else:
            return
        raise ModelError(
            f"The game is past the limit of {limit}: the search had found {len(self.table):,} "
            f"states, and {self.transitions:,} transitions from the first {self.expanded:,}. Use "
            "fewer agents or a smaller map, raise max_states and max_transitions, end the search "
            "at some atoms with stop_at, or measure it by simulation with `evaluate`."
        )


def _normalised(chances: np.ndarray, method: str) -> np.ndarray:
    """In float64, without the rounding of their float32 sum."""
    totals = chances.sum(axis=-1, keepdims=True, dtype=np.float64)
    if not (abs(totals - 1) < 100 * TOLERANCE).all() or (chances < 0).any():
        raise ModelError(f"The probabilities of the environment's `{method}` do not sum to 1.")
    return chances / totals


def _of_model_env(env: ModelEnv) -> GameModel:
    """Its model is at hand, so there is nothing to search."""
    model = env.explicit
    states = env.at(np.arange(model.n_states, dtype=np.int32))
    return GameModel(
        model.transitions,
        model.initial,
        model.atoms,
        {agent: model.rewards[name] for agent in env.agents for name in env.reward_names},
        action_names=model.action_names,
        env=env,
        env_states=jax.device_get(states),
        terminal=np.zeros(model.n_states, bool),
        keys=np.zeros((model.n_states, 0), np.uint32),
    )
