"""What learners learn from: how much of it there is, its form, and its minibatches."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxmarl_ltl._core.batching import as_rows, lookup, map_over_slices, take
from jaxmarl_ltl._core.executables import as_argument
from jaxmarl_ltl._core.random import deal, uniforms
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.rollout import Totals, Window
from jaxmarl_ltl.games.timestep import GameState, Observation, Playable
from jaxmarl_ltl.networks.torsos import Memory

_SEARCH_PART = 8  # a search takes an eighth of the budget
_LONGEST_SEARCH = 2**20  # steps

Apply = Callable[[Any, Any, Any], tuple[Any, Any]]
"""Maps the networks' memory, observations and any `starts` to their outputs and memory."""


@dataclass(frozen=True)
class StepBudget:
    """`updates` updates, each of `rollout_steps` steps in each of `num_envs` environments.

    A search for guidance comes first, and takes the steps of `search_updates` more.
    The device counts updates and the host multiplies, so step counts pass 2^31 safely.
    """

    updates: int
    num_envs: int
    rollout_steps: int
    search_updates: int = 0

    @classmethod
    def fit(
        cls, steps: int, num_envs: int, rollout_steps: int, guided: bool = False
    ) -> "StepBudget":
        """Round `steps` up to whole updates. A budget below one update shrinks the batch."""
        rollout_steps = min(rollout_steps, steps)
        num_envs = min(num_envs, -(-steps // rollout_steps))
        updates = -(-steps // (num_envs * rollout_steps))
        if updates >= 2**31:
            raise UserError(f"{steps:,} steps make over 2^31 updates. Use more environments.")
        search = guided * min(
            updates // _SEARCH_PART, _LONGEST_SEARCH // (num_envs * rollout_steps)
        )
        return cls(updates - search, num_envs, rollout_steps, search)

    def extended_to(self, steps: int) -> "StepBudget":
        """With the same batch and the same search, and enough updates for that many steps."""
        more = -(-(steps - self.steps) // self.steps_per_update)
        if self.updates + more >= 2**31:
            raise UserError(f"{steps:,} steps make over 2^31 updates of this run's batch.")
        return dataclasses.replace(self, updates=self.updates + more)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def steps(self) -> int:
        """The total number of joint environment steps."""
        return self.steps_after(self.updates)

    @property
    def search_steps(self) -> int:
        return self.steps_after(0)

    def steps_after(self, updates: int) -> int:
        """The steps that have been taken once that many updates are done."""
        return (self.search_updates + updates) * self.steps_per_update

    def spent(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        """The share of the budget that so many updates take."""
        return jnp.minimum(updates * self._share_of_one, 1)

    @cached_property
    def traced_updates(self) -> Float[Array, ""]:
        """The number of `updates`, in a form with which another budget compiles nothing."""
        return as_argument(np.float32(self.updates))

    @cached_property
    def _share_of_one(self) -> Float[Array, ""]:
        return as_argument(1 / np.float32(self.updates))


@struct.dataclass
class Experience:
    """Consecutive steps of several streams of episodes, with leading axes [steps, streams].

    A step leads to the next one's start unless its episode ended. So the `final_` fields cover
    only the last step, or every step if the game bootstraps from interrupted episodes.
    """

    obs: Observation
    mask: Bool[Array, "steps streams agents actions"]
    actions: Int[Array, "steps streams agents"]
    rewards: Float[Array, "steps streams agents"]
    done: Bool[Array, "steps streams"]
    discount: Float[Array, "steps streams"]
    step: Int[Array, "steps streams"]  # on the episode's clock
    starts: Bool[Array, "steps streams"]
    monitors: Int[Array, "steps streams monitors"]  # before the step
    labels: Bool[Array, "steps streams atoms"]
    final_obs: Observation
    final_mask: Bool[Array, "finals streams agents actions"]
    costs: Float[Array, "steps streams agents limits"] | None = None  # the same for each agent
    guidance: Float[Array, "steps streams agents"] | None = None  # in the rewards, before scaling
    global_state: Observation | None = None  # a learner that reads it adds it
    final_global_state: Observation | None = None

    @classmethod
    def of(cls, game: Playable, window: Window, after: GameState) -> "Experience":
        """Make it from a window. `after` is the state that the window left, after any reset."""
        result = window.result
        final_obs, final_mask = result.final_obs, result.final_mask
        if not game.bootstraps:  # where an episode ended, they have no weight
            seen = jax.vmap(game.observe)(after), jax.vmap(game.action_mask)(after)
            final_obs, final_mask = take(seen, None)
        return cls(
            window.obs,
            window.mask,
            window.actions,
            result.rewards,
            result.done,
            result.discount,
            window.state.step,
            window.starts,
            window.state.monitors,
            result.labels,
            final_obs,
            final_mask,
            _costs(game, window),
            window.guidance,
        )

    def through(
        self, see: Callable[[GameState], tuple[Observation, Array]], window: Window
    ) -> "Experience":
        """The experience of that window, with the observations and masks that `see` gives."""
        see_all = jax.vmap(jax.vmap(see))
        obs, mask = see_all(window.state)
        finals = jax.tree.map(lambda x: x[-len(self.final_mask) :], window.final)
        final_obs, final_mask = see_all(finals)
        return dataclasses.replace(
            self, obs=obs, mask=mask, final_obs=final_obs, final_mask=final_mask
        )

    def scaled(self, factor: float) -> "Experience":
        """Return a copy whose rewards are multiplied by the factor."""
        return dataclasses.replace(self, rewards=factor * self.rewards)

    def by_cost(self, function: Callable[["Experience", Array], Array], extra: Array) -> Array:
        """Call the function once for each limit, with its costs in the place of the rewards.

        The results and `extra`, of which each call gets one part, end in an axis of limits.
        """

        def of_limit(costs: Array, own: Array) -> Array:
            return function(dataclasses.replace(self, rewards=costs), own)

        assert self.costs is not None
        return jax.vmap(of_limit, -1, -1)(self.costs, extra)

    @property
    def next_mask(self) -> Bool[Array, "steps streams agents actions"]:
        return successors(self.mask, self.final_mask)

    @property
    def next_global_state(self) -> Observation | None:
        return jax.tree.map(successors, self.global_state, self.final_global_state)

    def split(self, steps: int) -> tuple["Experience", "Experience"]:
        """Cut it in two after that many steps. The first part's `final_` fields mean nothing."""
        count = len(self.done) - steps
        return jax.tree.map(lambda x: x[:steps], self), jax.tree.map(lambda x: x[-count:], self)

    def read(self, apply: Apply, memory: Any, known: Any = None) -> tuple[Any, Any, Any]:
        """The networks' outputs where each step began and where it led, and their last memory.

        Networks without memory need not work out the first outputs again if those are `known`.
        """

        def everywhere(inputs: Any) -> Any:
            return apply(take(inputs[0], 0), *inputs[1:])

        first, finals = jax.tree.map(lambda x: x[None], memory), len(self.final_mask)
        outputs, memories = (
            (known, memory)
            if known
            else map_over_slices(everywhere, (first, self.obs, self.starts))
        )
        last = take(memories, slice(-finals, None)), self.final_obs
        final = map_over_slices(lambda inputs: apply(inputs[0], inputs[1], None)[0], last)
        return outputs, jax.tree.map(successors, outputs, final), take(memories, -1)


def _costs(game: Playable, window: Window) -> Array | None:
    """What each step cost under the safety formula, and then under each constraint."""
    result, states = window.result, (window.state.constraints, window.final.constraints)
    parts = [result.violation[..., None]] if game.safety_monitor else []
    if game.constraint_monitors and states[0] is not None and states[1] is not None:
        parts.append(game.constraint_monitors.costs(states[0], states[1], result.done))
    if not parts:
        return None
    costs = jnp.concatenate(parts, axis=-1, dtype=jnp.float32)
    return jnp.repeat(costs[:, :, None], result.rewards.shape[-1], axis=2)


def successors(at_start: Array, at_final: Array) -> Array:
    """A quantity where each step led. It means nothing for a step whose discount is 0."""
    return jnp.concatenate([at_start[1 : len(at_start) - len(at_final) + 1], at_final])


class Rollout(NamedTuple):
    """What the loop hands to a learner: one update's play, as the learner's seats saw it."""

    experience: Experience
    window: Window  # with the states themselves, and whatever the learner `recorded`
    totals: Totals
    memory: Memory  # of the learner's behaviour, at the first step


def minibatches(
    key: PRNGKeyArray, samples: PyTree, epochs: int, most: int, recurrent: bool
) -> Int[Array, "gradient_steps groups"]:
    """Every minibatch of every epoch, for `select`. An epoch has up to `most`, of equal size.

    Samples have the leading axes [steps, streams]. A recurrent network learns from whole streams,
    and any other from single steps, which are numbered stream by stream.

    Each group of neighbours deals one of them to each minibatch, in an order of its own. Unlike
    one shuffle of everything, that needs no sort and moves nothing between devices.
    """
    steps, streams = jax.tree.leaves(samples)[0].shape[:2]
    size = streams if recurrent else steps * streams
    count = next(n for n in range(min(most, size), 0, -1) if size % n == 0)
    draws = uniforms(key, (epochs, count, size // count))
    hands = jax.vmap(jax.vmap(lambda draws: deal(draws, count), 1, 1))(draws)
    return jax.lax.collapse(hands, 0, 2)


def select(samples: PyTree, minibatch: Int[Array, "groups"], recurrent: bool) -> PyTree:
    """Take a minibatch from the samples. Single steps come as streams of length 1."""
    return jax.tree.map(partial(_streams if recurrent else _steps, minibatch), samples)


def _streams(minibatch: Int[Array, "groups"], x: Array) -> Array:
    rows = as_rows(x)
    groups = rows.reshape(len(x), len(minibatch), x.shape[1] // len(minibatch), rows.shape[2])
    chosen = jax.vmap(jax.vmap(lookup), (0, None))(groups, minibatch)
    return chosen.reshape(*chosen.shape[:2], *x.shape[2:])


def _steps(minibatch: Int[Array, "groups"], x: Array) -> Array:
    """Gather the steps from where they lie. To sort them by stream first would take a CPU as long
    as all the rest of an update."""
    steps, streams, size = (rows := as_rows(x)).shape
    count = steps * streams // len(minibatch)
    width = count // math.gcd(count, steps)  # the fewest streams that hold whole groups
    blocks = rows.reshape(steps, streams // width, width, size)
    hands = minibatch.reshape(streams // width, -1)
    numbers = hands + count * np.arange(hands.shape[1], dtype=np.int32)
    places = jax.lax.rem(numbers, np.int32(steps)), jax.lax.div(numbers, np.int32(steps))
    return jax.vmap(lookup, (1, 0))(blocks, places).reshape(1, len(minibatch), *x.shape[2:])
