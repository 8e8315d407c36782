"""The folder of stores: listing them, and adding or removing one in a single step."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.store.journal import JOURNAL, read_journal
from pinfer_tune.store.store import Manifest
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.memo import cache_folder

# Users may point --store-dir at a folder that holds other things, which are never touched.
_STORE_NAME = re.compile(r"[0-9a-f]{16}-\w+-(tile|neuron)(-frequency|-in_place)?")
_PARTIAL = ".pinfer-tune-partial"
_UNFINISHED = ".pinfer-tune-unfinished-"  # and then the store's name
STORE_INSIDE = "store"  # in an unfinished store's folder: the part that will be installed


@dataclass(frozen=True)
class Entry:
    name: str
    model: str | None  # None when the store cannot be opened
    size_bytes: int


@dataclass(frozen=True)
class Unfinished:
    """A store whose packing was cut off, or is going on."""

    store: str  # the name that it will have
    model: str | None  # None when its journal cannot be read
    size_bytes: int
    share_done: float

    @property
    def name(self) -> str:
        return f"{self.store}.unfinished"


def root_of(store_dir: Path | None) -> Path:
    return user_path(store_dir) if store_dir else cache_folder() / "stores"


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(lock)


def finish_deletions(root: Path) -> None:
    """Frees the space of stores whose deletion was cut off."""
    for folder in root.glob(f"{_PARTIAL}-*"):
        if _STORE_NAME.fullmatch(folder.name.removeprefix(f"{_PARTIAL}-")):
            shutil.rmtree(folder, ignore_errors=True)
    for folder in _unfinished_folders(root).values():
        if (folder / JOURNAL).exists() and not (folder / STORE_INSIDE).exists():  # installed
            with suppress(OSError), locked(folder, wait=False):
                discard_unfinished(folder)


@contextmanager
def staging(root: Path) -> Iterator[Path]:
    """An empty folder in `root` that is gone afterwards. One process has it at a time."""
    root.mkdir(parents=True, exist_ok=True)
    finish_deletions(root)
    partial = root / _PARTIAL
    with locked(root):
        try:
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir()
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def resuming(root: Path, name: str, discard_on: type[Exception]) -> Iterator[Path]:
    """The folder of an unfinished store. It stays afterwards if its journal counts any bytes."""
    folder = root / f"{_UNFINISHED}{name}"
    with staging(root) as unused:  # for its turn
        unused.rmdir()
        folder.mkdir(exist_ok=True)
        with locked(folder):
            try:
                yield folder
            except discard_on:
                discard_unfinished(folder)
                raise
            finally:
                if not ((journal := read_journal(folder)) and journal.written_bytes):
                    discard_unfinished(folder)


def discard_unfinished(folder: Path) -> None:
    """The caller must hold the folder's lock."""
    shutil.rmtree(folder, ignore_errors=True)


def _unfinished_folders(root: Path) -> dict[str, Path]:
    found = {one.name.removeprefix(_UNFINISHED): one for one in root.glob(f"{_UNFINISHED}*")}
    return {name: found[name] for name in sorted(found) if _STORE_NAME.fullmatch(name)}


def _size_bytes(folder: Path) -> int:
    total = 0
    with suppress(FileNotFoundError):  # another process may be finishing it
        for path in folder.rglob("*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size if path.is_file() else 0
    return total


def unfinished(root: Path) -> list[Unfinished]:
    found = []
    for name, folder in _unfinished_folders(root).items():
        journal = read_journal(folder)
        share_done = journal.written_bytes / journal.total_bytes if journal else 0
        model = journal.model if journal else None
        found.append(Unfinished(name, model, _size_bytes(folder), share_done))
    return found


def delete_unfinished(root: Path, store: Unfinished) -> None:
    folder = root / f"{_UNFINISHED}{store.store}"
    try:
        with suppress(FileNotFoundError), locked(folder, wait=False):
            shutil.rmtree(folder)
    except BlockingIOError:
        raise InputError(f"{store.name} is being packed; stop that command first") from None


def entries(root: Path) -> list[Entry]:
    found = []
    for folder in sorted(root.iterdir()) if root.is_dir() else ():
        if folder.is_dir() and _STORE_NAME.fullmatch(folder.name):
            try:
                model = Manifest.read(folder).model
            except InputError:
                model = None
            found.append(Entry(folder.name, model, _size_bytes(folder)))
    return found


@contextmanager
def _removing(folder: Path) -> Iterator[None]:
    # Renaming first leaves no half of a store, and needs no free space.
    removed = folder.with_name(f"{_PARTIAL}-{folder.name}")
    shutil.rmtree(removed, ignore_errors=True)
    folder.rename(removed)
    yield
    shutil.rmtree(cache_folder() / "private" / folder.name, ignore_errors=True)  # its profiles
    with suppress(FileNotFoundError):  # another process is finishing it
        shutil.rmtree(removed)


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some file systems cannot
        os.fsync(descriptor)
    os.close(descriptor)


def install(partial: Path, folder: Path) -> None:
    """Puts a whole store in place. An older one is deleted, with all measured on it."""
    _sync_names(partial)
    with _removing(folder) if folder.exists() else nullcontext():
        partial.rename(folder)
        _sync_names(folder.parent)


def delete(root: Path, name: str) -> None:
    with _removing(root / name):
        pass
