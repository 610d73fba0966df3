"""CookingZoo's shield, which tries each action out since the kitchen is too large to tabulate.

Waiting never makes one of a cook's etiquette atoms true, or one of its `_ok` atoms false. So if
obligations are invariants that such changes cannot break, a cook who keeps them now can keep
them for ever, and looking one step ahead is exact.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxmarl_ltl._batching import lookup
from jaxmarl_ltl.envs import Outcome
from jaxmarl_ltl.envs.cooking_zoo import CookingZoo
from jaxmarl_ltl.envs.cooking_zoo.state import Action, CookingZooState
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.masks import Masks, MaskSource
from jaxmarl_ltl.shields.board import UnrealizableError
from jaxmarl_ltl.shields.obligations import Obligations, monitor

_HANDLING = (Action.USE, Action.TAKE_FROM_PLATE)
_WALKING = (Action.LEFT, Action.RIGHT, Action.DOWN, Action.UP)


def _stand_in(cook: int, actions: tuple[int, ...]) -> tuple[int, ...] | None:
    """A joint action with the same effect on this cook's atoms, or None if that is waiting's.

    Cooks affect each other only by handling things, and only while both do.
    """
    if actions[cook] in _WALKING:
        return (actions[cook],) * 2
    if actions[cook] in _HANDLING:
        return tuple(action if action in _HANDLING else Action.WAIT for action in actions)
    return None


_STAND_INS = [
    [_stand_in(cook, actions) for actions in itertools.product(Action, repeat=2)] for cook in (0, 1)
]
_TRIALS = sorted({trial for own in _STAND_INS for trial in own if trial})
_TRIAL_OF = np.array([[_TRIALS.index(t) if t else len(_TRIALS) for t in own] for own in _STAND_INS])


class LookAhead(MaskSource):
    """A cook's mask has the actions that keep its obligations whatever the partner does."""

    def __init__(self, env: CookingZoo, profiles: Sequence[Obligations], joint: bool) -> None:
        self._env, self._joint = env, joint
        self._keeps = np.array(
            [list(map(_invariant, obligations, env.local_alphabets)) for obligations in profiles]
        )
        # Only the atoms that matter are read, so that the compiler can drop every other.
        self._columns = [
            {bit: env.atoms.index(a) for bit, a in enumerate(own) if _depends_on(bit, keeps)}
            for own, keeps in zip(env.local_alphabets, self._keeps.swapaxes(0, 1), strict=True)
        ]

    def check_start(self) -> None:
        """The only chance in a reset is the order in which hatches are observed."""
        labels = self._env.initial_labels(self._env.reset(jax.random.key(0)))
        if not all(self._kept(labels, profile).all() for profile in range(len(self._keeps))):
            raise UnrealizableError("The shield is unrealizable: an obligation fails at the start.")

    def begin(self, env_state: CookingZooState, profile: Int[Array, ""]) -> tuple[None, Masks]:
        return None, self._masks(env_state, self._env.initial_labels(env_state), profile)

    def follow(
        self, memory: None, env_state: CookingZooState, outcome: Outcome, profile: Int[Array, ""]
    ) -> tuple[None, Masks]:
        return None, self._masks(env_state, outcome.labels, profile)

    def _masks(self, state: CookingZooState, labels: Array, profile: Array) -> Masks:
        def try_out(actions: Array) -> Array:
            return self._kept(self._env.transition(state, actions, jnp.uint8(0))[1].labels, profile)

        now = self._kept(labels, profile)
        kept = jnp.vstack([jax.vmap(try_out)(jnp.array(_TRIALS, jnp.int32)), now])
        first, second = (kept[_TRIAL_OF[cook], cook].reshape(len(Action), -1) for cook in (0, 1))
        each = jnp.stack([first.all(axis=1), second.all(axis=0)])
        return Masks(each, (first & second).ravel() if self._joint else None, now.all())

    def _kept(self, labels: Array, profile: Array | int) -> Bool[Array, "agents"]:
        letters = [
            sum((labels[at].astype(jnp.int32) << bit for bit, at in own.items()), jnp.int32(0))
            for own in self._columns
        ]
        _, cooks, size = self._keeps.shape
        rows = profile * cooks + np.arange(cooks)
        return lookup(self._keeps.ravel(), rows * size + jnp.stack(letters))


def _depends_on(bit: int, keeps: Bool[np.ndarray, "profiles letters"]) -> bool:
    return bool((keeps != keeps[:, np.arange(keeps.shape[1]) ^ 1 << bit]).any())


def _invariant(formulas: Sequence[str], alphabet: Sequence[str]) -> Bool[np.ndarray, "letters"]:
    """Which letters keep a cook's obligations, once these are seen to meet the precondition."""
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
                f"CookingZoo's look-ahead shield cannot enforce {formula}. It needs `G` of a "
                "condition on one cook's local alphabet, which asks only that `_ok` atoms hold "
                f"and that the others do not: {', '.join(alphabet)}."
            )
        keeps &= own
    return keeps
