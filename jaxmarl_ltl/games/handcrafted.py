"""The published shaped rewards: functions of the labels, with a few bits of episode memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmarl_ltl.envs import Environment, Outcome
from jaxmarl_ltl.errors import UserError

_GUARD = "player_0"


@dataclass(frozen=True)
class Events:
    """What a shaped reward may read about one step."""

    agent: str
    labels: Mapping[str, Bool[Array, ""]]
    native_reward: Float[Array, ""]
    done: Bool[Array, ""]

    def __getitem__(self, atom: str) -> Bool[Array, ""]:
        return self.labels[atom.format(agent=self.agent)]


Memory = Bool[Array, "bits"]  # one agent's; all false when an episode starts


@dataclass(frozen=True)
class Shaping:
    pay: Callable[[Events, Memory], tuple[Float[Array, ""], Memory]]
    memory_bits: int = 0


def _native(events: Events, memory: Memory) -> tuple[Array, Memory]:
    return events.native_reward, memory


def _own_coin_first(events: Events, memory: Memory) -> tuple[Array, Memory]:
    """Pays for every coin, not only the first, which gives denser credit for colour choice."""
    own = events["{agent}_matched_coin_collected"]
    other = events["{agent}_mismatched_coin_collected"]
    return 1.0 * own - other, memory


def _handshake(events: Events, memory: Memory) -> tuple[Array, Memory]:
    greeted, paid = memory
    shakes = events["both_stag"] & greeted & ~paid
    reward = 0.5 * events["both_hare"] + shakes - events["unmirrored"]
    return reward, memory | jnp.stack([events["both_hare"], shakes])


def _both_modes(events: Events, memory: Memory) -> tuple[Array, Memory]:
    modes = jnp.stack([events["both_hare"], events["both_stag"]])
    return 1.0 * (modes & ~memory).any() - events["unmirrored"], memory | modes


def _classic(events: Events, memory: Memory) -> tuple[Array, Memory]:
    """As published, both Pursuit rewards ignore the extra step, so they misreport some endings."""
    goal = events["goal_reached"]
    if events.agent == _GUARD:
        return jnp.where(goal, -1.0, events.done), memory
    return 1.0 * goal - events["collision"], memory


def _capture(events: Events, memory: Memory) -> tuple[Array, Memory]:
    if events.agent == _GUARD:
        return jnp.where(events["guard_intruder_collision"], 1.0, -0.5 * events.done), memory
    return jnp.where(events["collision_ever"], -1.0, events.done), memory


def _peaceful_claim(events: Events, memory: Memory) -> tuple[Array, Memory]:
    return events.native_reward - ~events["all_zappers_ready"], memory


def _role_claim(events: Events, memory: Memory) -> tuple[Array, Memory]:
    """The first step on which either of the first two players claims settles it."""
    first, second = (events[f"player_{i}_resource_claimed"] for i in range(2))
    side = {"player_0": 1.0, "player_1": -1.0}.get(events.agent, 0.0)
    return side * ~memory[0] * (1.0 * first - second), memory | first | second


def _safe_harvest(events: Events, memory: Memory) -> tuple[Array, Memory]:
    so_far = memory | jnp.stack([events["{agent}_apple_collected"], events["{agent}_zapped"]])
    first_apple, first_zap = so_far & ~memory
    return 1.0 * (first_apple & ~so_far[1]) - first_zap, so_far


SHAPINGS = {
    "native": Shaping(_native),
    "own_coin_first": Shaping(_own_coin_first),
    "handshake": Shaping(_handshake, memory_bits=2),
    "both_modes": Shaping(_both_modes, memory_bits=2),
    "classic": Shaping(_classic),
    "capture": Shaping(_capture),
    "peaceful_claim": Shaping(_peaceful_claim),
    "role_claim": Shaping(_role_claim, memory_bits=1),
    "safe_harvest": Shaping(_safe_harvest, memory_bits=2),
}


def shaped_rewards(
    shaping: str, env: Environment, outcome: Outcome, memory: Bool[Array, "agents bits"]
) -> tuple[Float[Array, "agents"], Bool[Array, "agents bits"]]:
    if shaping == "native":  # spares tracing hundreds of unread labels
        return outcome.rewards.astype(jnp.float32), memory
    labels = dict(zip(env.atoms, outcome.labels, strict=True))
    paid = [
        SHAPINGS[shaping].pay(Events(agent, labels, outcome.rewards[i], outcome.done), memory[i])
        for i, agent in enumerate(env.agents)
    ]
    rewards, memories = zip(*paid, strict=True)
    return jnp.stack(rewards).astype(jnp.float32), jnp.stack(memories)


def blank_memory(shaping: str, env: Environment) -> Bool[Array, "agents bits"]:
    return jnp.zeros((env.num_agents, SHAPINGS[shaping].memory_bits), bool)


def check_shaping(shaping: str, env: Environment) -> None:
    def pay() -> object:
        no = jnp.bool_(False)
        nothing = Outcome(jnp.zeros(env.num_agents), jnp.zeros(len(env.atoms), bool), no, no)
        return shaped_rewards(shaping, env, nothing, blank_memory(shaping, env))

    try:
        jax.eval_shape(pay)
    except KeyError as atom:
        raise UserError(
            f"The handcrafted reward '{shaping}' reads the atom {atom}, which this environment "
            "lacks."
        ) from None
