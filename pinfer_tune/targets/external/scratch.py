"""A server's scratch folder. It may hold a whole model, so one that a kill left is removed."""

import fcntl
import os
import shutil
import stat
import time
import weakref
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp

_PREFIX, _LOCK = "pinfer-tune-scratch-", ".pinfer-tune.lock"
_ABOUT_TO_BE_LOCKED_S = 600  # a newer one that is still empty may have only just been created


def _remove_if_abandoned(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return
    has_content = any(path.name != _LOCK for path in folder.iterdir())
    if has_content or time.time() - status.st_mtime > _ABOUT_TO_BE_LOCKED_S:
        with (folder / _LOCK).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)


def _release(folder: str, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def scratch_folder(owner: object) -> str:
    """A private folder that lasts as long as `owner`, and is locked until then."""
    for other in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            _remove_if_abandoned(other)
    folder = mkdtemp(prefix=_PREFIX)
    lock = os.open(Path(folder, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    weakref.finalize(owner, _release, folder, lock)
    with suppress(OSError):  # where locks fail, nothing counts as abandoned either
        fcntl.flock(lock, fcntl.LOCK_EX)
    return folder
