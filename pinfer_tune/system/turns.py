"""Processes that time something, or load the machine, take turns, whoever started them."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pinfer_tune.system import pauses
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.lock_holder import describe_holder

LOCK_VARIABLE = "PINFER_TUNE_LOCK_DIR"


def _path(name: str) -> Path:
    # Not TMPDIR, which differs between users. Android has no /tmp.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(os.environ.get(LOCK_VARIABLE) or shared, f"pinfer-tune-{name}.lock")


def _open(path: Path) -> int:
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
def _held(name: str, before_waiting: Callable[[], None] | None) -> Iterator[None]:
    """Without `before_waiting`, a lock that is taken raises BlockingIOError."""
    lock = _open(_path(name))
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not before_waiting:
                raise
            before_waiting()
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _holder() -> str | None:
    """If nobody has the turn, the next in line is the one in the way: it may have been stopped."""
    return describe_holder(_path("turn")) or describe_holder(_path("queue"))


@contextmanager
def turn_if_free() -> Iterator[str | None]:
    """Never waits. Gives None with the turn, or else a description of the process that has it."""
    with ExitStack() as stack:
        holder = None
        try:
            with _held("queue", None):
                stack.enter_context(_held("turn", None))
        except BlockingIOError:
            holder = _holder() or _unseen_holder()
        yield holder


def _unseen_holder() -> str:
    return f"the process that holds {_path('turn')}"


class Turns:
    """Tells the user, once for each holder, whom it waits for. A turn within a turn is free."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._mine = note, False
        self._named: set[str] = set()
        self.waited_s = 0.0

    def _tell(self) -> None:
        holder = _holder()
        if holder in self._named or (self._named and not holder):  # its turn may just have ended
            return
        self._named.add(holder := holder or _unseen_holder())
        self._note(f"Waiting for {holder}, which is using this machine, so the two take turns.")

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._mine:
            yield
            return
        started = pauses.awake_s()
        with ExitStack() as stack:
            # The next in line holds the queue, so that whoever ends a turn cannot jump ahead.
            with _held("queue", self._tell):
                stack.enter_context(_held("turn", self._tell))
            self.waited_s += pauses.awake_s() - started
            self._mine = True
            try:
                yield
            finally:
                self._mine = False
