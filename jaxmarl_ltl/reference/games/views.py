"""What a gridworld player sees: the three views, and the encodings made of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

LOCAL_AHEAD, LOCAL_BEHIND, LOCAL_SIDE = 9, 1, 5


class Field(NamedTuple):
    """A published plane over the whole map, or a scalar or vector that no view crops."""

    values: np.ndarray
    divisor: int = 1


class View(NamedTuple):
    """The window of one player."""

    kind: str  # global, local or focal
    cell: tuple[int, int]
    facing: int
    torus: bool

    @property
    def up(self) -> int:
        """The map direction that points to the top of the view."""
        return 0 if self.kind == "global" else self.facing

    def crop(self, planes: Sequence[np.ndarray]) -> np.ndarray:
        stack = np.stack(planes)
        if self.kind == "global":
            return stack
        reach = LOCAL_AHEAD if self.kind == "local" else max(stack.shape[1:]) - 1
        margins = ((0, 0), (reach, reach), (reach, reach))
        padded = np.pad(stack, margins, "wrap") if self.torus else np.pad(stack, margins)
        x, y = self.cell
        centred = padded[:, y : y + 2 * reach + 1, x : x + 2 * reach + 1]
        turned = np.rot90(centred, self.facing, axes=(1, 2))
        if self.kind == "local":
            columns = slice(reach - LOCAL_SIDE, reach + LOCAL_SIDE + 1)
            turned = turned[:, : reach + LOCAL_BEHIND + 1, columns]
        return turned.copy()


def view_kind(config: Any) -> str:
    if not config.fully_observable:
        return "local"
    return "focal" if config.egocentric else "global"


def relative(view: View, planes: Sequence[np.ndarray], status: Sequence[float]) -> Any:
    seen = view.crop(planes)
    return {"planes": seen, "status": np.array(status, np.float32)} if status else seen


def structured(view: View, fields: Mapping[str, Field]) -> dict[str, np.ndarray]:
    """In ASCII order of the names."""
    values = {name: fields[name].values for name in sorted(fields)}
    planes = {name: array for name, array in values.items() if array.ndim == 2}
    return values | dict(zip(planes, view.crop(list(planes.values())), strict=True))


def flat(view: View, fields: Mapping[str, Field]) -> np.ndarray:
    seen = structured(view, fields)
    return np.concatenate([seen[n].ravel().astype(np.float32) / fields[n].divisor for n in seen])


def blank(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {name: np.zeros_like(part) for name, part in observation.items()}
    return np.zeros_like(observation)
