"""What every learner provides, and the loop that collects experience for the shipped ones.

A `Learner` is pure functions over a training state. A `SeatLearner` is one that only says how its
seats behave and how it improves on a rollout. A `NetworkLearner` does that with networks.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree, UInt32

from jaxmarl_ltl._core.settings import Between, convert
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.games.policy import Match, Policy
from jaxmarl_ltl.games.rewards import UNBOUNDED
from jaxmarl_ltl.games.rollout import (
    Act,
    Collected,
    Episodes,
    Figures,
    Totals,
    collect,
    start_episodes,
)
from jaxmarl_ltl.games.timestep import GameState, Playable, has_channels_last
from jaxmarl_ltl.learners.aids import AID_PARTS, Aid
from jaxmarl_ltl.learners.bandit import Bandit, BanditState
from jaxmarl_ltl.learners.experience import Experience, Rollout, StepBudget
from jaxmarl_ltl.learners.guidance.guide import Guide
from jaxmarl_ltl.learners.optimiser import GivenRule, OptaxOptimiser, Optimiser, UpdateRule
from jaxmarl_ltl.learners.self_play import SelfPlay
from jaxmarl_ltl.learners.settings import LearnerSettings, NetworkSettings, type_of
from jaxmarl_ltl.networks.constants import VaryingEntries
from jaxmarl_ltl.networks.modules import FlaxTorso
from jaxmarl_ltl.networks.network import Architecture
from jaxmarl_ltl.networks.torsos import MLP, with_ranges_of

Steps = Annotated[int, Between(1)]

PROFILE = "shield_profile"  # in `params`, the best so far, if the shield offers a choice


@struct.dataclass
class Metrics:
    """What one update saw: the `totals` that `collect` returned, and any `losses` by name."""

    totals: Totals  # over the episodes that ended
    losses: Figures  # means over the gradient steps


@struct.dataclass
class TrainingState:
    """What a learner carries from one update to the next.

    `params` holds everything that the policies need. A subclass may add fields, which are saved in
    checkpoints too.
    """

    params: PyTree  # all that the policies need
    episodes: Episodes
    key_data: UInt32[Array, "2"]  # fixed; each update folds its number in
    updates: Int[Array, ""]
    optimiser: Any = None
    bandit: BanditState | None = struct.field(default=None, kw_only=True)

    env_axes: ClassVar[dict[str, int]] = {"episodes": 0}
    """The fields that have an axis of environments, and which it is."""

    def update_keys(self, count: int) -> PRNGKeyArray:
        """Make that many random keys, which are different in each update."""
        root = jax.random.wrap_key_data(self.key_data, impl="threefry2x32")
        return jax.random.split(jax.random.fold_in(root, self.updates), count)


def as_key_data(key: PRNGKeyArray) -> UInt32[Array, "2"]:
    """Plain integers, which a checkpoint can hold whatever kind of key they came from."""
    return jax.random.bits(key, (2,), jnp.uint32)


@dataclass(frozen=True)
class Learner(ABC):
    """A learning algorithm, as pure functions over a `TrainingState`.

    To write your own, define `initialise`, `learn` and `make_policy`, and annotate `settings` with
    your class of settings. If the class has a field `network` or `optimizer`, it is given the
    user's. To drive a learner, call `init`, `update` and `policy`, which you can jit, scan and
    vmap.
    """

    game: Playable
    settings: LearnerSettings = dataclasses.field(default_factory=LearnerSettings)
    steps: int = 1_000_000
    _: KW_ONLY
    given_budget: StepBudget | None = None  # of the team that it is in, or of an extended run
    warm_start: Callable[[Any], Any] | None = None  # which changes each fresh state

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", convert("steps", self.steps, Steps))
        own = self.settings
        StepBudget.fit(self.steps, own.num_envs, own.rollout_steps)  # refuses an impossible one now
        guidance = own.part(Guide, self.game).settled()
        object.__setattr__(self, "settings", own.with_numbers({"guidance": guidance}))
        _ = self._aids, self._self_play  # they refuse now what they cannot do

    @abstractmethod
    def initialise(self, key: PRNGKeyArray) -> Any:
        """Make the first `TrainingState`, usually by calling `new_state`."""

    @abstractmethod
    def learn(self, state: Any, trainable: Bool[Array, "agents"]) -> tuple[Any, Metrics]:
        """`collect` one window, and give the state with its new episodes and parameters."""

    @abstractmethod
    def make_policy(self, params: PyTree, agent: int) -> Policy:
        """Return one agent's frozen `Policy`."""

    def new_state(self, key: PRNGKeyArray, params: dict[str, Any], optimiser: Any) -> TrainingState:
        """Make a training state with these parameters, and with fresh episodes."""
        reset_key, training_key = jax.random.split(key)
        episodes = self.start_episodes(reset_key)
        return TrainingState(params, episodes, as_key_data(training_key), jnp.int32(0), optimiser)

    def collect(self, state: Any, act: Act, key: PRNGKeyArray) -> Collected:
        """Play `rollout_steps` steps in every environment. For one of them, `act(memory,
        game_state, key)` gives the joint action, the memory, and anything to be `recorded`.

        The window's rewards include any guidance, `native_weight`, `team_share` and `novelty`, and
        guidance lowers its discounts. The totals are the game's own, and leave out the episodes
        that began in stored states.
        """
        steps, spent = self.budget.rollout_steps, self.budget.spent(state.updates)
        play = partial(collect, self.game, key=key, steps=steps)
        if self_play := self._self_play:
            collected = self_play.collect(play, act, state, _spare(key, len(AID_PARTS)))
        else:
            collected = play(act, state.episodes)
        for number, aid in self._aids.items():
            collected = aid.apply(collected, spent, _spare(key, number))
        return collected

    def start_episodes(self, key: PRNGKeyArray, memory: Any = None) -> Episodes:
        """Start an episode in each environment. The `memory` is zeroed at every later start."""
        bandit, envs = self._bandit, self.budget.num_envs
        profiles = bandit.assign(bandit.init(), on_trial=True) if bandit else None
        episodes = start_episodes(self.game, key, envs, memory, profiles)
        for number, aid in self._aids.items():
            episodes = aid.equip(episodes, _spare(key, number), self.budget)
        return episodes

    @cached_property
    def budget(self) -> StepBudget:
        """The budget of `steps`, rounded up to whole updates."""
        own = self.settings
        fitted = StepBudget.fit(self.steps, own.num_envs, own.rollout_steps, own.is_guided)
        return self.given_budget or fitted

    @property
    def sides(self) -> Sequence[Sequence[int]]:
        """Under self-play, the sets of agents that take turns to meet earlier checkpoints."""
        return [(agent,) for agent in range(self.game.num_agents)]

    def init(self, key: PRNGKeyArray) -> Any:
        """Return a fresh training state."""
        state = self.initialise(key)
        if not (isinstance(state, TrainingState) and isinstance(state.params, dict)):
            raise UserError(
                f"{type(self).__name__}.initialise must give a TrainingState, as `new_state` does, "
                "whose `params` are a dictionary."
            )
        state = self._equipped(state)
        return self.warm_start(state) if self.warm_start else state

    def started_from(self, state: Any, carry: Callable[[PyTree], PyTree]) -> Any:
        """Return a fresh state with the parameters that `carry` makes of its own."""
        return self._equipped(self.with_parameters(state, carry(_without_profile(state.params))))

    def with_parameters(self, state: Any, params: PyTree) -> Any:
        """Return a fresh state with other parameters, as `init_from` needs. Override this if the
        state holds a copy of them, such as a target network."""
        return dataclasses.replace(state, params=params)

    def update(
        self, state: Any, trainable: Bool[Array, "agents"] | None = None
    ) -> tuple[Any, Metrics]:
        """Collect one window of experience and learn from it. Return the state and the `Metrics`.

        Agents that are false in `trainable` play their frozen policy, and do not learn.
        """
        learns = jnp.asarray([True] * self.game.num_agents if trainable is None else trainable)
        before = dataclasses.replace(state, params=_without_profile(state.params))
        after, metrics = self.learn(before, learns)
        after = dataclasses.replace(after, updates=state.updates + 1)
        figures = jax.tree.map(jnp.atleast_1d, metrics.losses)
        if (levels := after.episodes.state.levels) is not None:
            figures |= {"level": levels.mean(axis=0)}
        for aid in self._aids.values():
            figures |= aid.figures(after.episodes)
        if bandit := self._bandit:
            spent = self.budget.spent(after.updates)
            scores, profiles = bandit.update(state.bandit, metrics.totals, spent)
            after = dataclasses.replace(after, episodes=after.episodes.adopting(profiles))
            after = _with_bandit(after, bandit, scores)
        return after, Metrics(metrics.totals, figures)

    def policy(self, params: PyTree, agent: int) -> Policy:
        """Return one agent's frozen policy, which plays under the contract profile that paid
        best."""
        policy = self.make_policy(_without_profile(params), agent)
        return dataclasses.replace(policy, shield_profile=params.get(PROFILE))

    def act(
        self, params: PyTree, state: GameState, key: PRNGKeyArray, memory: Any = None
    ) -> tuple[Int[Array, "agents"], Any]:
        """Return the policies' joint action in one episode, and their memory, which starts as
        None."""
        profile = [self.policy(params, agent) for agent in range(self.game.num_agents)]
        match = Match.of(cast(Game, self.game), profile)
        memory = match.begin(state) if memory is None else memory
        return match.act(state, memory, jax.random.split(key, len(profile)))

    def _equipped(self, state: Any) -> Any:
        """Add to a fresh state what self-play and the choice among profiles need."""
        if self_play := self._self_play:
            episodes = self_play.equip(state.episodes, state.params)
            state = dataclasses.replace(state, episodes=episodes)
        return _with_bandit(state, self._bandit, self._bandit.init()) if self._bandit else state

    @property
    def _self_play(self) -> SelfPlay | None:
        if not self.settings.self_play:
            return None
        return self.settings.part(SelfPlay, self.game, self.sides, self.make_policy)

    @property
    def _return_range(self) -> tuple[float, float]:
        """What the rewards that `collect` gives can sum to."""
        is_bounded = not any(aid.adds_reward for aid in self._aids.values())
        return self.game.reward.range if is_bounded else UNBOUNDED

    @cached_property
    def _aids(self) -> dict[int, Aid]:
        """The aids that are on. Each has a number, which chooses its keys."""
        every = (self.settings.part(kind, self.game) for kind in AID_PARTS)
        return {number: aid for number, aid in enumerate(every) if aid.is_on}

    @property
    def _bandit(self) -> Bandit | None:
        profiles = self.game.shield.distinct_profiles if self.game.shield else ()
        if len(profiles) < 2:
            return None
        return self.settings.part(Bandit, profiles, self.budget.num_envs)


@dataclass(frozen=True)
class SeatLearner(Learner):
    """A learner that collects nothing itself. Its `game` has the seats that it plays.

    In each update, `learn` asks for its behaviour, plays that, and hands it the rollout. The states
    that it is given have no `episodes`, which belong to the loop.
    """

    def prepare(self, state: Any, upcoming: GameState, trainable: Bool[Array, "agents"]) -> Any:
        """A chance to look at the states from which the next rollout will be played."""
        return state

    @abstractmethod
    def behaviour(self, state: Any, trainable: Bool[Array, "agents"]) -> Act:
        """How its seats act in the next rollout."""

    @abstractmethod
    def improve(
        self, state: Any, rollout: Rollout, keys: PRNGKeyArray, trainable: Bool[Array, "agents"]
    ) -> tuple[Any, Figures]:
        """Learn from a rollout, with two fresh keys. The figures go to the learning curves."""

    def learn(self, state: Any, trainable: Bool[Array, "agents"]) -> tuple[Any, Metrics]:
        keys, own = state.update_keys(3), dataclasses.replace(state, episodes=None)
        own = self.prepare(own, state.episodes.upcoming, trainable)
        episodes, rollout = self._play(state, self.behaviour(own, trainable), keys[0])
        own, figures = self.improve(own, rollout, keys[1:], trainable)
        return dataclasses.replace(own, episodes=episodes), Metrics(rollout.totals, figures)

    def _play(self, state: TrainingState, act: Act, key: PRNGKeyArray) -> tuple[Episodes, Rollout]:
        episodes, window, totals = self.collect(state, act, key)
        experience = Experience.of(self.game, window, episodes.state)
        return episodes, Rollout(experience, window, totals, state.episodes.memory)


@dataclass(frozen=True)
class NetworkLearner(SeatLearner):
    """What PPO and the Q-learners share: networks, an optimiser, and the scaling of inputs.

    A user's `network` replaces the built-in torso, and a user's `optimizer` replaces Adam.
    """

    settings: NetworkSettings = dataclasses.field(default_factory=NetworkSettings)
    _: KW_ONLY
    network: Any = None
    optimizer: OptaxOptimiser | None = None
    pr2: bool = False
    counterfactual: bool = False

    adam_epsilon: ClassVar[float] = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.networks, self._optimiser  # the parts refuse now what they cannot do

    @classmethod
    def parts(cls, **options: Any) -> list[Callable[..., object]]:
        """The parts that a learner with these keyword options is made of."""
        torso = [MLP] if options.get("network") is None else []
        rule = [UpdateRule] if options.get("optimizer") is None else []
        return [*LearnerSettings.part_types, Architecture, *torso, Optimiser, *rule]

    @property
    @abstractmethod
    def networks(self) -> Any:
        """All that has parameters, as a `Team` or as actors and critics."""

    @abstractmethod
    def with_networks(self, state: Any, networks: PyTree) -> Any:
        """The state with those parameters for the networks that its policies use."""

    def with_parameters(self, state: Any, params: PyTree) -> Any:
        return dataclasses.replace(state, params=params, optimiser=self._optimiser.init(params))

    @property
    def sides(self) -> Sequence[Sequence[int]]:
        """The agents for which one copy of the networks plays stay together."""
        return np.arange(self.game.num_agents).reshape(self._team_size, -1).tolist()

    def prepare(self, state: Any, upcoming: GameState, trainable: Bool[Array, "agents"]) -> Any:
        """Widen the ranges of the networks' inputs to hold what they are about to read.

        The ranges stay fixed in the second half of training, so that the networks can settle.
        """
        if not self.architecture.scales_inputs:
            return state
        seen, pooled = jax.vmap(self._inputs)(upcoming), self.architecture.share_parameters
        widened = self.networks.widened(state.params, seen, pooled)
        chosen = self._learning(trainable) & (self.budget.spent(state.updates) < 0.5)
        return dataclasses.replace(state, params=with_ranges_of(widened, state.params, chosen))

    @cached_property
    def architecture(self) -> Architecture:
        built_in = self._part(MLP, has_channels_last(self.game), VaryingEntries.of(self.game))
        torso = built_in or FlaxTorso(self.network)
        return self.settings.part(Architecture, self.game, torso, self._team_size)

    def _part(self, role: type, *context: object) -> Any:
        """Build the one of its `parts` that is a subclass of `role`, or return None if none is."""
        kinds = (x for x in self.parts(**vars(self)) if issubclass(type_of(x), role))
        return next((self.settings.part(kind, *context) for kind in kinds), None)

    @abstractmethod
    def _inputs(self, state: GameState) -> Any:
        """What the networks read of one state."""

    @property
    def _team_size(self) -> int:
        """How many copies of the networks there are."""
        return self.game.num_agents

    def _learning(self, trainable: Bool[Array, "agents"]) -> Bool[Array, "copies"]:
        """A copy learns if all the agents that it plays for are trainable."""
        return trainable.reshape(self._team_size, -1).all(axis=1)

    @property
    def _scaled_range(self) -> tuple[float, float]:
        low, high = self._return_range
        return low * self.settings.reward_scale, high * self.settings.reward_scale

    @cached_property
    def _optimiser(self) -> Optimiser:
        rule = self._part(UpdateRule, self.adam_epsilon)
        return self.settings.part(Optimiser, GivenRule(self.optimizer) if self.optimizer else rule)


def _spare(key: PRNGKeyArray, number: int) -> PRNGKeyArray:
    """Derive a new key from a used one. The index is too high for any split to have reached."""
    return jax.random.fold_in(jax.random.clone(key), 2**31 - number)


def _with_bandit(state: Any, bandit: Bandit, scores: BanditState) -> Any:
    return dataclasses.replace(
        state, params=state.params | {PROFILE: bandit.best(scores)}, bandit=scores
    )


def _without_profile(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name != PROFILE}
