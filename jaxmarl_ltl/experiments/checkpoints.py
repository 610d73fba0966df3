"""Checkpoints that appear whole or not at all, and that know when they have been damaged.

`<run>/checkpoints/<env_steps>/` holds two Orbax checkpoints, so that policies load without the
replay buffer, and a JSON index with every file's digest.
"""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.serialization
import jax
import numpy as np

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.experiments import storage
from jaxmarl_ltl.learners.loop import Progress

FORMAT = 1
_INDEX = "checkpoint.json"
_PARAMS, _TRAINING = "params", "training"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        """Of the complete ones, in order."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, env_steps: int, progress: Progress, seconds: dict[str, float]) -> None:
        """Write host arrays beside the final name, flush them to the disk, then rename."""
        partial = self.folder / f"{env_steps}{storage.PARTIAL}"
        self._remove_leftovers()
        partial.mkdir(parents=True)
        try:
            arrays = flax.serialization.to_state_dict(progress)
            _save_arrays(partial / _PARAMS, arrays["state"].pop("params"))
            _save_arrays(partial / _TRAINING, arrays)
            digests = {part: _digests(partial / part) for part in (_PARAMS, _TRAINING)}
            index = {"format": FORMAT, "seconds": seconds, "sha256": digests}
            storage.write_json(partial / _INDEX, index)
            for path in [*partial.rglob("*"), partial]:
                _flush(path)
            partial.rename(self.folder / str(env_steps))
            _flush(self.folder)
        finally:
            self._remove_leftovers()  # on a full disk, this gives the space back

    def keep_newest(self, count: int) -> None:
        for steps in self.steps()[:-count]:
            # Renaming first leaves no half-deleted checkpoint if the process is killed.
            (self.folder / str(steps)).rename(self.folder / f"{steps}{storage.PARTIAL}")
        self._remove_leftovers()

    def params(self, env_steps: int) -> Any:
        """Nested dictionaries of NumPy arrays with a leading seed axis, whatever wrote them."""
        path = self.folder / str(env_steps)
        with storage.reading(path):
            if (path / "_METADATA").is_file():  # one Orbax checkpoint of the final state
                return _load_arrays(path)["params"]
            return self._checked(path, _PARAMS)

    def restore(self, env_steps: int, shapes: Progress) -> tuple[Progress, dict[str, float]]:
        """As host arrays, the progress that has these shapes, and the seconds that it had taken."""
        path = self.folder / str(env_steps)
        with storage.reading(path):
            stored = self._checked(path, _TRAINING)
            stored["state"]["params"] = self._checked(path, _PARAMS)

            def fetch(keys: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> np.ndarray:
                if not wanted.size:
                    return np.zeros(wanted.shape, wanted.dtype)
                found = stored
                for key in keys:
                    found = found[key.key]
                if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                    raise ValueError(f"{jax.tree_util.keystr(keys)} is not {wanted}")
                return found

            arrays = jax.tree.map_with_path(fetch, flax.serialization.to_state_dict(shapes))
            progress = flax.serialization.from_state_dict(shapes, arrays)
            return progress, self._index(path)["seconds"]

    def check_format(self, env_steps: int) -> None:
        with storage.reading(path := self.folder / str(env_steps)):
            self._index(path)

    def _index(self, path: Path) -> dict[str, Any]:
        index = storage.read_json(path / _INDEX)
        if index["format"] != FORMAT:
            raise UserError(
                f"it has format {index['format']}, and this release reads {FORMAT}. "
                "Upgrade jaxmarl-ltl."
            )
        return index

    def _checked(self, path: Path, part: str) -> Any:
        for name, digest in self._index(path)["sha256"][part].items():
            if _digest(path / part / name) != digest:
                raise ValueError(f"{part}/{name} has changed since it was written")
        return _load_arrays(path / part)

    def _remove_leftovers(self) -> None:
        for path in self.folder.glob(f"*{storage.PARTIAL}"):
            shutil.rmtree(path, ignore_errors=True)


def _save_arrays(path: Path, arrays: Any) -> None:
    with _checkpointer() as checkpointer:
        # Orbax refuses empty arrays, and they hold nothing that the task does not determine.
        checkpointer.save(path.resolve(), jax.tree.map(lambda x: x if x.size else None, arrays))


def _load_arrays(path: Path) -> Any:
    with _checkpointer() as checkpointer:
        return checkpointer.restore(path.resolve())


def _checkpointer() -> Any:
    """One that waits for no other process, since the arrays are whole in this one."""
    import orbax.checkpoint as ocp  # slow to import, and most commands never need it

    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _digests(folder: Path) -> dict[str, str]:
    """Of the files that are read back. Orbax's marker is not, and names the folder's old place."""
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != "commit_success.txt")
    return {path.relative_to(folder).as_posix(): _digest(path) for path in sorted(files)}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
