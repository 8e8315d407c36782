"""Gives the store of a model: the one that is there, brought up to date, or a new one."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pinfer_tune.errors import DamagedStoreError, InputError
from pinfer_tune.model import catalog, restore
from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.model.origin import Origin, origin_at
from pinfer_tune.model.packer import Packer
from pinfer_tune.model.packing import Packing
from pinfer_tune.model.store import RECORDS, TENSORS, Manifest, Store, sha256, store_name
from pinfer_tune.model.writing import packed_as, write_small_files, write_store
from pinfer_tune.progress import Reporter


def _model_name(manifest: Manifest, name: str) -> str:
    """A store follows a model that has moved, so that it can still be repaired."""
    if manifest.model != name:
        with suppress(InputError):
            origin_at(manifest.model, manifest.weights)
            return manifest.model
    return name


def _with_current_text(store: Store, description: Description, reporter: Reporter) -> Store:
    manifest = store.manifest
    name = _model_name(manifest, description.name)
    same_tokenizer = sha256(store.tokenizer) == sha256(description.tokenizer)
    same_text = same_tokenizer and manifest.text == description.text
    if same_text and name == manifest.model:
        return store
    if not (manifest.integrity and catalog.is_writable(store.folder)):
        if not same_text:
            reporter.note(
                f"Warning: {store.folder} cannot be written, so it keeps an older reading of the "
                "tokenizer and chat template; choose another folder with --store-dir."
            )
        return store
    with catalog.locked(store.folder):
        manifest = replace(manifest, model=name, text=description.text)
        write_small_files(store.folder, manifest, description.tokenizer)
        return Store.open(store.folder)


def refreshed(
    root: Path, description: Description, weights: Weights, packing: Packing, reporter: Reporter
) -> Store | None:
    """The existing store, repaired, upgraded and given the text config that the reader has now.

    None if there is none, or if it has another architecture or other tensor types than `packing`.
    """
    folder = root / store_name(weights.identity, packing.quant, packing.record, packing.order)
    if not folder.exists():
        return None
    with suppress(DamagedStoreError):
        if not packed_as(Manifest.read(folder), packing):
            return None
    origin = Origin(description, weights)
    try:
        store = Store.open(folder)
    except DamagedStoreError as damage:
        restore.repair_from(origin, damage, reporter)
    else:
        restore.upgrade_from(origin, store, reporter)
    return _with_current_text(Store.open(folder), description, reporter)


def ensure_store(
    root: Path, description: Description, weights: Weights, packing: Packing, reporter: Reporter
) -> Store:
    """The store for these weights under `root`, which is packed if it is missing or outdated."""
    if store := refreshed(root, description, weights, packing, reporter):
        return store
    manifest, packer = Origin(description, weights).manifest(packing), Packer(packing, weights)
    # Records come first, because packing them yields the norms of down's columns.
    contents = {
        RECORDS: [packer.records()],
        TENSORS: [packer.tensor(name, tensor) for name, tensor in packing.tensors.items()],
    }

    def finished() -> Manifest:
        conversion = packer.conversion()
        if conversion.notable:
            reporter.note(conversion.sentence)
        return replace(manifest, conversion=conversion)

    label = "Packing" if packing.quant == "own" else f"Packing at {packing.quant}"
    return write_store(root, manifest, contents, description.tokenizer, label, reporter, finished)
