"""The device memory that holds clusters. It is in pieces, so that some can be given back."""

from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from pinfer_tune.backends.gpu.device import POOL_BUFFERS, Device, Event, Pool, allocate, groups_for

from pinfer_tune.model.weight_types import Bytes


def _piece_sizes(fixed: int, most: int, largest: int) -> list[int]:
    """In slots. The last pieces are as small as they can be, since resizing one empties it."""
    sizes = [min(largest, fixed - start) for start in range(0, fixed, largest)][:POOL_BUFFERS]
    if (pieces := POOL_BUFFERS - len(sizes)) and most > fixed:
        sizes += [min(groups_for(most - fixed, pieces), largest)] * pieces
    return sizes


class GpuSlots:
    def __init__(self, device: Device, pool: Pool, slot_bytes: int, fixed: int, most: int) -> None:
        self._device, self._stream, self._pool = device, device.stream(), pool
        self._slot_bytes = slot_bytes
        self._sizes = _piece_sizes(fixed, most, max(device.largest_buffer // slot_bytes, 1))
        self._places: list[tuple[int, int]] = []  # each slot's buffer and offset
        self.addresses = np.array([-1])  # by slot; the last is for slot -1

    @property
    def count(self) -> int:
        return len(self._places)

    def resize(self, count: int) -> int:
        self._stream.finish()
        starts, buffers = accumulate(self._sizes, initial=0), self._pool.buffers
        pairs = zip(starts, self._sizes, strict=False)
        wanted = [min(size, count - start) for start, size in pairs if start < count]
        held = [buffer.size // self._slot_bytes for buffer in buffers]
        same = 0
        while same < min(len(held), len(wanted)) and held[same] == wanted[same]:
            same += 1
        del buffers[same:]
        try:
            for slots in wanted[same:]:
                if self._add_piece(slots) < slots:
                    break
        finally:
            self._list_slots()
        return sum(held[:same])

    def _add_piece(self, slots: int) -> int:
        while slots:
            with suppress(MemoryError):
                self._pool.buffers.append(allocate(self._device, slots * self._slot_bytes))
                break
            slots = slots * 7 // 8
        return slots

    def _list_slots(self) -> None:
        pool, step = self._pool, self._slot_bytes
        pieces = enumerate(pool.buffers)
        self._places = [(i, offset) for i, one in pieces for offset in range(0, one.size, step)]
        addresses = [self._device.address(pool, index) + offset for index, offset in self._places]
        self.addresses = np.array([*addresses, -1])

    def lock(self, memory: Bytes) -> object:
        with suppress(MemoryError):  # copies from it are then slower
            return self._device.lock(memory)
        return None

    def upload(self, slot: int, records: Bytes) -> None:
        index, offset = self._places[slot]
        self._stream.upload(self._pool.buffers[index], records, offset)

    def mark(self) -> Event:
        return self._stream.mark()

    def hold_until(self, computed: Any) -> None:
        self._stream.follow(computed)
