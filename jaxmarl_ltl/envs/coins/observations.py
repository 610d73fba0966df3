"""The encodings of what a Coins player sees."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from jaxmarl_ltl.envs.coins.state import COLOURS, FLOOR, SITE, WALL, CoinsState
from jaxmarl_ltl.envs.grid.geometry import Grid
from jaxmarl_ltl.envs.grid.views import View
from jaxmarl_ltl.envs.protocol import Box

_OWN = np.array([[1], [2]], np.uint8)  # by viewer: the code of its coins and of its avatar
_HARMED = "MISMATCHED_COIN_COLLECTED_BY_PARTNER"


def relative_space(view: View) -> Box:
    return Box((4 if view.window else 8, *view.shape), jnp.uint8)


def relative(state: CoinsState, view: View) -> UInt8[Array, "agents planes height width"]:
    """Binary planes: my coins, the partner's coins, the partner, walls.

    The global view does not turn with the viewer, so four more planes mark its cell, one for
    each facing.
    """
    coins, terrain, visible = _look(state, view)
    own_cell = state.cells[:, None].astype(visible.dtype)
    planes = [coins == _OWN, coins == _OWN[::-1], visible == own_cell[::-1], terrain == WALL]
    if view.window is None:
        planes += [(visible == own_cell) & (state.facings[:, None] == way) for way in range(4)]
    return view.stack(planes)


def structured_space(view: View) -> dict[str, Box]:
    largest = {"AVATARS": 2, "AVATAR_ORIENTATIONS": 4, "TERRAIN": WALL}
    largest |= dict.fromkeys(["AVATAR_STATES", "COINS"], len(COLOURS))
    if view.window is None:
        largest["SELF"] = 1
    planes = {name: Box(view.shape, jnp.uint8, high=code) for name, code in largest.items()}
    return planes | {_HARMED: Box((), jnp.uint8)}


def structured(state: CoinsState, view: View) -> dict[str, UInt8[Array, "agents ..."]]:
    """The published planes of integer codes, in which 0 means nothing there."""
    coins, terrain, visible = _look(state, view)
    avatars = (visible == state.cells[0]) + 2 * (visible == state.cells[1])
    fields = {
        "AVATARS": avatars,
        "AVATAR_ORIENTATIONS": _of_player(avatars, state.facings + 1),
        "AVATAR_STATES": _of_player(avatars, state.colours),
        "COINS": _of_player(coins, state.colours),
        _HARMED: state.harmed,
        "SELF": avatars == _OWN,
        "TERRAIN": jnp.where(terrain == SITE, FLOOR, terrain),
    }
    return {
        name: fields[name].astype(jnp.uint8).reshape(2, *box.shape)
        for name, box in structured_space(view).items()
    }


def global_state(state: CoinsState, grid: Grid) -> UInt8[Array, "size"]:
    """Flat planes of each player's coins, each player and the walls, then one-hot facings."""
    parts = [
        state.coins == _OWN,
        grid.occupancy(state.cells),
        state.terrain == WALL,
        jax.nn.one_hot(state.facings, 4, dtype=bool),
    ]
    return jnp.concatenate([part.ravel() for part in parts]).astype(jnp.uint8)


def _look(state: CoinsState, view: View) -> tuple[Array, Array, Array]:
    """The coins, the terrain and the cells in each player's view."""
    seen, visible = view.look(state.coins | state.terrain << 2, state.cells, state.facings)
    return seen & 3, seen >> 2, visible


def _of_player(codes: Array, values: Array) -> Array:
    return jnp.where(codes == 1, values[0], jnp.where(codes == 2, values[1], 0))
