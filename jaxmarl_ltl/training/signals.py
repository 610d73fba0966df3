"""Putting off a request to stop until the work is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note a signal to stop, and let it take its course afterwards. A second acts at once."""
    received: list[int] = []
    in_charge = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in signal.Signals if in_charge and _would_stop(n)}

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


def _would_stop(number: signal.Signals) -> bool:
    if number.name in ("SIGINT", "SIGTERM"):
        return signal.getsignal(number) not in (None, signal.SIG_IGN)
    # Schedulers warn with these. A program that handles one has its own use for it.
    warns = number.name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
    return warns and signal.getsignal(number) == signal.SIG_DFL
