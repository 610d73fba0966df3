"""Several processes that run one command. The first, the leader, alone writes files.

Every process must call these functions in the same order. With one process they cost nothing.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmarl_ltl.errors import TrainingError, UserError

_MESSAGE_BYTES = 1024


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(values: Any) -> np.ndarray:
    """Every process's values, stacked. It returns once all have called it."""
    if jax.process_count() == 1:
        return np.asarray(values)[None]
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.asarray(values))


def anywhere(*flags: bool) -> list[bool]:
    """For each flag, whether any process has set it."""
    return [bool(own.any()) for own in gather(flags).T]


def check_same(value: Any, complaint: str) -> None:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    digests = gather(np.frombuffer(digest, np.uint8))
    if (digests != digests[0]).any():
        raise UserError(complaint)


def by_leader(action: Callable[..., object], *arguments: Any) -> None:
    """The leader acts while the others wait. If it fails, all raise."""
    gather(0)  # until now, another may have been reading what is about to change
    try:
        if is_leader():
            action(*arguments)
    except Exception as error:
        _leaders_text(str(error) or type(error).__name__)
        raise
    if failure := _leaders_text(""):
        raise TrainingError(failure)


@contextlib.contextmanager
def held_by_leader(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        by_leader(stack.enter_context, context)
        yield


def _leaders_text(own: str) -> str:
    padded = own.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    return gather(np.frombuffer(padded, np.uint8))[0].tobytes().decode(errors="ignore").rstrip()
