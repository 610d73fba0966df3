"""Frozen policies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxmarl_ltl._batching import take
from jaxmarl_ltl.games.game import Game, GameState
from jaxmarl_ltl.games.timestep import Observation


@struct.dataclass
class Policy:
    """One seat's behaviour: `apply(params, carry, obs, mask, key) -> (action, carry)`.

    `apply` is pure and sees one agent in one episode. `init_carry` is the memory that each
    episode starts with, or a function of no arguments that makes it. Policies with an equal
    `apply` share compiled code. Exact solvers need a policy without memory to give its
    probabilities as well: `distribution(params, obs, mask) -> [actions]`.

    `observe(state) -> (obs, mask)` replaces what the seat sees of a `GameState`, as for a
    centralised policy.
    """

    apply: Callable[..., tuple[Int[Array, ""], Any]] = struct.field(pytree_node=False)
    params: Any = None
    init_carry: Any = None
    distribution: Callable[..., Array] | None = struct.field(default=None, pytree_node=False)
    observe: Callable[[GameState], tuple[Any, Array]] | None = struct.field(
        default=None, pytree_node=False
    )


def fresh_carries(profile: Sequence[Policy]) -> tuple[Any, ...]:
    return tuple(p.init_carry() if callable(p.init_carry) else p.init_carry for p in profile)


def inputs(game: Game, seats: Mapping[int, Policy], state: GameState) -> dict[int, Any]:
    """The observation and the mask that each seat's policy acts on."""
    usual = game.observe(state), game.action_mask(state)
    return {i: p.observe(state) if p.observe else take(usual, i) for i, p in seats.items()}


def act_together(
    game: Game,
    profile: Sequence[Policy],
    carries: tuple[Any, ...],
    state: GameState,
    keys: PRNGKeyArray,
) -> tuple[Int[Array, "agents"], tuple[Any, ...]]:
    """The joint action of one policy per seat, and their new memories."""
    seen = inputs(game, dict(enumerate(profile)), state)
    decisions = [p.apply(p.params, carries[i], *seen[i], keys[i]) for i, p in enumerate(profile)]
    actions, carries = zip(*decisions, strict=True)
    return jnp.stack(actions), carries


def uniform_policy() -> Policy:
    """Chooses among the allowed actions with equal probability."""
    return Policy(_act_uniformly, distribution=_uniform_odds)


def _act_uniformly(
    params: None, carry: None, obs: Observation, mask: Bool[Array, "actions"], key: PRNGKeyArray
) -> tuple[Int[Array, ""], None]:
    return jax.random.categorical(key, jnp.where(mask, 0.0, -jnp.inf)), carry


def _uniform_odds(params: None, obs: Observation, mask: Bool[Array, "actions"]) -> Array:
    return mask / mask.sum()
