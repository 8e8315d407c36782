"""Writes files and folders whole or not at all, and clears what killed writers left."""

import fcntl
import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pinfer_tune.system.errors import InputError

_PARTIAL_PREFIX = ".pinfer-tune-"
_TOKEN_BYTES = 8  # random, since containers that share a folder may share a process id too
_ABOUT_TO_BE_LOCKED_S = 600  # a newer one that is still empty may have only just been created


def _lock(descriptor: int) -> None:
    with suppress(OSError):  # where locks fail, nothing counts as abandoned either
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _abandoned(folder: Path, prefix: str) -> Iterator[Path]:
    """The partial files or folders of killed writers. A running writer holds a lock on its own."""
    for path in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 2 * _TOKEN_BYTES}.partial"):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            status = os.fstat(descriptor)
            has_content = any(path.iterdir()) if path.is_dir() else status.st_size
            if has_content or time.time() - status.st_mtime > _ABOUT_TO_BE_LOCKED_S:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield path


def _new_partial(folder: Path, prefix: str) -> Path:
    return folder / f"{prefix}{os.urandom(_TOKEN_BYTES).hex()}.partial"


@contextmanager
def partial_file(folder: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A hidden file that is gone afterwards. After a kill, the next one in `folder` removes it."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in _abandoned(folder, _PARTIAL_PREFIX):
        with suppress(OSError):
            path.unlink()
    partial = _new_partial(folder, _PARTIAL_PREFIX)
    try:
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            _lock(file.fileno())
            yield file
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    with writing_to(path), partial_file(path.parent) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        Path(file.name).replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that becomes `path` only once its files are whole and on disk.

    After a kill, only a writer of the same path removes it: over NFS, a lock on a folder does
    not reach other machines.
    """
    parent, prefix = path.absolute().parent, f".{path.absolute().name}."
    with writing_to(path), ExitStack() as stack:
        for abandoned in _abandoned(parent, prefix):
            shutil.rmtree(abandoned, ignore_errors=True)
        (partial := _new_partial(parent, prefix)).mkdir(parents=True)
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        stack.callback(os.close, descriptor := os.open(partial, os.O_RDONLY))
        _lock(descriptor)
        yield partial
        for written in partial.iterdir():
            with written.open("rb") as file:
                os.fsync(file.fileno())
        partial.rename(path)


def copy_file(source: Path, path: Path) -> None:
    with source.open("rb") as original, atomic_file(path) as copy:
        shutil.copyfileobj(original, copy)
