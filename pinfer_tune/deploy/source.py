"""Notices, without reading them, that the files behind a store may have changed."""

import inspect
from pathlib import Path

from pinfer_tune.hooks import registry
from pinfer_tune.store.store import MANIFEST
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import remember, remembered


def local_files(model: str) -> list[Path]:
    """The files that the model is read from, if all of its weights are on this machine."""
    try:
        reader = registry.reader(model)
    except InputError:
        return []
    return reader.local_files(model) if hasattr(reader, "local_files") else []


def _state(model: str, files: list[Path], store_folder: Path) -> object:
    """The reader's code counts too, since a later release may read the same files better."""
    code = Path(inspect.getfile(type(registry.reader(model)))).parent.glob("*.py")
    stats = {str(path): path.stat() for path in (*files, *code, store_folder / MANIFEST)}
    stamps = {path: (one.st_size, one.st_mtime_ns, one.st_ctime_ns) for path, one in stats.items()}
    return "store matches", model, stamps


def note_match(model: str, store_folder: Path) -> None:
    """The store was just packed from the model, or compared with it."""
    if files := local_files(model):
        remember(_state(model, files, store_folder), "yes")


def may_differ(model: str, store_folder: Path) -> bool:
    """Whether the model is at hand, and was not compared with this store as the two now are."""
    files = local_files(model)
    return bool(files) and remembered(_state(model, files, store_folder), lambda: "no") != "yes"
