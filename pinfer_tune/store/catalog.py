"""The folder of stores: listing them, and adding or removing one in a single step."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.store.store import Manifest
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.memo import cache_folder

# Users may point --store-dir at a folder that holds other things, which are never touched.
_STORE_NAME = re.compile(r"[0-9a-f]{16}-\w+-(tile|neuron)(-frequency)?")
_PARTIAL = ".pinfer-tune-partial"


@dataclass(frozen=True)
class Entry:
    name: str
    model: str | None  # None when the store cannot be opened
    size_bytes: int


def root_of(store_dir: Path | None) -> Path:
    return user_path(store_dir) if store_dir else cache_folder() / "stores"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def finish_deletions(root: Path) -> None:
    """Frees the space of stores whose deletion was cut off."""
    for folder in root.glob(f"{_PARTIAL}-*"):
        if _STORE_NAME.fullmatch(folder.name.removeprefix(f"{_PARTIAL}-")):
            shutil.rmtree(folder, ignore_errors=True)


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


def entries(root: Path) -> list[Entry]:
    found = []
    for folder in sorted(root.iterdir()) if root.is_dir() else ():
        if folder.is_dir() and _STORE_NAME.fullmatch(folder.name):
            try:
                model = Manifest.read(folder).model
            except InputError:
                model = None
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            found.append(Entry(folder.name, model, size))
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


def install(partial: Path, folder: Path) -> None:
    """Puts a whole store in place. An older one is deleted, with all measured on it."""
    with _removing(folder) if folder.exists() else nullcontext():
        partial.rename(folder)


def delete(root: Path, name: str) -> None:
    with _removing(root / name):
        pass
