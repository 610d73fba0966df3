"""Files that appear whole or not at all, and the lock on their folder."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxmarl_ltl.errors import UserError, located

LOCK = ".lock"
PARTIAL = ".partial"


class Busy(UserError):
    """Another process holds the folder's lock."""


@contextlib.contextmanager
def sole_writer(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the folder's lock. The operating system releases it if the process is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=wait)
    except filelock.Timeout:
        raise Busy(f"Another process is writing the run in {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    with lock:
        yield


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def fingerprint(value: Any) -> str:
    """Of some settings, to name a file after."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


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
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise UserError(f"{path} is missing or damaged ({cause}).") from error
