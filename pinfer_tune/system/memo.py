"""A cache on disk for results that are slow to compute. Deleting it only costs time."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json

_unsaved: ContextVar[dict[str, str] | None] = ContextVar("unsaved", default=None)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("pinfer-tune")


def digest(*parts: object) -> str:
    """A short hash of data that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _path(key: object) -> Path:
    return cache_folder() / "memo" / f"{digest(key)}.json"


@contextmanager
def without_saving() -> Iterator[None]:
    """What is remembered inside this block is forgotten at its end."""
    token = _unsaved.set({})
    try:
        yield
    finally:
        _unsaved.reset(token)


def remember(key: object, value: str) -> str:
    if (unsaved := _unsaved.get()) is not None:
        unsaved[digest(key)] = value
        return value
    with suppress(InputError), atomic_file(_path(key)) as file:
        file.write(json.dumps({"value": value}).encode())
    return value


def recall(key: object) -> str | None:
    if (unsaved := _unsaved.get()) and digest(key) in unsaved:
        return unsaved[digest(key)]
    with suppress(InputError, KeyError):
        return str(read_json(_path(key))["value"])
    return None


def remembered(key: object, compute: Callable[[], str]) -> str:
    """The cached value for `key`, which is computed and saved if there is none."""
    value = recall(key)
    return remember(key, compute()) if value is None else value


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, which is computed again only after the file changes."""

    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    state = path.stat()
    where = os.fspath(path.resolve())
    return remembered(
        ("sha256", where, state.st_size, state.st_mtime_ns, state.st_ctime_ns), compute
    )


def weights_digest(model: str) -> str | None:
    """A short hash of the model's file, or None if the model is not a file."""
    is_file = os.path.isfile(model)  # noqa: PTH113 (Path's raises for long names)
    return file_digest(Path(model))[:16] if is_file else None
