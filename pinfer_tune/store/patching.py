"""Compares a store's large files with what the packer makes now, and rewrites what differs."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.store.checksums import page_checksums
from pinfer_tune.store.conversion import Packer
from pinfer_tune.store.direct import DirectReader
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.neuron_order import NeuronOrder
from pinfer_tune.store.store import RECORDS, TENSORS, Manifest, Store
from pinfer_tune.store.writing import in_whole_pages
from pinfer_tune.system import native
from pinfer_tune.system.files import atomic_file
from pinfer_tune.system.native import PAGE, lib
from pinfer_tune.system.progress import Update
from pinfer_tune.system.units import MIB

_PIECE_BYTES = 1 * MIB
_SYNC_EVERY_BYTES = 128 * MIB

Wanted = Callable[[str, int, int], bool]  # of a file's name, an offset and a size


@dataclass(frozen=True)
class Part:
    """Bytes that belong at a place in one of the files."""

    file: str
    offset: int
    data: bytes


def _pieces(file_bytes: int) -> Iterator[tuple[int, int]]:
    return ((at, min(_PIECE_BYTES, file_bytes - at)) for at in range(0, file_bytes, _PIECE_BYTES))


def damaged_ranges(store: Store) -> Wanted | None:
    """Reads the whole store. None if it matches its checksums."""
    pages, damaged = native.allocate(np.uint8, _PIECE_BYTES), dict[str, list[bool]]()
    for name, size in store.manifest.file_bytes.items():
        file = store.file(name)
        damaged[name] = [not file.is_sound(*piece, pages) for piece in _pieces(size)]

    def overlaps(name: str, offset: int, size: int) -> bool:
        return any(damaged[name][offset // _PIECE_BYTES : (offset + size - 1) // _PIECE_BYTES + 1])

    return overlaps if any(map(any, damaged.values())) else None


def write_checksums(folder: Path, manifest: Manifest, table: Path, update: Update) -> None:
    """Of the files as they are."""
    pages, sizes, done = native.allocate(np.uint8, _PIECE_BYTES), manifest.file_bytes, 0
    with atomic_file(table) as table_file:
        for name, file_bytes in sizes.items():
            file = DirectReader(folder / name)
            for offset, size in _pieces(file_bytes):
                table_file.write(page_checksums(file.read(offset, size, pages)))
                done += size
                update(done / sum(sizes.values()))


def _in_sequence(file: str, offset: int, slabs: Iterable[bytes]) -> Iterator[Part]:
    for slab in slabs:
        yield Part(file, offset, slab)
        offset += len(slab)


def _in_order(
    offset: int, slabs: Iterable[bytes], ids: NDArray[np.int32], record_bytes: int
) -> Iterator[Part]:
    """Sends each of an expert's records to its place in a reordered store."""
    places = iter(np.argsort(ids).tolist())
    for slab in slabs:
        for at in range(0, len(slab), record_bytes):
            yield Part(RECORDS, offset + next(places) * record_bytes, slab[at : at + record_bytes])


def packed_parts(
    packer: Packer, packing: Packing, order: NeuronOrder, wanted: Wanted = lambda *_: True
) -> Iterator[Part]:
    """Packs each expert and each tensor that lies in a wanted range."""
    tensors = {
        name: tensor
        for name, tensor in packing.tensors.items()
        if wanted(TENSORS, tensor.offset, tensor.paged_bytes)
    }
    offset = 0
    for layer, layout in enumerate(packing.layouts):
        size = layout.bytes_of(layout.expert_neurons)
        for expert in range(layout.experts):
            if f"{layer}.down_norms" in tensors or wanted(RECORDS, offset, size):
                slabs = packer.expert(layer, expert)
                if order.ids:
                    ids = order.ids[layer][expert]
                    yield from _in_order(offset, slabs, ids, layout.record_bytes)
                else:
                    yield from _in_sequence(RECORDS, offset, slabs)
            offset += size
    yield Part(RECORDS, offset, bytes(-offset % PAGE))
    for name, tensor in tensors.items():
        content = [order.to_bytes()] if name == "order" else packer.tensor(name, tensor)
        yield from _in_sequence(TENSORS, tensor.offset, in_whole_pages(content))


def differing(
    folder: Path, manifest: Manifest, parts: Iterable[Part], update: Update
) -> Iterator[Part]:
    """The parts that the files do not hold, or that cannot be read."""
    total_bytes, done, dropped = sum(manifest.file_bytes.values()), 0, -_SYNC_EVERY_BYTES
    with (folder / RECORDS).open("rb") as records, (folder / TENSORS).open("rb") as tensors:
        descriptors = {RECORDS: records.fileno(), TENSORS: tensors.fileno()}
        for part in parts:
            # This keeps the page cache small, and at the start it makes the disk itself answer.
            if done - dropped >= _SYNC_EVERY_BYTES:
                _drop_pages(descriptors.values())
                dropped = done
            stored = None
            with suppress(OSError):
                stored = os.pread(descriptors[part.file], len(part.data), part.offset)
            if stored != part.data:
                yield part
            done += len(part.data)
            update(done / total_bytes)
        _drop_pages(descriptors.values())


def _drop_pages(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        lib.pt_os_drop_pages(descriptor, 0, 0)  # 0 bytes: to the end


def patch(folder: Path, manifest: Manifest, parts: Iterable[Part], update: Update) -> None:
    """Writes in place, so it needs no room for a copy, and other processes can keep reading.

    If it is killed, whatever it has not yet rewritten still fails its checksum.
    """
    with (folder / RECORDS).open("r+b") as records, (folder / TENSORS).open("r+b") as tensors:
        files, unsynced = {RECORDS: records, TENSORS: tensors}, 0
        for part in differing(folder, manifest, parts, update):
            file = files[part.file]
            file.seek(part.offset)
            file.write(part.data)
            if (unsynced := unsynced + len(part.data)) >= _SYNC_EVERY_BYTES:
                os.fsync(file.fileno())
                unsynced = 0
        for name, file in files.items():
            file.truncate(manifest.file_bytes[name])
            os.fsync(file.fileno())
        _drop_pages(file.fileno() for file in files.values())
