"""Makes an existing store hold its model's bytes: after damage, or to upgrade version 1."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from pinfer_tune.store import catalog, patching, writing
from pinfer_tune.store.checksums import page_checksums, table_bytes
from pinfer_tune.store.conversion import Packer
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.neuron_order import NeuronOrder, by_layer
from pinfer_tune.store.origin import Origin, find_origin
from pinfer_tune.store.store import (
    CHECKSUMS,
    RECORDS,
    TENSORS,
    Manifest,
    Store,
    is_writable,
    name_parts,
    overlay_of,
)
from pinfer_tune.system.errors import DamagedStoreError, InputError
from pinfer_tune.system.files import validate
from pinfer_tune.system.progress import Reporter

# A repair is rare, can be long, and may mean a failing disk, so it is never silent.
_NEVER_SILENT = Reporter(enabled=True)
_READ_ONLY = "it cannot be written; pack the model in another folder, with --store-dir"


def _packing_by_name(folder: Path, origin: Origin) -> Packing:
    """Reads the packing from the folder's name, since its manifest may be damaged."""
    named, description = name_parts(folder), origin.description
    own_quants = description.own_quants if named["quant"] == "own" else {}
    fields = {"model": description.architecture, "own_quants": own_quants, **named}
    return writing.as_stored(folder, validate(Packing, fields))


def _profiled_orders(folder: Path, packing: Packing) -> Iterator[NeuronOrder]:
    """A store was ordered by the counts of one of the profiles in its folder."""
    shapes = [(ffn.experts, ffn.neurons) for ffn in packing.model.ffns]
    for path in sorted(folder.glob("profile-*.npz")):
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as arrays:
            yield NeuronOrder.busiest_first(packing.layouts, by_layer(arrays["counts"], shapes))


def _stored_order(folder: Path, manifest: Manifest) -> NeuronOrder | None:
    """The very order that the records were written in, if it can still be known."""
    packing = manifest.packing
    if packing.order == "original":
        return NeuronOrder(packing.layouts)
    tensor = manifest.tensors["order"]
    with suppress(OSError, ValueError):
        ids = np.fromfile(folder / TENSORS, "<i4", tensor.rows * tensor.cols, offset=tensor.offset)
        if (order := NeuronOrder.stored(packing.layouts, ids)).is_permutation():
            return order
    with suppress(OSError), (folder / CHECKSUMS).open("rb") as table:
        table.seek(table_bytes(manifest.file_bytes[RECORDS] + tensor.offset))
        expected = table.read()  # the order is the last tensor
        for order in _profiled_orders(folder, packing):
            if page_checksums(b"".join(writing.in_whole_pages([order.to_bytes()]))) == expected:
                return order
    return None


def _patch_damage(store: Store, origin: Origin, order: NeuronOrder, reporter: Reporter) -> bool:
    """Repacks what fails its checksums. False if it still fails, as the checksums may be wrong."""
    packer, damaged = Packer(store.packing, origin.weights), patching.damaged_ranges(store)
    parts = patching.packed_parts(packer, store.packing, order, damaged) if damaged else ()
    with reporter.task("Repairing") as update:
        patching.patch(store.folder, store.manifest, parts, update)  # also cuts overlong files
    return not (damaged and patching.damaged_ranges(store))


def _patch_all(
    folder: Path, manifest: Manifest, origin: Origin, order: NeuronOrder, reporter: Reporter
) -> None:
    packer = Packer(manifest.packing, origin.weights)
    parts = patching.packed_parts(packer, manifest.packing, order)
    with reporter.task("Comparing the store with its model") as update:
        patching.patch(folder, manifest, parts, update)
    patching.write_checksums(folder, manifest, folder / CHECKSUMS, reporter)
    manifest = replace(manifest, conversion=packer.conversion())
    writing.write_small_files(folder, manifest, origin.description.tokenizer)


def _create_large_files(folder: Path) -> None:
    for name in (RECORDS, TENSORS):
        (folder / name).open("ab").close()


def _pack_again(folder: Path, manifest: Manifest, origin: Origin, reporter: Reporter) -> None:
    packing, order = manifest.packing, NeuronOrder(manifest.packing.layouts)
    if packing.order != "original":  # any order gives the right answer, and a good one is faster
        even = [np.zeros((ffn.experts, ffn.neurons), np.uint32) for ffn in packing.model.ffns]
        unordered = NeuronOrder.busiest_first(packing.layouts, even)
        order = next(_profiled_orders(folder, packing), unordered)
    with catalog.staging(folder.parent) as partial:
        writing.check_space(folder.parent, sum(manifest.file_bytes.values()))
        _create_large_files(partial)
        _patch_all(partial, manifest, origin, order, reporter)
        catalog.install(partial, folder)


def _restore(folder: Path, origin: Origin, reporter: Reporter) -> None:
    """Patches the store, or packs it again. The caller must hold the folder's lock."""
    manifest, old = origin.manifest(_packing_by_name(folder, origin)), None
    with suppress(DamagedStoreError):
        old = Manifest.read(folder)
    order = _stored_order(folder, manifest)
    if (old and not writing.packed_as(old, manifest.packing)) or not order:
        _pack_again(folder, manifest, origin, reporter)
        return
    _create_large_files(folder)
    table = folder / CHECKSUMS
    has_table = table.is_file() and table.stat().st_size == manifest.checksum_bytes
    trusted = old and old.integrity and old.integrity.from_model and has_table
    if old and trusted and _patch_damage(Store(folder, old), origin, order, reporter):
        manifest = replace(manifest, conversion=old.conversion)
        writing.write_small_files(folder, manifest, origin.description.tokenizer)
    else:
        _patch_all(folder, manifest, origin, order, reporter)


def repair_from(origin: Origin, damage: DamagedStoreError, reporter: Reporter) -> None:
    folder = damage.folder
    if not is_writable(folder):
        raise DamagedStoreError(folder, damage.cause, _READ_ONLY)
    how = ", whose weights are fetched again where they are needed" if origin.is_streamed else ""
    reporter.note(f"Warning: {damage}; repairing it from {origin.description.name}{how}.")
    try:
        with catalog.locked(folder):
            _restore(folder, origin, reporter)
    except OSError as error:
        raise DamagedStoreError(folder, damage.cause, error.strerror or str(error)) from error
    except InputError as error:
        if isinstance(error, DamagedStoreError) or not origin.is_streamed:
            raise
        raise DamagedStoreError(folder, damage.cause, str(error)) from error


def repair(damage: DamagedStoreError, model: str | None) -> None:
    folder = damage.folder
    try:
        origin = find_origin(folder, model, may_fetch=True)
    except InputError as error:
        command = ["pinfer-tune", "cache", "--store-dir", str(folder.parent), "--delete"]
        advice = (
            f"{error}; put the model back and run this again, or give the store up with "
            f"`{shlex.join([*command, folder.name])}`"
        )
        raise DamagedStoreError(folder, damage.cause, advice) from error
    repair_from(origin, damage, _NEVER_SILENT)


def _check_against_model(store: Store, origin: Origin, reporter: Reporter) -> None:
    """Raises if a read-only store differs from its model, so that no damage is checksummed."""
    folder, packing = store.folder, store.packing
    if not writing.packed_as(store.manifest, _packing_by_name(folder, origin)):
        raise DamagedStoreError(folder, "its architecture is not its model's", _READ_ONLY)
    if not (order := _stored_order(folder, store.manifest)):
        raise DamagedStoreError(folder, "its neuron order is lost", _READ_ONLY)
    # The norms are sums, whose last bits differ between machines. No logit depends on them.
    norms = {tensor.offset for name, tensor in packing.tensors.items() if "down_norms" in name}
    parts = patching.packed_parts(
        Packer(packing, origin.weights),
        packing,
        order,
        lambda file, offset, _: file == RECORDS or offset not in norms,
    )
    with reporter.task("Comparing the store with its model") as update:
        for part in patching.differing_parts(folder, store.manifest, parts, update):
            raise DamagedStoreError(folder, f"{part.file} differs from its model", _READ_ONLY)


def _upgrade_in_overlay(store: Store, origin: Origin | None, reporter: Reporter) -> None:
    manifest, tokenizer, overlay = store.manifest, store.tokenizer, overlay_of(store.folder)
    if origin:
        _check_against_model(store, origin, reporter)
        manifest = replace(manifest, text=origin.description.text)
        tokenizer = origin.description.tokenizer
    try:
        patching.write_checksums(store.folder, manifest, overlay / CHECKSUMS, reporter)
        writing.write_small_files(overlay, manifest, tokenizer, from_model=origin is not None)
    except InputError:
        # With nowhere to write, it opens as it is, unless its text config is known to be wrong.
        if origin and not writing.has_text_of(store, origin.description):
            raise


def upgrade_from(origin: Origin | None, store: Store, reporter: Reporter) -> None:
    """Gives checksums to a store that has none, or whose own were made without its model."""
    folder, integrity = store.folder, store.manifest.integrity
    if integrity and (integrity.from_model or not origin):
        return
    if not is_writable(folder):
        _upgrade_in_overlay(store, origin, reporter)
        return
    with catalog.locked(folder):
        if Manifest.read(folder).integrity != integrity:  # another process was first
            return
        if origin:
            _restore(folder, origin, reporter)
            return
        patching.write_checksums(folder, store.manifest, folder / CHECKSUMS, reporter)
        writing.write_small_files(folder, store.manifest, store.tokenizer, from_model=False)


def upgrade(folder: Path, model: str | None) -> None:
    origin = None
    with suppress(InputError):
        origin = find_origin(folder, model)
    upgrade_from(origin, Store.open(folder), _NEVER_SILENT)
