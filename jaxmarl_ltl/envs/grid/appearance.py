"""The encodings of what players see, built from a game's description of its state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree, Shaped

from jaxmarl_ltl.envs.grid.geometry import NOWHERE
from jaxmarl_ltl.envs.grid.pictures import Art, Scene, photograph
from jaxmarl_ltl.envs.grid.views import Plane, View

GridState = TypeVar("GridState", bound=Any)
"""A state with the `cells` and `facings` of its players, and the `step` count."""


class Scalar(NamedTuple):
    """What each player knows of itself: uint8 codes, or float32 shares."""

    values: Shaped[Array, "agents ..."]
    largest: int = 1


@dataclass(frozen=True)
class Appearance(ABC, Generic[GridState]):
    """A subclass says what there is to see. This class turns that into observations."""

    shows_facings: ClassVar[bool] = False
    """Whether relative planes tell which way the other players face."""

    blinds_the_absent: ClassVar[bool] = False

    view: View
    players: int

    def present(self, state: GridState) -> Bool[Array, "agents"]:
        return jnp.ones(self.players, bool)

    def shown(self, state: GridState) -> Bool[Array, "agents"]:
        """Who appears on the map: at most one player on a cell."""
        return self.present(state)

    def owners(self, state: GridState) -> Array | None:
        """For relative planes: a map of 1 + the player to whom the thing there belongs."""
        return None

    @abstractmethod
    def features(self, state: GridState) -> list[Any]:
        """For relative planes: binary maps that are the same for every viewer."""

    def status(self, state: GridState) -> list[Shaped[Array, "agents ..."]]:
        """Beside the relative planes: what each player knows of itself, in [0, 1]."""
        return []

    @abstractmethod
    def fields(self, state: GridState) -> dict[str, Plane | Scalar]:
        """The game's published fields, apart from `AVATARS`, `AVATAR_ORIENTATIONS` and `SELF`."""

    @property
    @abstractmethod
    def art(self) -> Art: ...

    @abstractmethod
    def scene(self, state: GridState) -> Scene: ...

    def on_players(self, state: GridState, codes: Any) -> Array:
        """A map with each shown player's code at its cell."""
        return self.view.grid.mark(jnp.where(self.shown(state), state.cells, NOWHERE), codes)

    def relative(self, state: GridState) -> PyTree[Array]:
        """Binary planes: mine and theirs, the other players, the features.

        The global view does not turn with the viewer, so four more planes mark its cell, one for
        each facing. If the game has a status, the result is a dictionary with that too.
        """
        owners = self.owners(state)
        boards = [Plane(self.on_players(state, state.facings + 1), 4)]
        boards += [Plane(feature) for feature in self.features(state)]
        boards += [] if owners is None else [Plane(owners, self.players)]
        (occupants, *seen), visible = self.view.look(boards, state.cells, state.facings)

        planes = []
        if owners is not None:
            owner, me = seen.pop(), np.arange(1, self.players + 1, dtype=np.uint8)[:, None]
            planes += [owner == me, (owner != me) & (owner != 0)]
        own_cell = state.cells[:, None].astype(visible.dtype)
        myself = (visible == own_cell) & self.present(state)[:, None]
        others = (occupants != 0) & ~myself
        if self.shows_facings:
            up = state.facings[:, None].astype(occupants.dtype) if self.view.window else 0
            planes += [others & ((occupants - 1 - up) & 3 == way) for way in range(4)]
        else:
            planes.append(others)
        planes += seen
        if self.view.window is None:
            planes += [myself & (state.facings[:, None] == way) for way in range(4)]

        stacked = self.view.stack([self._if_watching(state, plane) for plane in planes])
        if not (status := self.status(state)):
            return stacked
        return {"planes": stacked, "status": self._if_watching(state, _side_by_side(status))}

    def structured(self, state: GridState) -> dict[str, Scalar]:
        """Every published field as each player sees it, with its largest code."""
        fields = self.fields(state) | {
            "AVATARS": Plane(self.on_players(state, np.arange(1, self.players + 1)), self.players),
            "AVATAR_ORIENTATIONS": Plane(self.on_players(state, state.facings + 1), 4),
        }
        planes = {name: field for name, field in fields.items() if isinstance(field, Plane)}
        seen, visible = self.view.look(list(planes.values()), state.cells, state.facings)
        if self.view.window is None:
            planes["SELF"] = Plane(0)
            seen.append(visible == state.cells[:, None])

        result = {name: field for name, field in fields.items() if isinstance(field, Scalar)}
        for (name, plane), codes in zip(planes.items(), seen, strict=True):
            result[name] = Scalar(
                codes.astype(jnp.uint8).reshape(-1, *self.view.shape), plane.largest
            )
        return {
            name: Scalar(self._if_watching(state, values), largest)
            for name, (values, largest) in sorted(result.items())
        }

    def flat(self, state: GridState) -> Float[Array, "agents size"]:
        """The published vector: fields in ASCII order, each divided by its largest code."""
        return _side_by_side([v / largest for v, largest in self.structured(state).values()])

    def rgb(self, state: GridState, block: tuple[int, int]) -> Float[Array, "agents h w 3"]:
        return self._if_watching(state, self.picture(state, self.view, block))

    def picture(self, state: GridState, view: View, block: tuple[int, int]) -> Array:
        scene, shown = self.scene(state), self.shown(state)
        return photograph(self.art, scene, view, block, state.cells, state.facings, shown)

    def global_state(self, state: GridState) -> Float[Array, "size"]:
        """The features and a map per owner; each player's one-hot x, y and facing; its status."""
        grid, owners = self.view.grid, self.owners(state)
        maps = self.features(state)
        if owners is not None:
            maps += [owners == player + 1 for player in range(self.players)]
        y, x = jnp.divmod(state.cells, grid.columns)
        pose = map(jax.nn.one_hot, (x, y, state.facings), (grid.columns, grid.rows, 4))
        own = [self.present(state)[:, None] * part for part in pose] + self.status(state)
        return jnp.concatenate([*maps, _side_by_side(own).ravel()], dtype=jnp.float32)

    def _if_watching(self, state: GridState, values: Array) -> Array:
        if not self.blinds_the_absent:
            return values
        present = jnp.expand_dims(self.present(state), range(1, values.ndim))
        return jnp.where(present, values, jnp.zeros((), values.dtype))


def _side_by_side(parts: list[Array]) -> Float[Array, "agents size"]:
    rows = [part.reshape(len(part), -1) for part in parts]
    return jnp.concatenate(rows, axis=1, dtype=jnp.float32)
