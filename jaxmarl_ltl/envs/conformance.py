"""One test of the environment protocol, for every environment."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxmarl_ltl._core.batching import as_numbers, for_each, take
from jaxmarl_ltl._core.executables import compiled_for_one_use
from jaxmarl_ltl.envs import supports
from jaxmarl_ltl.envs.fields import check_state_key
from jaxmarl_ltl.envs.optional import Labelling, Learning, Shielding, provides
from jaxmarl_ltl.envs.protocol import Environment, Outcome, require_environment
from jaxmarl_ltl.errors import ConformanceError

_KEY_EPISODES = 512


class _Step(NamedTuple):
    state: PyTree  # with any random key as its integers, which NumPy can compare
    outcome: Outcome
    observation: PyTree
    mask: Array
    global_state: Array


def check_env(env: Environment, *, episodes: int = 4, steps: int = 32, seed: int = 0) -> None:
    """Play random legal actions, and raise `ConformanceError` if the environment misbehaves.

    It checks that observations stay in their space, that types are stable, that `jit` traces a step
    once, that `vmap` agrees with a loop, and that no random key is used twice. It also checks any
    optional members that the environment has.
    """
    require_environment(env)
    _check_description(env)
    keys = jax.random.split(jax.random.key(seed), (steps + 1, episodes))
    _check_types(env, keys[0, 0])
    _check_key_use(env)

    batched, looped = _play(env, keys, batch=True), _play(env, keys, batch=False)
    _require(_alike(batched, looped), "vmap and a loop over episodes give different results")
    lengths = np.zeros(episodes, int)  # of the episodes that are going on
    for _, outcome, observation, mask, global_state in looped:
        lengths = np.where(outcome.done, 0, lengths + 1)
        _check_observations(env, observation)
        _check_masks(env, mask)
        _require(np.isfinite(global_state).all(), "the global state is not finite")
        _require(np.isfinite(outcome.rewards).all(), "a reward is not finite")
        _require(lengths.max() < env.horizon, "an episode outlasts the horizon")
    _check_observations(env, for_each(lambda key: env.observe(env.reset(key)), keys[0]))

    if supports.is_enumerable(env):
        _check_enumerable(env, jax.random.split(jax.random.key(seed), (steps + 1, _KEY_EPISODES)))


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ConformanceError.of(problem)


def _check_description(env: Environment) -> None:
    try:
        hash(env)
    except TypeError:
        _require(False, "its parameters are not hashable")
    _require(isinstance(getattr(env, "version", None), int), "it has no integer version")
    _require(len(set(env.agents)) == env.num_agents, "agent names repeat or miss `num_agents`")
    _require(len(set(env.atoms)) == len(env.atoms), "atom names repeat")
    for alphabets in filter(
        None, [Shielding(env).local_alphabets, Shielding(env).diagnostic_alphabets]
    ):
        _require(len(alphabets) == env.num_agents, "there is not one local alphabet per agent")
        _require(set().union(*alphabets) <= set(env.atoms), "a local alphabet has unknown atoms")


def _check_types(env: Environment, key: PRNGKeyArray) -> None:
    def types(tree: PyTree) -> Any:
        return jax.tree.map(lambda x: (x.shape, x.dtype.name), tree)

    agents, labels = env.num_agents, ((len(env.atoms),), "bool")
    start, space = jax.eval_shape(env.reset, key), env.joint_action_space
    state, outcome = jax.eval_shape(env.step, key, start, space.filled())
    _require(types(state) == types(start), "reset and step give states of different types")
    expected = {"rewards": ((agents,), "float32"), "labels": labels}
    for name, kind in (expected | dict.fromkeys(["terminated", "truncated"], ((), "bool"))).items():
        _require(types(getattr(outcome, name)) == kind, f"Outcome.{name} is not {kind}")
    mask = types(jax.eval_shape(env.action_mask, start))
    shape = agents, space.options
    _require(mask == (shape, "bool"), f"the mask is not bool[agents, actions], of shape {shape}")
    if provides(env, "initial_labels"):
        initial = types(jax.eval_shape(Labelling(env).initial_labels, start))
        _require(initial == labels, f"the initial labels are not {labels}")
    if provides(env, "exploring_reset"):
        exploring = types(jax.eval_shape(Learning(env).exploring_reset, key))
        _require(exploring == types(start), "the two resets give states of different types")


def _check_key_use(env: Environment) -> None:
    def start_and_step(key: PRNGKeyArray) -> Any:
        reset_key, step_key = jax.random.split(key)
        return env.step(step_key, env.reset(reset_key), env.joint_action_space.filled())

    try:
        with jax.debug_key_reuse(True):
            compiled_for_one_use(start_and_step)(jax.random.key(0))
    except jax.errors.KeyReuseError as error:
        raise ConformanceError.of("it reuses a key") from error


def _play(env: Environment, keys: PRNGKeyArray, *, batch: bool) -> list[_Step]:
    """Each step of several episodes, stacked over episodes. Ended episodes restart."""
    traces = 0

    def advance(key: PRNGKeyArray, state: PyTree) -> tuple[PyTree, _Step]:
        nonlocal traces
        traces += 1
        return _advance(env, key, state)

    def episode(function: Any, state: PyTree, step_keys: PRNGKeyArray) -> list[_Step]:
        history = []
        for key in step_keys:
            state, step = function(key, state)
            history.append(jax.device_get(step))
        return history

    if batch:
        starts = compiled_for_one_use(jax.vmap(env.reset))(keys[0])
        return episode(compiled_for_one_use(jax.vmap(advance)), starts, keys[1:])
    jitted, reset = compiled_for_one_use(advance), compiled_for_one_use(env.reset)
    histories = [episode(jitted, reset(column[0]), column[1:]) for column in keys.T]
    _require(traces == 1, "step is traced again on its own result; look for weakly typed values")
    return jax.tree.map(lambda *episodes: np.stack(episodes), *histories)


def _advance(env: Environment, key: PRNGKeyArray, state: PyTree) -> tuple[PyTree, _Step]:
    action_key, step_key, reset_key = jax.random.split(key, 3)
    actions = env.joint_action_space.sample(action_key, env.action_mask(state))
    state, outcome = env.step(step_key, state, actions)
    seen = env.observe(state), env.action_mask(state), env.global_state(state)
    after = jax.lax.cond(outcome.done, env.reset, lambda _: state, reset_key)
    return after, _Step(jax.tree.map(as_numbers, state), outcome, *seen)


def _check_masks(env: Environment, masks: Array) -> None:
    options = np.asarray(env.joint_action_space.entries.options)
    has_choice = (masks[:, :, None] & options).any(axis=-1) == options.any(axis=-1)
    _require(masks.any(axis=-1).all() and has_choice.all(), "an agent has no legal action")
    unknown = masks & ~env.joint_action_space.full_mask()
    _require(not unknown.any(), "the mask allows an action that is not in the agent's space")


def _check_observations(env: Environment, observations: PyTree) -> None:
    boxes = dict(jax.tree.leaves_with_path(env.observation_space))
    batches = dict(jax.tree.leaves_with_path(observations))
    _require(boxes.keys() == batches.keys(), "observation and space differ in fields")
    for box, batch in zip(boxes.values(), batches.values(), strict=True):
        for episode in np.asarray(batch):
            _require(len(episode) == env.num_agents, "there is not one observation per agent")
            _require(all(map(box.contains, episode)), f"an observation lies outside {box}")


def _check_enumerable(env: Environment, keys: PRNGKeyArray) -> None:
    """Check the supports and any `state_key` on the states of many random episodes."""
    supports.checked_starts(env)

    def episode(keys: PRNGKeyArray) -> Any:
        def advance(state: PyTree, key: PRNGKeyArray) -> tuple[Any, Any]:
            return _advance(env, key, state)[0], state

        return jax.lax.scan(advance, env.reset(keys[0]), keys[1:])[1]

    played = jax.device_get(compiled_for_one_use(jax.vmap(episode, in_axes=1))(keys))
    states = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), played)
    supports.check_noise(env, take(states, slice(len(keys) - 1)))  # of one episode
    if provides(env, "state_key"):
        check_state_key(env, states)


def _alike(a: PyTree, b: PyTree) -> bool:
    close = partial(np.allclose, rtol=1e-6, atol=1e-6, equal_nan=True)
    return jax.tree.all(jax.tree.map(close, a, b))
