"""Makes the small store that lets the engine read a model's own files where they lie.

It says where each matrix is, and holds only the tokenizer and the tensors that need converting.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from pinfer_tune.hooks import registry
from pinfer_tune.model.blocks import PANEL, panel_bytes
from pinfer_tune.model.checkpoint import Description, InPlaceWeights, lies_in_place
from pinfer_tune.model.file_matrix import FileMatrix
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.weight_types import Quant
from pinfer_tune.store import catalog
from pinfer_tune.store.checksums import page_checksums
from pinfer_tune.store.conversion import Packer
from pinfer_tune.store.layout import PLAIN_TYPES, Packing, Tensor
from pinfer_tune.store.store import (
    CHECKSUMS,
    MANIFEST,
    SCHEMA_VERSION,
    TENSORS,
    Conversion,
    InPlace,
    Manifest,
    Store,
    in_place_name,
)
from pinfer_tune.store.writing import has_text_of, in_whole_pages, packed_as, write_small_files
from pinfer_tune.system.atomic import atomic_file, writing_to
from pinfer_tune.system.errors import DamagedStoreError, InputError
from pinfer_tune.system.files import read_json


def _experts(packing: Packing, weights: InPlaceWeights) -> Iterator[tuple[str, FileMatrix]]:
    for layer, layout in enumerate(packing.layouts):
        for part, quant in zip(packing.expert_shapes(layer), layout.quants, strict=True):
            names = (f"{layer}.{expert}.{part}" for expert in range(layout.experts))
            first, *others = (weights.locate(name, quant) for name in names)
            assert first
            assert first.is_in_order
            stride = others[0].offset - first.offset if others and others[0] else 0
            for expert, other in enumerate(others, 1):
                assert other == replace(first, offset=first.offset + expert * stride)
            yield f"{layer}.{part}", replace(first, expert_stride=stride)


def _other_matrices(packing: Packing, weights: InPlaceWeights) -> Iterator[tuple[str, FileMatrix]]:
    for name, tensor in packing.tensors.items():
        if tensor.kind in PLAIN_TYPES:
            continue
        quant = cast(Quant, tensor.kind)
        found = {source: weights.locate(source, quant) for source in packing.sources(name)}
        # A table's rows are used as they are read, and so they cannot be padded.
        row_bytes = panel_bytes(quant, tensor.cols) // PANEL if name.endswith(TABLE) else None
        if all(one and row_bytes in (None, one.row_bytes) for one in found.values()):
            yield from cast(dict[str, FileMatrix], found).items()


def _manifest(description: Description, weights: InPlaceWeights, packing: Packing) -> Manifest:
    matrices = dict([*_experts(packing, weights), *_other_matrices(packing, weights)])
    return Manifest(
        SCHEMA_VERSION, description.name, weights.fingerprint(), packing.quant, packing.record,
        packing.model, description.text, packing.tensors, packing.order, packing.own_quants,
        in_place=InPlace(tuple(weights.file_states()), matrices),
    )  # fmt: skip


def _converted_share(manifest: Manifest) -> float:
    def weights(tensors: dict[str, Tensor]) -> int:
        return sum(one.rows * one.cols for one in tensors.values() if one.kind not in PLAIN_TYPES)

    in_records = sum(x.neurons * x.hidden * len(x.quants) for x in manifest.packing.layouts)
    return weights(manifest.stored_tensors) / (weights(manifest.tensors) + in_records)


def _write(
    folder: Path, manifest: Manifest, weights: InPlaceWeights, tokenizer: Path | None
) -> None:
    """File by file, so that the profiles in the folder stay. The manifest comes last."""
    packer = Packer(manifest.packing, weights)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with catalog.locked(folder):
        with atomic_file(folder / TENSORS) as file, atomic_file(folder / CHECKSUMS) as table:
            for name, tensor in manifest.stored_tensors.items():
                for slab in in_whole_pages(packer.tensor(name, tensor)):
                    file.write(slab)
                    table.write(page_checksums(slab))
        for state in weights.file_states():
            state.check()
        share = _converted_share(manifest)
        conversion = Conversion(share, packer.conversion().error if share else 0)
        write_small_files(folder, replace(manifest, conversion=conversion), tokenizer)


def ensure_in_place(
    root: Path, description: Description, weights: InPlaceWeights, packing: Packing
) -> Store:
    """The store for these files under `root`. It is made again after any change to them."""
    manifest = _manifest(description, weights, packing)
    folder = root / in_place_name(description.name, manifest.weights)
    with suppress(DamagedStoreError):
        found = Store.open(folder)
        is_current = found.manifest.in_place == manifest.in_place
        if is_current and packed_as(found.manifest, packing) and has_text_of(found, description):
            return found
    try:
        _write(folder, manifest, weights, description.tokenizer)
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise InputError(f"{error}; choose another folder with --store-dir") from error
        raise
    return Store.open(folder)


def repair_in_place(damage: DamagedStoreError, model: str | None) -> None:
    """Writes a damaged store again, if its model still has the same weights."""
    folder = damage.folder
    model = model or str(read_json(folder / MANIFEST).get("model"))
    reader = registry.reader(model)
    description = reader.describe(model)
    weights = reader.weights(description)
    if not lies_in_place(weights) or (
        folder.name != in_place_name(description.name, weights.fingerprint())
    ):
        raise InputError(f"its model, {model}, now has other weights or settings")
    own_quants = description.own_quants
    packing = Packing(description.architecture, "own", "tile", own_quants=own_quants, in_place=True)
    _write(folder, _manifest(description, weights, packing), weights, description.tokenizer)
