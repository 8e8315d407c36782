"""Copies a store of neuron records with each expert's busiest neurons first."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.store.store import RECORDS, TENSORS, Store
from pinfer_tune.store.writing import Contents, write_store
from pinfer_tune.system import native
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB

_PIECE_BYTES = 4 * MIB
_EXPERT_BYTES = 32 * MIB  # a larger one is read a record at a time, so that memory stays flat


def busiest_first(counts: NDArray[np.uint32]) -> NDArray[np.int32]:
    """[layers, experts, neurons]: the original id of each stored neuron."""
    return np.argsort(-counts.astype(np.int64), axis=2, kind="stable").astype(np.int32)


def _records(store: Store, order: NDArray[np.int32]) -> Iterator[bytes]:
    file, start = store.file(RECORDS), 0
    pages = native.allocate(np.uint8, max(_EXPERT_BYTES, store.layout.record_bytes) + 2 * PAGE)
    for layout, experts in zip(store.packing.layouts, order, strict=True):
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


def _tensors(store: Store) -> Iterator[bytes]:
    file, size = store.file(TENSORS), store.manifest.file_bytes[TENSORS]
    pages = native.allocate(np.uint8, _PIECE_BYTES)
    for start in range(0, size, _PIECE_BYTES):
        yield file.read(start, min(_PIECE_BYTES, size - start), pages).tobytes()


def by_frequency(store: Store, counts: NDArray[np.uint32], reporter: Reporter) -> Store:
    """`counts` is [layers, experts, neurons]. No value changes, since records are only moved."""
    order = busiest_first(counts)
    tensors = replace(store.packing, order="frequency").tensors
    manifest = replace(store.manifest, order="frequency", tensors=tensors)
    contents: Contents = {
        RECORDS: [_records(store, order)],
        TENSORS: [_tensors(store), [order.tobytes()]],
    }
    return write_store(
        store.folder.parent, manifest, contents, store.tokenizer, "Ordering neurons", reporter
    )
