"""Sets up the hot set and the cache. csrc/io/residency.c runs them."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np

from pinfer_tune.engine.clusters import Clustering, Ints
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks.backend import SLOTS, Clusters
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.store.cluster_source import ClusterSource, stored_layers
from pinfer_tune.system import native
from pinfer_tune.system.errors import DamagedStoreError, RunError
from pinfer_tune.system.native import ffi, lib

SLOTS_FULL: int = lib.PT_SLOTS_FULL


@dataclass(frozen=True)
class Counters:
    """Totals since the engine opened. Hits and misses count clusters."""

    pinned_hits: int
    cache_hits: int
    prefetch_hits: int
    misses: int
    prefetches: int
    reads: int
    read_bytes: int

    def __sub__(self, earlier: Self) -> Self:
        return type(self)(*(getattr(self, f.name) - getattr(earlier, f.name) for f in fields(self)))

    @property
    def hit_rate(self) -> float:
        """The share of needed clusters that cost no read. A prefetched one did."""
        hits = self.pinned_hits + self.cache_hits
        needed = hits + self.prefetch_hits + self.misses
        return hits / needed if needed else 1.0

    @property
    def prefetch_precision(self) -> float | None:
        """The share of prefetched clusters that were needed before they were evicted."""
        return min(self.prefetch_hits / self.prefetches, 1) if self.prefetches else None


def pin_clusters(
    source: ClusterSource, clustering: Clustering, hot: Ints, pins: Sequence[Callable[[Bytes], int]]
) -> tuple[Ints, Ints]:
    """Hands each layer's hot clusters to its backend. Returns Residency's `pinned`."""
    sizes, hot = clustering.sizes, np.sort(hot)
    offsets, handles = np.full(clustering.count, -1), np.full(clustering.layers, -1)
    layer_starts = np.cumsum([0, *clustering.per_layer[:-1]])
    for layer, ids in enumerate(np.split(hot, np.searchsorted(hot, layer_starts[1:]))):
        if len(ids):
            widths, own = clustering.widths(layer), ids - layer_starts[layer]
            first_neurons = np.cumsum(widths) - widths
            handles[layer] = pins[layer](source.gather(layer, first_neurons[own], widths[own]))
            offsets[ids] = np.cumsum(sizes[ids]) - sizes[ids]
    return offsets, handles


def _settings(params: Params) -> dict[str, int]:
    return {
        "policy": native.constant(params.cache_policy),
        "window": params.cache_window_size,
        "quota_bytes": params.prefetch_quota or sys.maxsize,
        "io_depth": params.io_depth,
        "merge_bytes": params.merge_size,
    }


class Residency:
    """Brings the clusters that a layer needs into memory, and lends them out in batches.

    `pinned` is each cluster's offset in its layer's buffer (-1 when cold), and each layer's
    handle. Without a source, reads are counted and not made. The cache starts at its size in
    `params`, and can be resized up to `most_slots`.
    """

    def __init__(
        self,
        clustering: Clustering,
        params: Params,
        pinned: tuple[Ints, Ints],
        source: ClusterSource | None,
        most_slots: int = 0,
    ) -> None:
        layers = source.layers if source else stored_layers(clustering.layouts)
        offsets, handles = pinned
        if (offsets.shape, handles.shape) != ((clustering.count,), (clustering.layers,)):
            raise ValueError("the hot set does not fit the clustering")
        planned = clustering.slots(params.cache_size, hot=int((offsets >= 0).sum()))
        slots, self.slot_count = max(planned, most_slots), 0
        self._slot_bytes = clustering.slot_bytes if source else 0
        self.slots = native.reserve(slots * self._slot_bytes)
        self.batch: Clusters = np.zeros((max(clustering.per_layer), 4), np.int64)
        self.batch_pointer = ffi.cast("pt_cluster *", native.pointer(self.batch))
        self._source, self.pinned = source, pinned
        reading, memory = {"fd": -1}, None
        if source:
            reading, memory = source.reader_config(params.io_depth if slots else 0)
        config = {
            "layer_count": clustering.layers,
            "layers": layers,
            "cluster_neurons": clustering.neurons,
            "pinned_offsets": native.pointer(offsets),
            "pinned_buffers": native.pointer(handles),
            "slot_buffer": SLOTS,
            "slots": native.pointer(self.slots),
            "slot_count": slots,
            "slot_bytes": clustering.slot_bytes,
            "settings": _settings(params),
            **reading,
            "batch": self.batch_pointer,
        }
        created = lib.pt_residency_create(ffi.new("pt_residency_config *", config))
        self.handle = native.own(
            created, lib.pt_residency_destroy, layers, pinned, self.slots, self.batch, memory
        )
        # Is told the new number of slots, before the others' memory is given back.
        self.on_resize: Callable[[int], None] = lambda _: None
        self.resize(planned)

        # These run for every layer, so they go straight to C; pinfer.h describes them.
        self.request: Callable[[int, Any], None] = partial(lib.pt_residency_request, self.handle)
        self.prefetch: Callable[[int, Any], None] = partial(lib.pt_residency_prefetch, self.handle)
        self.read_ahead: Callable[[int, Any], None] = partial(
            lib.pt_residency_read_ahead, self.handle
        )
        self.shares: Callable[[int, Any], None] = partial(lib.pt_residency_shares, self.handle)
        self.next: Callable[[], int] = partial(lib.pt_residency_next, self.handle)
        self.left: Callable[[], int] = partial(lib.pt_residency_left, self.handle)
        self.release: Callable[[], None] = partial(lib.pt_residency_release, self.handle)

    def resize(self, slots: int) -> None:
        """Between two steps. A smaller cache keeps its best clusters, and gives its memory back."""
        size = self._slot_bytes
        self.slot_count = had = min(
            slots, self.slot_count
        )  # all that is sure, if it is interrupted
        native.commit(self.slots[had * size : slots * size])
        lib.pt_residency_resize(self.handle, slots)
        self.on_resize(slots)
        native.release(self.slots[slots * size :])
        self.slot_count = slots

    def score(self, layer: int, uses: Floats, tokens: int, width: int) -> None:
        """Before a chunk's request: as if its tokens had been decoded, one after another."""
        lib.pt_residency_score(self.handle, layer, native.pointer(uses), tokens, width)

    def retune(self, params: Params) -> None:
        lib.pt_residency_change(self.handle, ffi.new("pt_residency_settings *", _settings(params)))

    def check_source(self) -> None:
        assert self._source
        self._source.check()

    def counters(self) -> Counters:
        stats = lib.pt_residency_stats(self.handle)
        return Counters(*(getattr(stats, field.name) for field in fields(Counters)))

    def failure(self) -> RunError:
        assert self._source
        return self._source.failure(lib.pt_residency_stats(self.handle).read_errno)

    def recover(self, damage: DamagedStoreError) -> None:
        """Repairs the store, and then the cache. The layer that failed must be run again."""
        assert self._source
        lib.pt_residency_stats(self.handle)  # waits for the reads in flight
        self._source.recover(damage)
        lib.pt_residency_reload(self.handle)
