"""How the agents of Pressure Plate move, and what counts as a breach."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxmarl_ltl._core.batching import in_player_order, lookup
from jaxmarl_ltl.envs.pressure_plate.rooms import STAY, Rooms
from jaxmarl_ltl.envs.pressure_plate.state import RUNNER, Order, PressurePlateState


def advance(
    rooms: Rooms, state: PressurePlateState, actions: Int[Array, "agents"], order: Order
) -> PressurePlateState:
    actions = jnp.where((actions < 0) | (actions > STAY), STAY, actions)
    choices = (STAY + 1) * state.cells + actions
    was_open = rooms.open_doors(state.cells)
    shut_out = lookup(np.concatenate(rooms.aims_at_door), choices) & ~was_open
    wanted = jnp.where(shut_out.any(axis=1), state.cells, lookup(rooms.moves.ravel(), choices))
    cells = _move_in_turn(state.cells, wanted, order)

    was_in_door = lookup(rooms.in_door, state.cells[RUNNER])
    in_door, after_door = (lookup(x, cells[RUNNER]) for x in (rooms.in_door, rooms.after_door))
    return PressurePlateState(
        cells=cells,
        hold_breach=was_open & ~rooms.open_doors(cells) & ~rooms.goal_achieved(cells),
        wait_breach=shut_out[RUNNER],
        crossing=jnp.where(was_in_door, after_door, in_door),
        step=state.step + 1,
    )


def _move_in_turn(
    cells: Int[Array, "agents"], wanted: Int[Array, "agents"], order: Order
) -> Int[Array, "agents"]:
    """Each agent takes the cell that it wants, if nobody is there when its turn comes."""

    def move(cells: Array, turn: Array) -> tuple[Array, None]:
        mover = order[turn]
        target = lookup(wanted, mover)
        moves = (np.arange(len(cells)) == mover) & (cells != target).all()
        return jnp.where(moves, target, cells), None

    return in_player_order(move, cells, len(cells))[0]
