"""Notices when this process did not run: a suspended laptop, Ctrl-Z, SIGSTOP or a paused VM.

A paused VM gets no signal, and whether a clock runs on through a suspension depends on the system.
So a thread polls the clock several times a second, and a long gap between two polls is a pause.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pinfer_tune.system.errors import RunError

T = TypeVar("T")

_POLL_EVERY_S = 0.2
_SHORTEST_PAUSE_S = 1  # a busy machine can keep a thread waiting for a good part of this
_MAX_ATTEMPTS = 5  # a tool that throttles a process stops it during every attempt


class _Record:
    """The pauses of this process so far."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.watchers = self.count = 0
        self.paused_s = 0.0
        self._last_poll = self._clocks()

    @staticmethod
    def _clocks() -> tuple[float, float, float]:
        return time.monotonic(), time.time(), time.process_time()

    def poll(self) -> float:
        """Records any pause since the last poll. Returns time.monotonic minus all pauses."""
        with self.lock:
            now = self._clocks()
            steady_s, wall_s, busy_s = (a - b for a, b in zip(now, self._last_poll, strict=True))
            self._last_poll = now
            # Only the wall clock is sure to show a suspension. And a long call into C can keep
            # the thread from polling, which is no pause, since the process is busy meanwhile.
            if self.watchers and max(steady_s, wall_s) - busy_s > _SHORTEST_PAUSE_S:
                self.count += 1
                self.paused_s += max(steady_s - busy_s, 0)
            return now[0] - self.paused_s


_record = _Record()


def awake_s() -> float:
    """Like time.monotonic, but inside `watching` it stands still during a pause."""
    return _record.poll()


def count() -> int:
    """The number of pauses that were noticed so far."""
    _record.poll()
    return _record.count


def add(seconds: float = 0) -> None:
    """Records a pause of a process that this one is waiting for."""
    with _record.lock:
        _record.count += 1
        _record.paused_s += seconds


@contextmanager
def watching() -> Iterator[None]:
    """Pauses are noticed only inside this block. Blocks may be nested."""
    ended = threading.Event()

    def keep_polling() -> None:
        while not ended.wait(_POLL_EVERY_S):
            _record.poll()

    _record.poll()
    with _record.lock:
        _record.watchers += 1
    try:
        threading.Thread(target=keep_polling, daemon=True).start()
        yield
    finally:
        ended.set()
        _record.poll()
        with _record.lock:
            _record.watchers -= 1


def unpaused(measure: Callable[[], T]) -> T:
    """Calls `measure` again if a pause fell into it, since that spoils its result or its error."""
    with watching():
        for _ in range(_MAX_ATTEMPTS - 1):
            before = count()
            try:
                result = measure()
            except RunError:
                if count() == before:
                    raise
            else:
                if count() == before:
                    return result
        return measure()
