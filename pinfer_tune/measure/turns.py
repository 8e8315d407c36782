"""Processes that time something, or load the machine, take turns, whoever started them."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pinfer_tune.errors import InputError

LOCK_VARIABLE = "PINFER_TUNE_LOCK_DIR"
_WAITING = "Another pinfer-tune is using this machine, so the two take turns."


def _open(name: str) -> int:
    # Not TMPDIR, which differs between users. Android has no /tmp.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(os.environ.get(LOCK_VARIABLE) or shared, f"pinfer-tune-{name}.lock")
    try:
        with suppress(FileExistsError):  # creating and opening at once fails on another user's file
            created = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(created, 0o444)
            return created
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise InputError(
            f"cannot open the lock {path}: {error.strerror}; name another folder in {LOCK_VARIABLE}"
        ) from error


@contextmanager
def _held(name: str, waiting: Callable[[], None]) -> Iterator[None]:
    lock = _open(name)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting()
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


class Turns:
    """Tells the user the first time that it has to wait. A turn within a turn is free."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._told, self._mine = note, False, False
        self.waited_s = 0.0

    def _tell(self) -> None:
        if not self._told:
            self._note(_WAITING)
        self._told = True

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._mine:
            yield
            return
        started = time.monotonic()
        with ExitStack() as stack:
            # The next in line holds the queue, so that whoever ends a turn cannot jump ahead.
            with _held("queue", self._tell):
                stack.enter_context(_held("turn", self._tell))
            self.waited_s += time.monotonic() - started
            self._mine = True
            try:
                yield
            finally:
                self._mine = False
