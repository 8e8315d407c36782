"""A lock for the whole machine, so that processes that measure or load it take turns."""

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
def _locked(name: str, before_waiting: Callable[[], None] | None) -> Iterator[None]:
    """Waits for the lock. If `before_waiting` is None, raises BlockingIOError instead."""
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
    """Describes who has the turn, or else the next in line, which may have been stopped."""
    return describe_holder(_path("turn")) or describe_holder(_path("queue"))


@contextmanager
def turn_if_free() -> Iterator[str | None]:
    """Takes the turn and yields None, or at once yields a description of who has it."""
    with ExitStack() as stack:
        holder = None
        try:
            with _locked("queue", None):
                stack.enter_context(_locked("turn", None))
        except BlockingIOError:
            holder = _holder() or _unknown_holder()
        yield holder


def _unknown_holder() -> str:
    return f"the process that holds {_path('turn')}"


class Turns:
    """Waits for turns, and names each process that it waits for once. `take` may be nested."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note, self._holding = note, False
        self._announced: set[str] = set()
        self.waited_s = 0.0

    def _announce_holder(self) -> None:
        holder = _holder()
        if holder in self._announced or (
            self._announced and not holder
        ):  # its turn may just have ended
            return
        self._announced.add(holder := holder or _unknown_holder())
        self._note(f"Waiting for {holder}, which is using this machine, so the two take turns.")

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._holding:
            yield
            return
        started = pauses.awake_s()
        with ExitStack() as stack:
            # The next in line holds the queue, so that whoever ends a turn cannot jump ahead.
            with _locked("queue", self._announce_holder):
                stack.enter_context(_locked("turn", self._announce_holder))
            self.waited_s += pauses.awake_s() - started
            self._holding = True
            try:
                yield
            finally:
                self._holding = False
