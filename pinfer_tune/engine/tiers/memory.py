"""The device's slots and what is in them, and the host memory that they are filled from."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

import numpy as np

from pinfer_tune.engine.clusters import Ints
from pinfer_tune.engine.device_plan import LOADING_BYTES, DevicePlan
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import Residency
from pinfer_tune.engine.tiers.cache import DeviceCache
from pinfer_tune.hooks.backend import SLOTS
from pinfer_tune.hooks.device_host import DeviceDecoder
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.store.cluster_source import ClusterSource
from pinfer_tune.system.units import MIB

T = TypeVar("T")

_LOCKED_PIECE_BYTES = 256 * MIB  # of the host's cache, which may be resized
_WORTH_GROWING = 1.03  # growing empties some slots
_BACK_OFF = 8  # one such part of the cache is given up when the device is full


class DeviceMemory:
    """The slots are two waves, the hot set and the cache. The KV cache borrows from the last."""

    def __init__(
        self, decoder: DeviceDecoder, plan: DevicePlan, params: Params, hot: int, most_bytes: float
    ) -> None:
        """`most_bytes` is what others leave for the slots and the states."""
        self._plan, waves = plan, plan.passing_slots
        self._room_bytes = int(min(params.vram_size + plan.state_bytes, most_bytes))
        self._has_cache, self._state_bytes = params.vram_cache_size > 0, 0
        hot = min(hot, max(self._room_bytes - plan.state_bytes, 0) // plan.slot_bytes)
        self._fixed = waves + hot
        self.slots = decoder.open_slots(plan.slot_bytes, self._fixed, self._count_beside(0))
        # The hot set never gives way, so it must leave room for a full context.
        with closing(decoder.new_states()) as states:
            states.commit(plan.job.context)
            self.slots.resize(self._fixed)
        if (count := self.slots.count) < self._fixed:
            self.slots.resize(count - max(count - waves, 0) // _BACK_OFF)
            self._fixed, self._has_cache = self.slots.count, False
        if self._fixed < waves:
            raise MemoryError("the device has no room for a cluster")
        self.hot, self._asked = self._fixed - waves, self._fixed
        self.cache = DeviceCache(plan.clustering, self._fixed, plan.cpu_layers)
        self._pinned: dict[int, Bytes] = {}  # the host's hot clusters, by layer
        self._host_slots = np.zeros(0, np.uint8)
        self._locks: dict[object, object] = {}

    def _count_beside(self, state_bytes: int) -> int:
        plan = self._plan
        clusters = min((self._room_bytes - state_bytes) // plan.slot_bytes, plan.clusters)
        return max(plan.passing_slots + clusters * self._has_cache, self._fixed)

    def _resize(self, count: int) -> None:
        self._asked = count
        kept = 0
        try:
            kept = self.slots.resize(count)
        finally:
            self.cache.resize(max(kept, self._fixed), self.slots.count)

    def shrink_for(self, state_bytes: int) -> None:
        self._state_bytes = state_bytes
        if (count := self._count_beside(state_bytes)) < self._asked:
            self._resize(count)

    def grow(self) -> None:
        """Into what those states leave."""
        count = self._count_beside(self._state_bytes)
        is_all = count == self._plan.passing_slots + self._plan.clusters
        if count > self._asked * (1 if is_all or self._asked == self._fixed else _WORTH_GROWING):
            self._resize(count)
            if self._fixed < self.slots.count < count:  # it is full, and the driver needs some room
                self._back_off()

    def _back_off(self) -> None:
        count = self.slots.count - max((self.slots.count - self._fixed) // _BACK_OFF, 1)
        clusters = count - self._plan.passing_slots
        self._room_bytes = self._state_bytes + clusters * self._plan.slot_bytes
        self._resize(count)

    def backing_off(self, allocate: Callable[[], T]) -> T:
        """Where others have taken the memory that it needs, the cache gives up its own for good."""
        while True:
            try:
                return allocate()
            except MemoryError:
                if self.slots.count <= self._fixed:
                    raise
            self._back_off()

    def _by_layer(self, clusters: Ints) -> Iterator[tuple[int, Ints]]:
        is_in = np.zeros(self._plan.clustering.count, bool)
        is_in[clusters] = True
        return enumerate(map(np.flatnonzero, self._plan.clustering.by_layer(is_in)))

    def load_hot_set(self, source: ClusterSource, clusters: Ints) -> None:
        """They count through the store."""
        plan, slot = self._plan, self._plan.passing_slots
        step = max(LOADING_BYTES // plan.slot_bytes, 1)
        for layer, own in self._by_layer(clusters):
            widths, layout = plan.clustering.widths(layer), plan.clustering.layouts[layer]
            self.cache.pin(layer, own, slot + np.arange(len(own)))
            for some in (own[start : start + step] for start in range(0, len(own), step)):
                records = source.gather(layer, (widths.cumsum() - widths)[some], widths[some])
                for size in map(layout.bytes_of, widths[some].tolist()):
                    self.slots.upload(slot, records[:size])
                    records, slot = records[size:], slot + 1
                self.slots.mark().wait()
                del records
        self.cache.resize(self._fixed, self._fixed)

    def keep_pinned(self, layer: int, records: Bytes) -> None:
        self._pinned[layer], self._locks[layer] = records, self.slots.lock(records)

    def warm(self, ranked: Ints, offsets: Ints) -> None:
        """Fills the empty cache with the first of these clusters, which the host has pinned."""
        clustering, slot = self._plan.clustering, self._fixed
        of_layers = zip(
            clustering.by_layer(offsets), clustering.by_layer(clustering.sizes), strict=True
        )
        chosen = self._by_layer(ranked[: self.slots.count - self._fixed])
        for (layer, own), (starts, sizes) in zip(chosen, of_layers, strict=True):
            for cluster in own.tolist():
                self.slots.upload(slot, self._pinned[layer][starts[cluster] :][: sizes[cluster]])
                self.cache.fill(layer, cluster, slot)
                slot += 1

    def lock_host_cache(self, residency: Residency) -> None:
        """Locked pages must not be given back, so it unlocks those first."""
        self._host_slots, slot_bytes = residency.slots, self._plan.clustering.slot_bytes
        size = max(_LOCKED_PIECE_BYTES // slot_bytes, 1) * slot_bytes
        locks, slots, memory = dict[tuple[int, int], object](), self.slots, residency.slots

        def relock(count: int) -> None:
            end = count * slot_bytes
            wanted = {(start, min(start + size, end)) for start in range(0, end, size)}
            for piece in locks.keys() - wanted:
                del locks[piece]
            for start, stop in wanted - locks.keys():
                locks[start, stop] = slots.lock(memory[start:stop])

        relock(residency.slot_count)
        residency.on_resize = relock

    def records(self, layer: int, handle: int, offset: int, size: int) -> Bytes:
        """Of a cluster that the host's residency has lent."""
        memory = self._host_slots if handle == SLOTS else self._pinned[layer]
        return memory[offset : offset + size]
