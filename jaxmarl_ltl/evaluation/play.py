"""Playing frozen policies on fresh episodes, and summing what happened into a `Result`."""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxmarl_ltl._core.batching import replace_if, take
from jaxmarl_ltl._core.executables import Executable, cores_for, inlined
from jaxmarl_ltl._core.platforms import ENVS, devices, fetch, mesh_for, tracing_on, while_in_blocks
from jaxmarl_ltl._core.random import Stream, stream_key
from jaxmarl_ltl._core.settings import Probability, Seed, convert
from jaxmarl_ltl._core.spaces import ActionSpace, Box, Discrete
from jaxmarl_ltl.envs.optional import Varying
from jaxmarl_ltl.envs.protocol import NO_LIMIT, OVERFLOW, Outcome
from jaxmarl_ltl.errors import EvaluationWarning, UserError
from jaxmarl_ltl.evaluation.diagnosis import (
    Breakdown,
    Diagnosis,
    diagnose,
    follow_progress,
    start_progress,
)
from jaxmarl_ltl.evaluation.result import Bound, EvaluationSettings, Failure, Result
from jaxmarl_ltl.games import Game, GameState, Policy
from jaxmarl_ltl.games.masks import FAULT
from jaxmarl_ltl.games.policy import Match, SeatMemories, check_profile
from jaxmarl_ltl.games.rollout import NOT_FINITE
from jaxmarl_ltl.games.timestep import overrides_in

Profile = Sequence[Policy]

_LANES, _ACCELERATOR_LANES = 256, 4096  # episodes in flight on each device
_EPISODES_PER_LANE = 64  # in one call
_WHOLE_STEPS = 2**16  # in the episodes that are played to their end for their returns alone
BLOCK = 64  # steps that an accelerator takes before the host asks whether all is played


class Records(NamedTuple):
    """What happened in some consecutive episodes. Each field has an axis of episodes first."""

    verdicts: Any  # [episodes, agents]
    violated: Any  # [episodes]
    returns: Any  # [whole episodes, agents], of the native rewards
    length: Any  # [whole episodes]
    masking: (
        Any  # [episodes, 2], under a shield: how many actions it judged, and how many it barred
    )
    unsafe_start: Any  # [episodes], under a shield that replaces actions
    progress: Any  # [episodes, agents, words], with a formula for each agent
    members: Any  # [episodes, agents], with families
    held: Any  # [episodes, constraints], the verdicts of their formulas


def evaluate_policies(
    game: Game,
    profiles: Iterable[Profile | Callable[[], Profile]],
    *,
    episodes: int = EvaluationSettings.episodes,
    seed: int = 0,
    bound: Bound = EvaluationSettings.bound,
    error_level: float = EvaluationSettings.error_level,
    cost_limit: float | None = None,
) -> list[Result]:
    """Play `episodes` episodes with each profile, and return a `Result` for each.

    A profile is a list with one `Policy` for each agent. It can also be a function that returns
    such a list, which is called when its turn comes, so that only one is in memory at a time. A
    profile that cannot be played gets a `Failure` and a warning.

    All profiles meet the same starts and the same chance, from random keys that training never
    uses. If you give a `cost_limit` on the chance of an unsafe episode, each certificate tests it
    too.
    """
    settings, seed = EvaluationSettings(episodes, bound, error_level), convert("seed", seed, Seed)
    cost_limit = convert("cost_limit", cost_limit, Probability | None)
    if cost_limit is not None and not game.safety:
        raise UserError(
            "'cost_limit' is a limit on violations, but the game has no safety formula."
        )
    check_playable(game)
    for profile in (profiles := list(profiles)):
        if not callable(profile):
            check_profile(game, profile)

    results: list[Result] = []
    for number, profile in enumerate(profiles):
        try:
            result = measure(game, profile() if callable(profile) else profile, settings, seed)
            results.append(result.held_to(game, cost_limit))
        except Exception as error:  # a user's policy can raise anything
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            results.append(Failure(f"{kind}{error}"))
            message = f"Profile {number} failed. {results[-1].error}"
            warnings.warn(message, EvaluationWarning, stacklevel=2)
    return results


def measure(
    game: Game, profile: Profile, settings: EvaluationSettings, seed: int, returns: bool = True
) -> Result:
    """One profile's result. Any failure is raised."""
    key = stream_key(seed, Stream.EVALUATION)
    return result_of(game, play(game, profile, key, settings.episodes, returns), settings)


def result_of(game: Game, parts: Iterable[Records], settings: EvaluationSettings) -> Result:
    """Sum the records part by part, so that memory does not grow with the number of episodes."""
    patterns, violations, masking, returns = Counter[str](), 0, np.zeros(2), _Returns()
    diagnoses: list[list[Diagnosis]] = []
    unsafe_starts = from_safe_starts = 0
    members = game.objectives.monitors.members if game.families else ()
    held = np.zeros(len(game.constraints), int)
    drawn = [np.zeros((len(own), 2), int) for own in members]
    for part in parts:
        for row, times in zip(*np.unique(part.verdicts, axis=0, return_counts=True), strict=True):
            patterns["".join("01"[int(held)] for held in row)] += int(times)
        violations += int(part.violated.sum())
        if len(part.returns):
            returns.add(part)
        if part.held is not None:
            held += part.held.sum(axis=0)
        if part.masking is not None:
            masking += part.masking.sum(axis=0, dtype=np.float64)
        if part.unsafe_start is not None:
            unsafe_starts += int(part.unsafe_start.sum())
            from_safe_starts += int((part.violated & ~part.unsafe_start).sum())
        if part.progress is not None:
            diagnoses.append(diagnose(game, part.progress))
        for agent, counts in enumerate(drawn):
            np.add.at(counts[:, 0], part.members[:, agent], part.verdicts[:, agent])
            np.add.at(counts[:, 1], part.members[:, agent], 1)
    share = float(masking[1] / masking[0]) if masking[0] else None
    barred: dict[str, Any] = {"masked_share": share}
    if game.shield and game.shield.replaces_actions:
        barred = {"overridden_share": share, "unsafe_starts": unsafe_starts}
        barred["violations_from_safe_starts"] = from_safe_starts
    return Result(
        tuple(game.specs),
        dict(sorted(patterns.items())) if game.specs else {},
        settings,
        violations if game.safety else None,
        *returns.figures(),
        diagnoses=tuple(map(Diagnosis.pooled, zip(*diagnoses, strict=True))),
        breakdowns=tuple(Breakdown.of(game, agent, counts) for agent, counts in enumerate(drawn)),
        **barred,
        constraints=dict(zip(game.constraints, held.tolist(), strict=True)),
    )


class _Returns:
    """Sums over episodes. Team returns are shifted by the first, for an exact variance."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._sums: list[np.ndarray] = []

    def add(self, part: Records) -> None:
        team = part.returns.sum(axis=1, dtype=np.float64)
        self._first = team[0] if self._first is None else self._first
        shifted = team - self._first
        columns = [np.ones(len(team)), part.length, shifted, shifted**2, part.returns]
        self._sums.append(np.column_stack(columns).sum(axis=0))

    def figures(self) -> tuple[tuple[float, ...] | None, float | None, float | None, int]:
        """The agents' mean returns, the standard error of their sum, the mean length, and the
        number of episodes."""
        if not self._sums:
            return None, None, None, 0
        count, length, shift, square, *sums = np.sum(self._sums, axis=0).tolist()
        spread = max(square - shift**2 / count, 0)
        error = math.sqrt(spread / (count - 1) / count) if count > 1 else None
        return tuple(x / count for x in sums), error, length / count, int(count)


def check_playable(game: Game) -> None:
    if game.env.horizon == NO_LIMIT:
        limit = Varying(game.env).horizon_parameter
        raise UserError(
            f"Evaluation plays episodes to their end, so '{limit}' must set a step limit."
        )
    if game.shield:
        game.shield.verify()


def as_measured(game: Game, profile: Profile) -> Match:
    check_playable(game)
    return Match.of(game.unwrapped, profile)


def play(
    game: Game, profile: Profile, key: PRNGKeyArray, episodes: int, returns: bool = True
) -> Iterator[Records]:
    """Exactly that many episodes from the true start, in parts of bounded size.

    Keys derive from (key, episode, step, agent), so all profiles meet the same starts and the
    same chance.

    Once every verdict is settled, the rest of an episode matters only to its returns and to a
    safety formula, and it may cost ten times as much. So unless safety or the score depends on it,
    only the first episodes are played whole and give returns, and with `returns=False` none are.
    """
    program = prepare_play(game, profile, key)
    whole = max(_WHOLE_STEPS // game.env.horizon, _LANES) if returns else 0
    if game.safety or game.constraints or not game.specs:
        whole = episodes
    per_call = len(devices()) * lanes_on(devices()[0].platform) * _EPISODES_PER_LANE
    for first in range(0, episodes, per_call):
        count = min(per_call, episodes - first)
        measured = min(max(whole - first, 0), count)
        records, wrong = program(first, count, measured)
        check_mistakes(game, wrong)
        records = records._replace(
            returns=records.returns[:measured], length=records.length[:measured]
        )
        if not np.isfinite(records.returns).all():
            raise UserError(NOT_FINITE)
        yield records


def checked_match(game: Game, profile: Profile, key: PRNGKeyArray) -> tuple[Match, PRNGKeyArray]:
    """The match that is measured and the key, as arguments for a program."""
    _check_parameters(match := as_measured(game, profile))
    given = jax.device_get((match, key))  # they may be tied to another device
    return jax.tree.map(jax.device_put, given)


class _Prepared(NamedTuple):
    """`play_some` with its first arguments, for each device of a mesh or else each core of a CPU.

    Episodes are dealt to them in turn, so that each gets its part of the long ones that come first.
    """

    program: Executable
    given: tuple[Match, PRNGKeyArray]
    mesh: Mesh | None

    def __call__(self, first: int, count: int, whole: int) -> tuple[Records, np.ndarray]:
        """Records without padding, and any `mistakes`."""
        filled = max(count // _LANES, 1)  # cores, so that no lane is idle from the start
        parts = self.mesh.size if self.mesh else min(cores_for(None) or 1, filled)
        shares = [
            (first + i, len(range(i, count, parts)), len(range(i, whole, parts)), parts)
            for i in range(parts)
        ]
        if self.mesh:
            padded, wrong = fetch(self.program(*self.given, np.array(shares, np.int32)))
        else:
            each = fetch(self.program.side_by_side([(*self.given, *own) for own in shares]))
            padded, wrong = jax.tree.map(lambda *x: np.stack(x), *each)
        row, part = np.divmod(np.arange(count), parts)
        return take(padded, (part, row)), wrong.any(axis=0)


def prepare_play(game: Game, profile: Profile, key: PRNGKeyArray) -> _Prepared:
    """Begin to compile `play_some` for the devices in use, and give it its first arguments."""
    given = checked_match(game, profile, key)
    mesh, lanes = mesh_for(seeds=1, envs=len(devices())), lanes_on(devices()[0].platform)
    with tracing_on(None):  # each device has a program of its own
        if mesh:
            traced = _play_on.trace(mesh, lanes, *given, np.zeros((mesh.size, 4), np.int32))
        else:
            traced = play_some.trace(lanes, *given, 0, 0, 0, 1)
        return _Prepared(Executable.of(traced), given, mesh)


def episode_keys(key: PRNGKeyArray, episode: ArrayLike) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """The key of an episode's start, and the key into which each step's number is folded."""
    start_key, play_key = jax.random.split(jax.random.fold_in(key, episode))
    return start_key, play_key


def mistakes(
    game: Game, actions: Array, fault: ArrayLike, outcome: Outcome
) -> Bool[Array, "kinds"]:
    """What went wrong on a step: for each agent whether it chose an unknown action, then whether
    the shield faulted, and whether the rules overflowed."""
    return jnp.hstack([game.joint_action_space.is_unknown(actions), fault, outcome.overflowed])


def check_mistakes(game: Game, wrong: Bool[np.ndarray, "kinds"]) -> None:
    """Raise for the first of the `mistakes`."""
    if wrong.any():
        unknown = map(_unknown_action, game.agents, game.joint_action_space.spaces)
        raise UserError([*unknown, FAULT, OVERFLOW][wrong.argmax()])


def _unknown_action(agent: str, space: ActionSpace) -> str:
    known = f"0 to {space.n - 1}" if isinstance(space, Discrete) else space
    problem = "that is NaN or infinite" if isinstance(space, Box) else f"outside {known}"
    return f"The policy of {agent} chose an action {problem}."


def _check_parameters(match: Match) -> None:
    for agent, policy in zip(match.game.agents, match.profile, strict=True):
        leaves = (x for x in jax.tree.leaves(policy.params) if np.ndim(x) or isinstance(x, float))
        if any(
            jnp.issubdtype(jnp.result_type(x), jnp.floating) and np.isnan(x).any() for x in leaves
        ):
            raise UserError(f"The policy of {agent} has parameters that are NaN.")


def lanes_on(platform: str) -> int:
    return _LANES if platform == "cpu" else _ACCELERATOR_LANES


@functools.partial(jax.jit, static_argnums=(0, 1))
def _play_on(
    mesh: Mesh, width: int, match: Match, key: PRNGKeyArray, shares: Int[Array, "devices 4"]
) -> tuple[Records, Array]:
    """`play_some` on each device, at its own pace, with its row of `shares` as the numbers."""

    def own(match: Match, key: PRNGKeyArray, shares: Array) -> tuple[Records, Array]:
        result = play_some(width, match, key, *shares[jax.lax.axis_index(ENVS)])
        return jax.lax.all_gather(result, ENVS)

    unsplit = PartitionSpec()
    each = jax.shard_map(own, mesh=mesh, in_specs=unsplit, out_specs=unsplit, check_vma=False)
    return each(match, key, shares)


class _Lane(NamedTuple):
    episode: Int[Array, ""]  # the one being played, or if `idle` the next
    idle: Bool[Array, ""]
    key: PRNGKeyArray
    state: GameState
    memories: SeatMemories
    returns: Array
    masking: Array
    progress: Array | None


@functools.partial(inlined, static_argnums=0)
def play_some(
    width: int,
    match: Match,
    key: PRNGKeyArray,
    first: Array,
    count: Array,
    whole: ArrayLike = 0,
    stride: ArrayLike = 1,
) -> tuple[Records, Array]:
    """`count` episodes, `stride` apart from number `first` on, padded, and any `mistakes`.

    Whichever of the `width` lanes is free begins the next episode, and every one is played out:
    keeping whichever finish first would favour short ones. All but the first `whole` episodes stop
    once their verdicts are settled.
    """
    game, agents = match.game.unwrapped, match.game.num_agents
    size = width * _EPISODES_PER_LANE

    @inlined
    def start(
        episode: Array, key: PRNGKeyArray, first: Array, stride: Array, match: Match
    ) -> _Lane:
        reset_key, play_key = episode_keys(key, first + stride * episode)
        state, memories = match.start(reset_key)
        counts = jnp.zeros(agents), jnp.zeros(2), start_progress(game, state)
        return _Lane(episode, jnp.bool_(False), play_key, state, memories, *counts)

    fresh = key, first, stride, match.without_parameters()

    def record(lane: _Lane) -> Records:
        overrides = overrides_in(game, lane.state)
        watching, constraints = game.constraint_monitors, lane.state.constraints
        return Records(
            game.verdicts(lane.state),
            game.safety_monitor.violated(lane.state.safety),
            lane.returns,
            lane.state.step,
            lane.masking if game.shield else None,
            overrides and overrides.unsafe_start,
            lane.progress,
            game.objectives.drawn(lane.state.monitors),
            watching.accepting(constraints) if watching and constraints is not None else None,
        )

    def step(lane: _Lane) -> tuple[_Lane, Array, Records, Array]:
        lane = replace_if(lane.idle, lane, start, lane.episode, *fresh)
        keys = jax.random.split(jax.random.fold_in(lane.key, lane.state.step), agents + 1)
        actions, memories = match.act(lane.state, lane.memories, keys[1:])
        before, moved, native = game.move(keys[0], lane.state, actions)
        state, memories, outcome = match.follow(before, memories, moved, native)
        done = outcome.done | (
            game.objectives.all_settled(state.monitors) & (lane.episode >= whole)
        )
        row = jnp.where(done, lane.episode, size)  # dropped unless it ended
        masking, fault = lane.masking, state.shield.fault if state.shield else jnp.bool_(False)
        if overrides := overrides_in(game, state):
            masking += jnp.array([agents, overrides.agents.sum()])
        elif lane.state.shield:
            masking += lane.state.shield.counts(game.env.action_mask(lane.state.env))
        wrong = mistakes(game, actions, fault, outcome) & (lane.episode < count)
        went = follow_progress(game, lane.progress, state, outcome.labels)
        counts = lane.returns + native.rewards.astype(jnp.float32), masking, went
        lane = _Lane(lane.episode, done, lane.key, state, memories, *counts)
        return lane, row, record(lane), wrong

    def step_all(carry: tuple[_Lane, Records, Array]) -> tuple[_Lane, Records, Array]:
        lanes, rows, new, wrong = jax.vmap(step)(carry[0])
        records = jax.tree.map(lambda old, x: old.at[rows].set(x, mode="drop"), carry[1], new)
        following = lanes.episode.max() + jnp.cumsum(lanes.idle)
        lanes = lanes._replace(episode=jnp.where(lanes.idle, following, lanes.episode))
        return lanes, records, carry[2] | wrong

    def unfinished(carry: tuple[_Lane, Records, Array]) -> Array:
        return (carry[0].episode < count).any()

    def blank(like: Any, rows: int) -> Any:
        return jax.tree.map(lambda x: jnp.zeros_like(x, shape=(rows, *x.shape)), like)

    # Lanes begin idle, so that the program has one copy of the reset to compile.
    one = jax.eval_shape(start, jnp.int32(0), *fresh)
    lanes = blank(one, width)._replace(episode=jnp.arange(width), idle=jnp.ones(width, bool))
    carry = lanes, blank(jax.eval_shape(record, one), size), jnp.zeros((width, agents + 2), bool)
    _, records, wrong = while_in_blocks(unfinished, step_all, carry, BLOCK)
    return records, wrong.any(axis=0)
