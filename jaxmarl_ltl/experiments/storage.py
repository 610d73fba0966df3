"""Files that appear whole or not at all: JSON, text and Orbax checkpoints."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import flax.serialization
import jax

from jaxmarl_ltl.errors import UserError, located

LOCK = ".lock"
PARTIAL = ".partial"


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The operating system releases it if the process is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is writing the run in {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write a run to {folder}: {error.strerror}.") from None
    with lock:
        yield


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_text(encoding="utf-8-sig"))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a file that is missing, cut short or of the wrong shape."""
    try:
        with located(path):
            yield
    except UserError:  # a ValueError too, but already explained
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise UserError(f"{path} is missing or damaged ({cause}).") from error


def save_checkpoint(path: Path, state: Any) -> None:
    """Save a training state as nested dictionaries of arrays. Orbax renames it into place."""
    import orbax.checkpoint as ocp  # slow to import, and most commands never need it

    arrays = flax.serialization.to_state_dict(jax.device_get(state))
    with ocp.StandardCheckpointer() as checkpointer:
        # Orbax refuses empty arrays, and they hold nothing that the task does not determine.
        checkpointer.save(path.resolve(), jax.tree.map(lambda x: x if x.size else None, arrays))


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Nested dictionaries of NumPy arrays, whatever devices wrote them."""
    import orbax.checkpoint as ocp

    with reading(path), ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(path.resolve())
