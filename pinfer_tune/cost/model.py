"""Turns the work of a replay into seconds, at this device's rates."""

from typing import Any

import numpy as np

from pinfer_tune.cost.rates import Doubles, Rates, operations
from pinfer_tune.cost.replay import Work
from pinfer_tune.cost.split import Sharing, unit_seconds
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.sequence import Phase
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks.selector import predictor_bytes
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.native import PAGE, lib

_SELECTOR_TENSORS = ("router", "gate_first")
_SHARED_CALLS, _STREAM_CALLS, _NGRAM_CALLS = 3, 10, 4  # for one layer


class CostModel:
    def __init__(self, packing: Packing, selector: str, rates: Rates) -> None:
        self.packing, self._rates = packing, rates
        layouts, lossy = packing.layouts, lossy_selector(selector)
        # Each array here has a value for each layer.
        self._neuron_bytes = np.array([one.layer_bytes / one.neurons for one in layouts])
        self._operations_per_byte = operations(packing.layout, 1) / self._neuron_bytes.mean()
        self._selector_bytes = np.array(
            [predictor_bytes(lossy, x) if lossy else 0 for x in layouts]
        )
        self._mixer_bytes, self._shared_bytes = np.zeros((2, len(layouts)))
        self._mixer_calls = np.array([x.kernel_calls for x in packing.model.mixers] or 0)
        self._mixer_calls += _STREAM_CALLS * bool(packing.model.streams)
        for index in packing.model.ngrams:
            self._mixer_calls[index] += _NGRAM_CALLS
        self._head_bytes = 0
        for name, tensor in packing.resident(selector).items():
            layer, _, part = name.rpartition(".")
            if part in _SELECTOR_TENSORS:
                self._selector_bytes[int(layer)] += tensor.size_bytes
            elif part.startswith("shared_"):
                self._shared_bytes[int(layer)] += tensor.size_bytes
            elif layer:
                self._mixer_bytes[int(layer)] += tensor.size_bytes
            elif name.startswith("head"):
                self._head_bytes += tensor.size_bytes

    def seconds(
        self,
        params: Params,
        trace: Trace,
        work: Work,
        phase: Phase,
        tokens: float,
        sharing: Sharing | None = None,
    ) -> Doubles:
        """For each step of the trace. A step is `tokens` long."""
        compute = self._rates.compute

        def kernel_s(size: Any, uses: float, calls: Any = 1) -> Any:
            per_byte = compute.byte_s + uses * self._operations_per_byte * compute.operation_s
            return size * per_byte + calls * compute.call_s * (size > 0)

        select_s = kernel_s(self._selector_bytes, tokens)
        middle = int(len(trace.spans) * tokens / 2)  # the trace's mean position
        state_bytes = [mixer.state_bytes_read(middle) for mixer in self.packing.model.mixers]
        mixer_bytes = self._mixer_bytes + np.array(state_bytes or 0)
        before_s = select_s + kernel_s(mixer_bytes, tokens, self._mixer_calls)
        guesses = params.prefetch_depth > 0 and params.hot_neuron_threshold < 1

        unit_bytes = self._neuron_bytes * [trace.unit_neurons(x) for x in self.packing.layouts]
        unit_s = kernel_s(unit_bytes, trace.sharing, calls=0)
        if trace.width == 1:
            unit_s += unit_bytes * (compute.scattered_byte_s - compute.byte_s)
        units = trace.spans[:, :, 0, 1].astype(np.float64)
        clusters_s = units * unit_s
        if sharing:
            device_s = unit_seconds(sharing.device, self.packing.layouts, trace)
            split = params.split if phase == "decode" else params.prefill_split
            clusters_s = sharing.seconds(
                clusters_s,
                units * device_s,
                None if params.adaptive_split else split,
            )
        clusters_s = clusters_s + work.batches * compute.call_s

        # A layer guesses with a later one's selector, and computes its shared expert, as it reads.
        meanwhile_s = guesses * select_s.mean() + kernel_s(
            self._shared_bytes, tokens, _SHARED_CALLS
        )
        layers_s = self._with_reads(before_s, meanwhile_s, clusters_s, work, params)
        self._add_table_reads(layers_s, tokens)
        seconds: Doubles = layers_s.sum(axis=1) + kernel_s(self._head_bytes, 1) + work.bookkeeping_s
        return seconds

    def _add_table_reads(self, layers_s: Doubles, tokens: float) -> None:
        """Each row of an n-gram table is a page. The first few are read during earlier layers."""
        for layer, ngrams in self.packing.model.ngrams.items():
            reads = np.array([tokens * ngrams.heads])
            reads_s = self._rates.storage.seconds(reads, reads * PAGE, lib.PT_TABLE_READERS)
            early_s = reads_s * np.minimum(lib.PT_TABLE_SLOTS / reads, 1)
            layers_s[:, layer] += reads_s - np.minimum(early_s, layers_s[:, :layer].sum(axis=1))

    def _with_reads(
        self,
        before_s: Doubles,
        meanwhile_s: Doubles,
        clusters_s: Doubles,
        work: Work,
        params: Params,
    ) -> Doubles:
        """[steps, layers]. A layer's misses are known only after its mixer and selector."""
        storage, busy_s, io_depth = self._rates.storage, meanwhile_s + clusters_s, params.io_depth
        reads, size = work.reads - work.prefetch_reads, work.read_bytes - work.prefetch_bytes
        # Misses that outnumber the free slots go in turns, with half of those being read.
        free = np.maximum(work.slots - work.cache_hits - work.prefetch_hits, 1)
        at_once = np.where(work.misses > free, free / 2 / np.maximum(work.misses, 1), 1)
        missed_s = storage.seconds(reads, size, np.clip(reads * at_once, 1, io_depth))
        # What is resident is computed meanwhile. The last reads in flight are computed after.
        needed = work.pinned_hits + work.cache_hits + work.prefetch_hits + work.misses
        last_s = clusters_s * np.minimum(work.misses, io_depth) / np.maximum(needed, 1)

        # Guesses are read while no miss wants the disk. What is left holds up the next layer.
        guessed_s = storage.seconds(work.prefetch_reads, work.prefetch_bytes, io_depth)
        idle_s = before_s + np.maximum(busy_s - missed_s, last_s)
        behind_s = np.roll(np.maximum(guessed_s - idle_s, 0), 1, axis=1)

        # Reads take the processor's time too, to be issued and to land.
        drag_s = work.reads * storage.drag.read_s + work.read_bytes * storage.drag.byte_s
        seconds: Doubles = np.maximum(busy_s, behind_s + missed_s + last_s) + drag_s
        return before_s + seconds
