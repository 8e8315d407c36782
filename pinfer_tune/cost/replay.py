"""Runs a trace through the engine's own cache code, without weights or a disk."""

import time
from dataclasses import dataclass, fields

import numpy as np

from pinfer_tune.engine.clusters import Clustering, Ints, Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import Counters, Residency
from pinfer_tune.engine.trace import TRACE_DEPTH, Trace
from pinfer_tune.system.native import ffi, lib, pointer


@dataclass(frozen=True)
class Work:
    """Each array is [tokens, layers]. Those named as in Counters count the same things."""

    pinned_hits: Ints
    cache_hits: Ints
    prefetch_hits: Ints
    misses: Ints
    prefetches: Ints
    reads: Ints
    read_bytes: Ints
    prefetch_reads: Ints  # a part of the reads, as prefetch_bytes is of their bytes
    prefetch_bytes: Ints
    batches: Ints  # that the backend is handed
    slots: int
    bookkeeping_s: float  # for each token: the cache code takes as long here as in the engine

    def counters(self, first_token: int = 0) -> Counters:
        return Counters(*(int(getattr(self, f.name)[first_token:].sum()) for f in fields(Counters)))


def replay(trace: Trace, clustering: Clustering, ranking: Ranking, params: Params) -> Work:
    """The trace must fit the clustering, with its neurons in the store's order."""
    offsets, hot = np.full(clustering.count, -1), ranking.hot(params.hot_neuron_threshold)
    offsets[ranking.order[:hot]] = 0
    residency = Residency(clustering, params, (offsets, np.ones(clustering.layers, np.int64)), None)
    depth = params.prefetch_depth if params.hot_neuron_threshold < 1 else 0

    shape = trace.spans.shape[:2]
    totals = np.zeros((shape[0] * shape[1], ffi.sizeof("pt_stats") // 8), np.int64)
    batches = np.zeros(shape, np.int64)
    steps = {"tokens": shape[0], "by_neuron": trace.width == 1, "guesses": TRACE_DEPTH}
    steps |= {"spans": pointer(trace.spans), "ids": pointer(trace.ids)}
    started = time.thread_time()
    lib.pt_residency_replay(
        residency.handle,
        ffi.new("pt_trace *", steps),
        depth,
        ffi.cast("pt_stats *", pointer(totals)),
        pointer(batches),
    )
    elapsed_s = time.thread_time() - started

    each = np.diff(totals, axis=0, prepend=0)
    counts = {
        name: each[:, field.offset // 8].reshape(shape)
        for name, field in ffi.typeof("pt_stats").fields
        if name != "read_errno"
    }
    slots = clustering.slots(params.cache_size, hot)
    return Work(**counts, batches=batches, slots=slots, bookkeeping_s=elapsed_s / shape[0])
