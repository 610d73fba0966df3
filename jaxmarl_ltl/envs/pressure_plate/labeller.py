"""The atoms of Pressure Plate."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs.pressure_plate.rooms import UP, Rooms
from jaxmarl_ltl.envs.pressure_plate.state import RUNNER, PressurePlateState
from jaxmarl_ltl.envs.protocol import atom_names

# In these names `k` is a door's number, and so its holder's.
_OF_A_DOOR = (
    "door_{k}_open",
    "plate_{k}_pressed",
    "agent_{k}_on_plate",
    "agent_{k}_holds_door_{k}_ok",
    "{runner}_waits_for_door_{k}_ok",
    "{runner}_in_door_{k}",
    "{runner}_crossing_door_{k}",
    "{runner}_can_return_before_door_{k}",
)
_HOLDER_ALPHABET = (
    "agent_{k}_holds_door_{k}_ok",
    "door_{k}_open",
    "{runner}_after_door_{k}",
    "{runner}_crossing_door_{k}",
    "{runner}_in_door_{k}",
    "{runner}_waiting_at_door_{k}",
    "goal_achieved",
    "plate_{k}_pressed",
    "agent_{k}_on_plate",
    "agent_{k}_on_plate_{k}",
)
_RUNNER_ALPHABET = (
    "{runner}_waits_for_door_{k}_ok",
    "{runner}_after_door_{k}",
    "door_{k}_open",
    "{runner}_waiting_at_door_{k}",
    "{runner}_crossing_door_{k}",
    "{runner}_in_door_{k}",
    "{runner}_can_return_before_door_{k}",
)
MEANINGS = {
    "goal_achieved": "someone is on the goal",
    "door_{k}_open": "holder k is on its plate",
    "plate_{k}_pressed": "holder k is on its plate",
    "{agent}_on_plate": "the holder is on its own plate; never true of the runner",
    "{agent}_on_plate_{k}": "the agent is on plate k",
    "{agent}_at_{x}_{y}": "the agent is on that cell",
    "{agent}_at_goal": "the agent is on the goal",
    "{agent}_before_door_{k}": "the agent is in a row below the door",
    "{agent}_after_door_{k}": "the agent is in a row above the door",
    "{agent}_waiting_at_door_{k}": "the agent is on a cell just below the door",
    "{agent}_holds_door_{k}_ok": (
        "holder k did not leave its plate on the last step, or the goal is achieved"
    ),
    "{agent}_waits_for_door_{k}_ok": (
        "the runner's last action did not aim at the closed door; staying inside it does"
    ),
    "{agent}_in_door_{k}": "the runner is in the doorway",
    "{agent}_crossing_door_{k}": (
        "the runner just entered the doorway from either side, or left it upwards"
    ),
    "{agent}_can_return_before_door_{k}": (
        "of door k and the later ones, all that the runner is after are open"
    ),
}


class Labeller:
    """Names the atoms of one map, and reads them on a state."""

    def __init__(self, rooms: Rooms, agents: tuple[str, ...]) -> None:
        places, runner, doors = _places(rooms), agents[RUNNER], range(len(rooms.plates))
        self._rooms, self._places = rooms, np.stack(list(places.values()), axis=1)

        def for_doors(names: tuple[str, ...], *doors: int) -> tuple[str, ...]:
            return tuple(name.format(k=k, runner=runner) for k in doors for name in names)

        self.atoms = atom_names(
            ["goal_achieved"],
            [f"{runner}_on_plate"],
            for_doors(_OF_A_DOOR, *doors),
            (f"{agent}_{place}" for agent in agents for place in places),
        )
        self.local_alphabets = (
            *(for_doors(_HOLDER_ALPHABET, k) for k in doors),
            (*for_doors(_RUNNER_ALPHABET, *doors), "goal_achieved"),
        )

    def __call__(self, state: PressurePlateState) -> Bool[Array, "atoms"]:
        rooms, runner = self._rooms, state.cells[RUNNER]
        is_open = rooms.open_doors(state.cells)
        # The way back to before door k leads through every door from k on that the runner passed.
        shut_behind = lookup(rooms.after_door, runner) & ~is_open
        cut_off = (shut_behind & np.tri(len(is_open), dtype=bool).T).any(axis=1)
        of_doors = {
            "door_{k}_open": is_open,
            "plate_{k}_pressed": is_open,
            "agent_{k}_on_plate": is_open,
            "agent_{k}_holds_door_{k}_ok": ~state.hold_breach,
            "{runner}_waits_for_door_{k}_ok": ~state.wait_breach,
            "{runner}_in_door_{k}": lookup(rooms.in_door, runner),
            "{runner}_crossing_door_{k}": state.crossing,
            "{runner}_can_return_before_door_{k}": ~cut_off,
        }
        return jnp.hstack(
            [
                rooms.goal_achieved(state.cells),
                False,  # the runner has no plate
                jnp.stack([of_doors[name] for name in _OF_A_DOOR], axis=1).ravel(),
                lookup(self._places, state.cells).ravel(),
            ]
        )


def _places(rooms: Rooms) -> dict[str, Bool[np.ndarray, "cells"]]:
    """Where each atom holds that depends on nothing but its agent's cell."""
    cells = np.arange(rooms.grid.size)
    places = {"at_goal": cells == rooms.goal}
    for k, plate in enumerate(rooms.plates):
        places[f"on_plate_{k}"] = cells == plate
        places[f"before_door_{k}"] = rooms.before_door[:, k]
        places[f"after_door_{k}"] = rooms.after_door[:, k]
        places[f"waiting_at_door_{k}"] = rooms.aims_at_door[:, UP, k]
    for cell, x, y in zip(cells, *rooms.grid.coordinates, strict=True):
        places[f"at_{x}_{y}"] = cells == cell
    return places
