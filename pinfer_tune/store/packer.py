"""Gives the store of a model: the one that is there, brought up to date, or a new one."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.store import catalog, restore
from pinfer_tune.store.filling import pack_store
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.origin import Origin, origin_at
from pinfer_tune.store.repair import self_repairing
from pinfer_tune.store.store import (
    CHECKSUMS,
    Manifest,
    Store,
    small_files_folder,
    store_name,
)
from pinfer_tune.store.writing import as_stored, has_text_of, packed_as, write_small_files
from pinfer_tune.system.atomic import copy_file
from pinfer_tune.system.errors import DamagedStoreError, InputError
from pinfer_tune.system.progress import Reporter


def _model_name(manifest: Manifest, name: str) -> str:
    """A store follows a model that has moved, so that it can still be repaired."""
    if manifest.model != name:
        with suppress(InputError):
            origin_at(manifest.model, manifest.weights)
            return manifest.model
    return name


def _with_current_text(store: Store, description: Description) -> Store:
    folder, name = store.folder, _model_name(store.manifest, description.name)
    place = small_files_folder(folder)
    if has_text_of(store, description) and (name == store.manifest.model or place != folder):
        return store
    manifest = replace(store.manifest, model=name, text=description.text)
    with catalog.locked(folder):
        if store.checksums != place / CHECKSUMS:
            copy_file(store.checksums, place / CHECKSUMS)
        write_small_files(place, manifest, description.tokenizer)
        return Store.open(folder)


def updated_store(
    root: Path, description: Description, weights: Weights, packing: Packing, reporter: Reporter
) -> Store | None:
    """The existing store, repaired, upgraded and given the text config that the reader has now.

    None if there is none, or if it has another architecture or other tensor types than `packing`.
    """
    folder = root / store_name(weights.identity, packing.quant, packing.record, packing.order)
    if not folder.exists():
        return None
    with suppress(DamagedStoreError):
        stored = Manifest.read(folder).packing
        if not packed_as(Manifest.read(folder), as_stored(folder, packing)):
            if stored != packing and stored.widened == packing:  # configs were tuned on it
                raise InputError(
                    f"this backend needs wider weight types than the store {folder} has; "
                    "give it a store of its own, with --store-dir"
                )
            return None
    origin = Origin(description, weights)
    try:
        store = Store.open(folder)
    except DamagedStoreError as damage:
        restore.repair_from(origin, damage, reporter)
    else:  # a comparison with all of the model is not worth a download
        restore.upgrade_from(None if origin.is_streamed else origin, store, reporter)
    return self_repairing(_with_current_text(Store.open(folder), description))


def ensure_store(
    root: Path,
    description: Description,
    weights: Weights,
    packing: Packing,
    reporter: Reporter,
    memory_bytes: int | None = None,
) -> Store:
    """The store for these weights under `root`, which is packed if it is missing or outdated.

    Packing uses as many cores as `memory_bytes` has room for.
    """
    if store := updated_store(root, description, weights, packing, reporter):
        return store
    origin = Origin(description, weights)
    return self_repairing(pack_store(root, origin, packing, reporter, memory_bytes))
