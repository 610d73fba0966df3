"""Putting off a request to stop until the work is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note a Ctrl-C or SIGTERM, and let it take its course afterwards. A second acts at once."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    in_charge = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in numbers if in_charge}
    usual = {n: handler for n, handler in usual.items() if handler not in (None, signal.SIG_IGN)}

    def reinstate() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        reinstate()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        reinstate()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # the program's own handler returned, but the run is unfinished
