"""Copies a store of neuron records with each expert's busiest neurons first."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pinfer_tune.store.neuron_order import Counts, NeuronOrder
from pinfer_tune.store.store import RECORDS, TENSORS, Store
from pinfer_tune.store.writing import Contents, write_store
from pinfer_tune.system import native
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB

_PIECE_BYTES = 4 * MIB
_EXPERT_BYTES = 32 * MIB  # a larger one is read a record at a time, so that memory stays flat


def _records(store: Store, order: NeuronOrder) -> Iterator[bytes]:
    file, start = store.file(RECORDS), 0
    largest = max(layout.record_bytes for layout in order.layouts)
    pages = native.allocate(np.uint8, max(_EXPERT_BYTES, largest) + 2 * PAGE)
    for layout, experts in zip(order.layouts, order.ids or (), strict=True):
        size = layout.record_bytes
        for ids in experts:
            parts = np.array_split(ids, -(-len(ids) * size // _PIECE_BYTES))
            if len(ids) * size <= _EXPERT_BYTES:
                records = file.read(start, len(ids) * size, pages).reshape(-1, size)
                yield from (records[part].tobytes() for part in parts)
            else:
                for part in parts:
                    places = (start + neuron * size for neuron in part.tolist())
                    yield b"".join(file.read(at, size, pages).tobytes() for at in places)
            start += len(ids) * size


def by_frequency(store: Store, counts: Counts, reporter: Reporter) -> Store:
    """No value changes, since records are only moved."""
    order = NeuronOrder.busiest_first(store.packing.layouts, counts)
    tensors = replace(store.packing, order="frequency").tensors
    manifest = replace(store.manifest, order="frequency", tensors=tensors)
    copied = store.file(TENSORS).pieces(store.manifest.file_bytes[TENSORS])
    contents: Contents = {
        RECORDS: [_records(store, order)],
        TENSORS: [(piece.tobytes() for piece in copied), [order.to_bytes()]],
    }
    root = store.folder.parent
    ordered = write_store(root, manifest, contents, store.tokenizer, "Ordering neurons", reporter)
    return replace(ordered, repair=store.repair)
