"""Copies a store of neuron records with each expert's busiest neurons first."""

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.store import RECORDS, TENSORS, Store
from pinfer_tune.model.writing import Contents, write_store
from pinfer_tune.native import lib
from pinfer_tune.progress import Reporter
from pinfer_tune.units import MIB

_PIECE_BYTES = 4 * MIB


def _records(store: Store, order: NDArray[np.int32]) -> Iterator[bytes]:
    with (store.folder / RECORDS).open("rb", buffering=0) as file:
        start = 0
        for layout, experts in zip(store.packing.layouts, order, strict=True):
            size = layout.record_bytes
            for ids in experts:
                for part in np.array_split(ids, -(-len(ids) * size // _PIECE_BYTES)):
                    places = (start + neuron * size for neuron in part.tolist())
                    yield b"".join(os.pread(file.fileno(), size, at) for at in places)
                start += len(ids) * size
                lib.pt_os_drop_pages(file.fileno(), 0, start)


def _tensors(store: Store) -> Iterator[bytes]:
    with (store.folder / TENSORS).open("rb", buffering=0) as file:
        while piece := file.read(_PIECE_BYTES):
            lib.pt_os_drop_pages(file.fileno(), 0, file.tell())
            yield piece


def by_frequency(store: Store, counts: NDArray[np.uint32], reporter: Reporter) -> Store:
    """`counts` is [layers, experts, neurons]. No value changes, since records are only moved."""
    order = np.argsort(-counts.astype(np.int64), axis=2, kind="stable").astype(np.int32)
    tensors = replace(store.packing, order="frequency").tensors
    manifest = replace(store.manifest, order="frequency", tensors=tensors)
    contents: Contents = {
        RECORDS: [_records(store, order)],
        TENSORS: [_tensors(store), [order.tobytes()]],
    }
    return write_store(
        store.folder.parent, manifest, contents, store.tokenizer, "Ordering neurons", reporter
    )
