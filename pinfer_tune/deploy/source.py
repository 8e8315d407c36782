"""The files behind a store: which weights they hold, and whether they may have changed."""

import inspect
from dataclasses import astuple
from functools import partial
from pathlib import Path

from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import Weights, is_known_as
from pinfer_tune.store.store import MANIFEST, Store
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import remember, remembered


def local_files(model: str) -> list[Path]:
    """The files that the model is read from, if all of its weights are on this machine."""
    try:
        reader = registry.reader(model)
    except InputError:
        return []
    return reader.local_files(model) if hasattr(reader, "local_files") else []


def _weights(model: str) -> Weights:
    reader = registry.reader(model)
    return reader.weights(reader.describe(model))


def _has_weights(model: str, identity: str) -> bool:
    return is_known_as(_weights(model), identity)


def has_weights(model: str, identity: str) -> bool:
    """Whether the model is at hand, and is the one that a config or a profile names so."""
    return bool(local_files(model)) and worker.call(partial(_has_weights, model, identity))


def _identity(model: str) -> str:
    return _weights(model).identity


def whole_identity(store: Store) -> str:
    """The same in either layout. In place, it takes one pass over the files, just once."""
    manifest = store.manifest
    if not manifest.in_place:
        return manifest.weights
    key = "identity", manifest.weights, [astuple(file) for file in manifest.in_place.files]
    return remembered(key, lambda: worker.call(partial(_identity, manifest.model)))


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
