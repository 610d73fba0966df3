"""The atoms of Car Platoon."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmarl_ltl.envs.car_platoon.rules import Road
from jaxmarl_ltl.envs.car_platoon.state import FRONT, REAR, CarPlatoonState
from jaxmarl_ltl.envs.protocol import atom_names

LOCAL_ALPHABET = ("gap_safe", "conservative_follow_ok", "smooth_lead_ok")

_FLAGS = (
    *LOCAL_ALPHABET,
    "crashed",
    "too_far",
    "near_min_gap",
    "near_max_gap",
    "closing_fast",
    "opening_fast",
    "safe_to_accelerate_if_front_coasts",
    "damaged",
    "front_damaged",
)
MEANINGS = {
    "{agent}_gap_safe": "the gap ahead is strictly between its limits",
    "{agent}_crashed": "the gap is at `min_distance`",
    "{agent}_too_far": "the gap is at least `max_distance`",
    "{agent}_near_min_gap": (
        "the gap is within a tenth of its range, and within 10, of `min_distance`"
    ),
    "{agent}_near_max_gap": (
        "the gap is within a tenth of its range, and within 20, of `max_distance`, or beyond it"
    ),
    "{agent}_closing_fast": "the car is at least 2 faster than the one ahead",
    "{agent}_opening_fast": "the car is at least 2 slower than the one ahead",
    "{agent}_safe_to_accelerate_if_front_coasts": (
        "neither car is damaged, and those actions would leave the gap safe"
    ),
    "{agent}_damaged": "the car is damaged",
    "{agent}_front_damaged": "the car ahead is damaged",
    "{agent}_conservative_follow_ok": (
        "on the last step, the car did not accelerate into a risky gap"
    ),
    "{agent}_smooth_lead_ok": (
        "on the last step, the car did not brake with a risky gap behind, or its own gap was "
        "`near_min_gap` or `closing_fast`"
    ),
    "{agent}_velocity_{n}": "the car's velocity is n; `m4` is -4",
    "{agent}_front_velocity_{n}": "the velocity of the car ahead is n",
    "{agent}_distance_{n}": "the gap is n",
}


class Labeller:
    """Names the atoms of one platoon, and reads them on a state."""

    def __init__(self, road: Road, agents: tuple[str, ...]) -> None:
        velocities = _integers(road.min_velocity, road.max_velocity)
        distances = _integers(road.min_distance, road.max_distance)
        self._road = road
        self._values = {"velocity": velocities, "front_velocity": velocities, "distance": distances}
        numbered = atom_names(
            f"{name}_{value}".replace("-", "m")
            for name, values in self._values.items()
            for value in values
        )
        self.atoms = atom_names(
            f"{agent}_{name}" for agent in agents for name in (*_FLAGS, *numbered)
        )

    def __call__(self, state: CarPlatoonState) -> Bool[Array, "atoms"]:
        road, gaps = self._road, state.gaps
        flags = {
            "gap_safe": road.safe(gaps),
            "conservative_follow_ok": ~state.follow_breach,
            "smooth_lead_ok": ~state.lead_breach,
            "crashed": road.crashed(gaps),
            "too_far": road.too_far(gaps),
            "near_min_gap": road.tight(gaps),
            "near_max_gap": road.loose(gaps),
            "closing_fast": road.closing(state),
            "opening_fast": road.opening(state),
            "safe_to_accelerate_if_front_coasts": road.room_to_accelerate(state),
            "damaged": state.damaged[REAR],
            "front_damaged": state.damaged[FRONT],
        }
        readings = {
            "velocity": state.velocities[REAR],
            "front_velocity": state.velocities[FRONT],
            "distance": gaps,
        }
        numbered = [
            readings[name][:, None] == np.array(values, np.float32)
            for name, values in self._values.items()
        ]
        return jnp.hstack([jnp.stack([flags[name] for name in _FLAGS], axis=1), *numbered]).ravel()


def _integers(low: float, high: float) -> range:
    return range(math.ceil(low), math.floor(high) + 1)
