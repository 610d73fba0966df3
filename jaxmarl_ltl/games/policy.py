"""Frozen policies, and matches, which seat them so that each sees a game as it is used to."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import call_alike_together, take
from jaxmarl_ltl._core.platforms import is_for_cpu
from jaxmarl_ltl._core.spaces import ActionSpace, Discrete, JointSpace, counts_of
from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.envs.labellers import labeller_of
from jaxmarl_ltl.envs.protocol import with_view_of
from jaxmarl_ltl.errors import UserError, located
from jaxmarl_ltl.games.game import AnyGame, Game
from jaxmarl_ltl.games.specs import vocabularies
from jaxmarl_ltl.games.timestep import GameState, Observation


@struct.dataclass
class Policy:
    """One agent's behaviour, as a function
    `apply(params, carry, obs, mask, key) -> (action, carry)`.

    `apply` is pure, and sees one agent in one episode. Its action belongs to that agent's own
    action space. Policies with an equal `apply` share their compiled code.

    Attributes:
        init_carry: The memory that each episode starts with, or a function that makes it.
        distribution: A function `(params, obs, mask)` that returns each action's probability. Exact
            methods need it, and need the policy to have no memory.
        observe: A function from the whole `GameState` to `(obs, mask)`, for a centralised policy.
        game: The policy observes as in this game, with its encoding, monitors and clock, whichever
            game is played. If this game has families, the policy is shown the objectives that are
            played.
        shield_profile: The contract profile to play under. The first policy that has one decides.
        correlated: All correlated policies get the same key, so they can draw one joint action and
            each play its own part.
        mediator: A function `(params, obs, mask)` that returns each joint action's probability,
            which exact methods use in place of `distribution`. A policy with a mediator is always
            correlated, and a deviating agent hears its own part of the draw.
        members: The policies of a pool, from which each episode draws one. In place of an
            observation, a pool's `apply` gets each member with its own observation and mask.
    """

    apply: Callable[..., tuple[Array, Any]] = struct.field(pytree_node=False)
    params: Any = None
    init_carry: Any = None
    distribution: Callable[..., Array] | None = struct.field(default=None, pytree_node=False)
    observe: Callable[[GameState], tuple[Any, Array]] | None = struct.field(
        default=None, pytree_node=False
    )
    game: Game | None = struct.field(default=None, pytree_node=False)
    shield_profile: Any = None
    correlated: bool = struct.field(default=False, pytree_node=False)
    mediator: Callable[..., Array] | None = struct.field(default=None, pytree_node=False)
    members: tuple["Policy", ...] = ()

    @property
    def shares_key(self) -> bool:
        """Whether it draws its action together with the other correlated policies."""
        return self.correlated or self.mediator is not None


def first_carry(policy: Policy) -> Any:
    """The memory that each episode starts with."""
    return policy.init_carry() if callable(policy.init_carry) else policy.init_carry


def in_full_precision() -> AbstractContextManager[None]:
    """Surrounds the tracing of a frozen policy, both for play and for exact methods.

    By default an accelerator multiplies matrices in TF32 or bfloat16, which is another policy. A
    CPU does not, and there the setting would only keep JAX from reusing what it has traced.
    """
    is_full = is_for_cpu() and jax.config.values["jax_default_matmul_precision"] is None
    return nullcontext() if is_full else jax.default_matmul_precision("highest")


def uniform_policy() -> Policy:
    """Return a policy that chooses among the allowed actions with equal probability, in any game.

    A continuous entry with only one bound is drawn from an exponential distribution, and one with
    no bound from a normal distribution.
    """
    return Policy(_act_uniformly, distribution=_uniform_probabilities)


def _act_uniformly(
    params: None, carry: None, obs: Observation, mask: Bool[Array, "actions"], key: PRNGKeyArray
) -> tuple[Int[Array, ""], None]:
    return jax.random.categorical(key, jnp.where(mask, 0.0, -jnp.inf)), carry


def _uniform_probabilities(params: None, obs: Observation, mask: Bool[Array, "actions"]) -> Array:
    return mask / mask.sum()


@dataclasses.dataclass(frozen=True)
class _Uniform:
    """Uniform play in a seat whose action is an array, which the mask alone does not describe."""

    space: ActionSpace

    def __call__(
        self, params: None, carry: None, obs: Observation, mask: Array, key: PRNGKeyArray
    ) -> tuple[Array, None]:
        alone = JointSpace((self.space,))
        return alone.sample(key, mask[None, : alone.options])[0], carry


class SeatMemories(NamedTuple):
    """What the seats remember of one episode."""

    carries: tuple[Any, ...]
    private: dict[int, Any]  # by seat, the monitors of a policy's own game, or of its members'


@struct.dataclass
class MatchState(GameState):
    """The state of a game that has frozen policies inside it."""

    memories: SeatMemories = dataclasses.field(kw_only=True)


@struct.dataclass
class Match:
    """A game and a policy for each agent. Matches of the same architectures share their code."""

    game: AnyGame = struct.field(pytree_node=False)
    profile: tuple[Policy, ...]

    @classmethod
    def of(cls, game: AnyGame, profile: Sequence[Policy]) -> "Match":
        check_profile(plain := game.unwrapped, profile)
        return cls(game, tuple(seat(plain, i, policy) for i, policy in enumerate(profile)))

    def without_parameters(self) -> "Match":
        """All that `start` needs. Passing the parameters to a `cond` might copy them."""
        return Match(self.game, tuple(dataclasses.replace(p, params=None) for p in self.profile))

    def start(self, key: PRNGKeyArray) -> tuple[GameState, SeatMemories]:
        state = self.game.start(key, shield_profile(self.profile))
        return state, self.begin(state)

    def begin(self, state: GameState) -> SeatMemories:
        members = self.game.objectives.drawn(state.monitors)

        def begun(view: Game) -> GameState:
            own = view.begin(state.env, members=members)
            return dataclasses.replace(own, env=None, step=state.step, shield=None)

        private = jax.tree.map(begun, self._views)
        return SeatMemories(tuple(policy.init_carry for policy in self.profile), private)

    def act(
        self, state: GameState, memories: SeatMemories, keys: PRNGKeyArray
    ) -> tuple[Array, SeatMemories]:
        """The joint action, from a key for each seat. Correlated seats share their first one's."""
        together = [i for i, policy in enumerate(self.profile) if policy.shares_key]
        own_keys = [
            jax.random.clone(keys)[together[0]] if i in together else keys[i]
            for i in range(len(self.profile))
        ]
        with in_full_precision():
            seats = dict(enumerate(self.profile))
            seen = inputs(self.game.unwrapped, seats, state, memories.private)
            calls = [
                (policy.apply, (policy.params, memories.carries[i], *seen[i], own_keys[i]))
                for i, policy in seats.items()
            ]
            actions, carries = zip(*call_alike_together(calls), strict=True)
        return self.game.joint_action_space.stack(actions), SeatMemories(carries, memories.private)

    def advance(
        self,
        key: PRNGKeyArray,
        state: GameState,
        memories: SeatMemories,
        actions: Array,
    ) -> tuple[GameState, SeatMemories, Outcome]:
        """`Game.advance`, with the seats' own monitors reading along."""
        state, *moved = self.game.move(key, state, actions)
        return self.follow(state, memories, *moved)

    def follow(
        self, state: GameState, memories: SeatMemories, env_state: Any, native: Outcome
    ) -> tuple[GameState, SeatMemories, Outcome]:
        """`Game.follow`, with the seats' own monitors reading along."""
        state, outcome = self.game.follow(state, env_state, native)
        return state, self.read_along(memories, native), outcome

    def read_along(self, memories: SeatMemories, native: Outcome) -> SeatMemories:
        """Move the seats' own monitors by one step of the environment."""

        def follow(view: Game, own: GameState) -> GameState:
            return view.follow(own, None, native)[0]

        return memories._replace(private=jax.tree.map(follow, self._views, memories.private))

    @property
    def _views(self) -> dict[int, Any]:
        """By seat, the policy's own game, or for a pool those of its members."""

        def views(policy: Policy) -> Any:
            return tuple(map(views, policy.members)) or policy.game

        return {i: own for i, policy in enumerate(self.profile) if (own := views(policy))}


def shield_profile(profile: Sequence[Policy | None]) -> Any:
    """The shield profile that the first policy with a preference asks for, or else None."""
    return next((p.shield_profile for p in profile if p and p.shield_profile is not None), None)


def check_profile(game: Game, profile: Sequence[Policy]) -> None:
    is_profile = isinstance(profile, Sequence) and all(isinstance(p, Policy) for p in profile)
    if not is_profile or len(profile) != game.num_agents:
        raise UserError(
            f"Each profile must be a list of {game.num_agents} Policy objects, one per agent, "
            "and `profiles` a list of such lists."
        )


def seat(game: Game, agent: int, policy: Policy) -> Policy:
    """Prepare a policy for play. It keeps a `game` only if it observes this one differently."""
    space = game.joint_action_space.spaces[agent]
    if policy.apply is _act_uniformly and not isinstance(space, Discrete):
        policy = dataclasses.replace(policy, apply=_Uniform(space), distribution=None)
    carry, members = first_carry(policy), tuple(seat(game, agent, x) for x in policy.members)
    with located(f"The policy of {game.agents[agent]}"):
        if policy.shares_key and policy.distribution:
            raise UserError("it is correlated with others, so it cannot have a `distribution`.")
        own = policy.game and _as_seen_from(policy.game.unwrapped, game.unwrapped)
        if policy.observe and policy.game and policy.game.families not in ((), game.families):
            raise UserError(
                "it reads every agent's formula itself, so it must be given this game's. Take it "
                "from run.with_formula(...)."
            )
    return dataclasses.replace(policy, init_carry=carry, game=own, members=members)


def inputs(
    game: Game, seats: Mapping[int, Policy], state: GameState, private: Mapping[int, GameState]
) -> dict[int, Any]:
    """The observation and the mask that each seat's policy acts on."""
    observations: dict[Game, Any] = {}
    mask = game.action_mask(state)

    def seen_by(i: int, policy: Policy, monitors: Any) -> Any:
        if policy.members:
            pairs = zip(policy.members, monitors, strict=True)
            return [(member, seen_by(i, member, own)) for member, own in pairs], None
        own = dataclasses.replace(monitors or state, env=state.env, shield=state.shield)
        if policy.observe:
            return policy.observe(own)
        if (view := policy.game or game) not in observations:
            observations[view] = view.observe(own)
        return take((observations[view], mask), i)

    return {i: seen_by(i, policy, private.get(i)) for i, policy in seats.items()}


@functools.lru_cache(maxsize=64)
def _as_seen_from(own: Game, played: Game) -> Game | None:
    """The played rules with the observations of `own`, or None if that is the played game.

    A policy that has learned a family is shown the played objectives, and any other its own.
    """
    names = [type(game.env).__name__ for game in (own, played)]
    if not isinstance(played.env, type(labeller_of(own.env)[0])) or own.agents != played.agents:
        raise UserError(
            f"it is for {names[0]} with {own.num_agents} agents, and this is {names[1]} with "
            f"{played.num_agents}."
        )
    env = with_view_of(played.env, own.env)
    found, known = (jax.tree.map(lambda x: x.hull, x.observation_space) for x in (env, own.env))
    if found != known:
        raise UserError(f"it expects {known}, not {found}.")
    spaces = own.joint_action_space.spaces, played.joint_action_space.spaces
    for agent, had, has in zip(own.agents, *spaces, strict=True):
        if (had.shape, counts_of(had)) != (has.shape, counts_of(has)):
            raise UserError(f"in its own game the actions of {agent} are {had}, and here {has}.")

    automata = *own.automata, *own.safety_automata, *own.constraint_automata
    read = {atom for automaton in automata for atom in automaton.atoms}
    if missing := read - set(env.atoms):
        raise UserError(f"its monitors read '{min(missing)}', an atom that this game lacks.")
    if own.options.show_shield and own.shield != played.shield:
        raise UserError("it observes its own shield, and this game has another, or none.")

    told = own.options.vocabulary
    if told and vocabularies(told, own.env) != vocabularies(told, env):
        raise UserError("its 'vocabulary' stands for other atoms in this game than in its own.")
    if own.families:
        return _given_objectives(own, played, env)

    def shown(game: Game) -> tuple[Any, ...]:
        automata = game.automata or game.families or game.safety_automata, game.constraint_automata
        wanted = game.options.vocabulary and [spec.maximises for spec in game.specs]
        return game.options.features, game.options.temporally_extended and automata, wanted

    if env == played.env and shown(own) == shown(played):
        return None
    # Rewards play no part, so runs that differ in them alone get the same game, and share code.
    options = dataclasses.replace(
        own.options, reward_mode="handcrafted", handcrafted="native", bootstrap=None
    )
    unseen: dict[str, Any] = {} if options.vocabulary else {"comparator": ">="}
    specs = [dataclasses.replace(s, threshold=0.5, **unseen) for s in own.specs]
    return dataclasses.replace(
        own, env=env, specs=specs, options=options, shield=played.shield, shield_keeps_safety=False
    )


def _given_objectives(own: Game, played: Game, env: Environment) -> Game | None:
    played.objectives.require("Playing what was trained on a family")
    is_alike = own.constraint_automata == played.constraint_automata
    if env == played.env and own.options.features == played.options.features and is_alike:
        return None
    options = dataclasses.replace(own.options, reward_mode="objective", handcrafted="native")
    return dataclasses.replace(
        played,
        env=env,
        options=options,
        constraints=own.constraints,
        constraint_automata=own.constraint_automata,
    )
