"""Lets short work that must not be cut in two finish before Ctrl-C takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """The first Ctrl-C is raised when the block ends. A second one is raised at once."""
    if threading.current_thread() is not threading.main_thread():  # no other gets signals
        yield
        return
    interrupted = False

    def hold(*_: object) -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True

    # A worker takes SIGTERM for its caller's Ctrl-C.
    signals = (signal.SIGINT, signal.SIGTERM)
    held = [one for one in signals if signal.getsignal(one) is signal.default_int_handler]
    try:
        for one in held:
            signal.signal(one, hold)
        yield
    finally:
        for one in held:
            signal.signal(one, signal.default_int_handler)
        if interrupted:
            raise KeyboardInterrupt
