"""Reads tensors that lie on the hub, through a scratch file of a fixed size.

Each tensor is cut into chunks. One is fetched when it is about to be read, and takes the slot of
the chunk that was used longest ago. The file has no name, so it goes with the process.
"""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from weakref import finalize

import numpy as np
from pinfer_tune.plugins.huggingface.listing import Listing
from pinfer_tune.plugins.huggingface.transfer import read_range

from pinfer_tune.model.tensor_files import StoredTensor, read_rows
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import KIB, MIB

_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 16 * KIB, 8 * MIB
_LEAST_CHUNKS = 512  # so that the scratch file of a small model is small too
_SPARE_SLOTS = 48  # for what the packer's threads are reading, and for what is fetched ahead
_CHUNKS_AHEAD, _CONNECTIONS = 3, 8
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class _Chunk:
    tensor: StoredTensor
    start: int  # in the tensor's file
    stop: int


@dataclass
class _Slot:
    offset: int
    fetched: Future[None] = field(default_factory=Future)
    users: int = 1  # the fetch, and then each read


def _next_experts(tensors: Iterable[StoredTensor]) -> dict[StoredTensor, StoredTensor]:
    """The same matrix of the next expert, which the packer reads next. Files have another order."""
    alike: dict[str, list[tuple[list[int], StoredTensor]]] = {}
    for tensor in tensors:
        if len(numbers := [int(n) for n in _NUMBER.findall(tensor.name)]) == 2:  # layer, expert
            alike.setdefault(_NUMBER.sub("", tensor.name), []).append((numbers, tensor))
    ordered = (sorted(group, key=lambda one: one[0]) for group in alike.values())
    return {one[1]: after[1] for group in ordered for one, after in pairwise(group)}


class Chunks:
    """`matrix_bytes` is the size of the largest matrix that is read a few columns at a time.

    Each such read passes over all of it, so it has to stay, beside the next one.
    """

    def __init__(
        self, listing: Listing, tensors: list[StoredTensor], matrix_bytes: int, folder: Path
    ) -> None:
        total_bytes = sum(tensor.size_bytes for tensor in tensors)
        size = min(max(total_bytes // _LEAST_CHUNKS, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)
        self._listing, self._folder, self._chunk_bytes = listing, folder, size
        self._slot_count = _SPARE_SLOTS + 2 * -(-matrix_bytes // size)
        self.scratch_bytes = min(self._slot_count * size, total_bytes)
        self._next_experts = _next_experts(tensors)
        self._slots: OrderedDict[_Chunk, _Slot] = OrderedDict()  # the most recently used last
        self._changed, self._connections = threading.Condition(), threading.Semaphore(_CONNECTIONS)
        self._file: IO[bytes] | None = None

    def read(self, tensor: StoredTensor, start: int, stride: int, data: Bytes) -> None:
        """As `read_rows`, from the tensor's file on the hub."""
        row, width = 0, data.shape[1]
        while row < len(data) and width:
            at = start + row * stride
            if not tensor.offset <= at <= tensor.offset + tensor.size_bytes - width:
                raise InputError(f"{tensor.where} is smaller than its shape")
            chunk = self._chunk_at(tensor, at)
            if (inside := chunk.stop - at) < width:  # the chunk ends within this row
                self.read(tensor, at, stride, data[row : row + 1, :inside])
                self.read(tensor, chunk.stop, stride, data[row : row + 1, inside:])
                row += 1
                continue
            rows = data[row : row + (inside - width) // stride + 1]
            with self._held(chunk) as (descriptor, offset):
                read_rows(descriptor, offset + at - chunk.start, stride, rows)
            row += len(rows)

    def _chunk_at(self, tensor: StoredTensor, at: int) -> _Chunk:
        start = at - (at - tensor.offset) % self._chunk_bytes
        stop = min(start + self._chunk_bytes, tensor.offset + tensor.size_bytes)
        return _Chunk(tensor, start, stop)

    def _ahead_of(self, chunk: _Chunk) -> Iterator[_Chunk]:
        for _ in range(_CHUNKS_AHEAD):
            if chunk.stop < chunk.tensor.offset + chunk.tensor.size_bytes:
                chunk = self._chunk_at(chunk.tensor, chunk.stop)
            elif following := self._next_experts.get(chunk.tensor):
                chunk = self._chunk_at(following, following.offset)
            else:
                return
            yield chunk

    @contextmanager
    def _held(self, chunk: _Chunk) -> Iterator[tuple[int, int]]:
        """The scratch file's descriptor, and where the chunk lies in it."""
        with self._changed:
            descriptor = self._open()
            while not (slot := self._slot_for(chunk, descriptor)):
                self._changed.wait()
            slot.users += 1
            for later in self._ahead_of(chunk):
                self._slot_for(later, descriptor)
        try:
            slot.fetched.result()
            yield descriptor, slot.offset
        finally:
            self._release(slot)

    def _open(self) -> int:
        if not self._file:
            with _scratch_errors(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = TemporaryFile(dir=self._folder)  # noqa: SIM115 (it lasts as we do)
            finalize(self, self._file.close)
        return self._file.fileno()

    def _slot_for(self, chunk: _Chunk, descriptor: int) -> _Slot | None:
        """Starts the fetch if there has been none. None while every slot is in use."""
        if chunk in self._slots:
            self._slots.move_to_end(chunk)
            return self._slots[chunk]
        offset = len(self._slots) * self._chunk_bytes
        if len(self._slots) == self._slot_count:
            oldest = next((one for one, slot in self._slots.items() if not slot.users), None)
            if not oldest:
                return None
            offset = self._slots.pop(oldest).offset
        slot = self._slots[chunk] = _Slot(offset)
        # A daemon, so that Ctrl-C does not wait for the network.
        threading.Thread(target=self._fetch, args=(chunk, slot, descriptor), daemon=True).start()
        return slot

    def _fetch(self, chunk: _Chunk, slot: _Slot, descriptor: int) -> None:
        at, name = slot.offset, chunk.tensor.path.name
        try:
            with self._connections, _scratch_errors(self._folder):
                for piece in read_range(self._listing, name, chunk.start, chunk.stop, exact=True):
                    rest = memoryview(piece)
                    while rest:
                        written = os.pwrite(descriptor, rest, at)
                        at, rest = at + written, rest[written:]
        except Exception as error:  # it is raised where the chunk is read
            slot.fetched.set_exception(error)
        else:
            slot.fetched.set_result(None)
        self._release(slot)

    def _release(self, slot: _Slot) -> None:
        with self._changed:
            slot.users -= 1
            self._changed.notify_all()


@contextmanager
def _scratch_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot download into {folder}: {error.strerror}") from error


@dataclass(frozen=True)
class RemoteTensor(StoredTensor):
    """Its path is the one that its file would have, if it were downloaded."""

    chunks: Chunks
    listed: StoredTensor  # as its header has it, since a reader may give this one another shape

    def window(self, row_bytes: int, rows: range, part: range) -> Bytes:
        data = np.empty((len(rows), len(part)), np.uint8)
        start = self.offset + rows.start * row_bytes + part.start
        self.chunks.read(self.listed, start, row_bytes, data)
        return data
