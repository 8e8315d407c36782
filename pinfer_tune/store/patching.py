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
from pinfer_tune.store.direct import PIECE_BYTES, SYNC_EVERY_BYTES, DirectReader, DrainingWriter
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.neuron_order import NeuronOrder
from pinfer_tune.store.store import RECORDS, TENSORS, Manifest, Store
from pinfer_tune.store.writing import in_whole_pages
from pinfer_tune.system import native
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.native import PAGE, lib
from pinfer_tune.system.progress import Reporter, Update

RangeFilter = Callable[[str, int, int], bool]  # takes a file's name, an offset and a size


@dataclass(frozen=True)
class Part:
    """Bytes that belong at a place in one of the files."""

    file: str
    offset: int
    data: bytes


def damaged_ranges(store: Store) -> RangeFilter | None:
    """Returns a test of whether a range is damaged, or None if all of the store is sound."""
    pages, damaged = native.allocate(np.uint8, PIECE_BYTES), dict[str, list[bool]]()
    for name, size in store.manifest.file_bytes.items():
        file = store.file(name)
        starts = range(0, size, PIECE_BYTES)
        damaged[name] = [not file.is_sound(at, min(PIECE_BYTES, size - at), pages) for at in starts]

    def overlaps(name: str, offset: int, size: int) -> bool:
        return any(damaged[name][offset // PIECE_BYTES : (offset + size - 1) // PIECE_BYTES + 1])

    return overlaps if any(map(any, damaged.values())) else None


def write_checksums(folder: Path, manifest: Manifest, table: Path, reporter: Reporter) -> None:
    """Writes the checksums of the store's large files as they are now."""
    sizes, done = manifest.file_bytes, 0
    with reporter.task("Writing checksums") as update, atomic_file(table) as table_file:
        for name, size in sizes.items():
            for piece in DirectReader(folder / name).pieces(size):
                table_file.write(page_checksums(piece))
                done += len(piece)
                update(done / sum(sizes.values()))


def _consecutive_parts(file: str, offset: int, slabs: Iterable[bytes]) -> Iterator[Part]:
    for slab in slabs:
        yield Part(file, offset, slab)
        offset += len(slab)


def _reordered_parts(
    offset: int, slabs: Iterable[bytes], ids: NDArray[np.int32], record_bytes: int
) -> Iterator[Part]:
    """Sends each of an expert's records to its place in a reordered store."""
    places = iter(np.argsort(ids).tolist())
    for slab in slabs:
        for at in range(0, len(slab), record_bytes):
            yield Part(RECORDS, offset + next(places) * record_bytes, slab[at : at + record_bytes])


def packed_parts(
    packer: Packer, packing: Packing, order: NeuronOrder, wanted: RangeFilter = lambda *_: True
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
                    yield from _reordered_parts(offset, slabs, ids, layout.record_bytes)
                else:
                    yield from _consecutive_parts(RECORDS, offset, slabs)
            offset += size
    yield Part(RECORDS, offset, bytes(-offset % PAGE))
    for name, tensor in tensors.items():
        content = [order.to_bytes()] if name == "order" else packer.tensor(name, tensor)
        yield from _consecutive_parts(TENSORS, tensor.offset, in_whole_pages(content))


def differing_parts(
    folder: Path, manifest: Manifest, parts: Iterable[Part], update: Update
) -> Iterator[Part]:
    """The parts that the files do not hold, or that cannot be read."""
    total_bytes, done, dropped = sum(manifest.file_bytes.values()), 0, -SYNC_EVERY_BYTES
    with (folder / RECORDS).open("rb") as records, (folder / TENSORS).open("rb") as tensors:
        descriptors = {RECORDS: records.fileno(), TENSORS: tensors.fileno()}
        for part in parts:
            # This keeps the page cache small, and at the start it makes the disk itself answer.
            if done - dropped >= SYNC_EVERY_BYTES:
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
        files = {RECORDS: records, TENSORS: tensors}
        writers = {name: DrainingWriter(file) for name, file in files.items()}
        for part in differing_parts(folder, manifest, parts, update):
            files[part.file].seek(part.offset)
            writers[part.file].write(part.data)
        for name, file in files.items():
            file.truncate(manifest.file_bytes[name])
            writers[name].drain()
