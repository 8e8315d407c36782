"""Turns the work of a replay into seconds, at this device's rates."""

import numpy as np

from pinfer_tune.cost.rates import Doubles, Rates, on_threads, operations
from pinfer_tune.cost.replay import Work
from pinfer_tune.cost.split import Sharing, unit_seconds
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks.selector import predictor_bytes
from pinfer_tune.store.layout import Packing

_SELECTOR_TENSORS = ("router", "gate_first")
_ATTENTION_CALLS = 4  # in a layer


class CostModel:
    def __init__(self, packing: Packing, selector: str, rates: Rates) -> None:
        self.packing, self._rates = packing, rates
        layers, layout, lossy = packing.model.layers, packing.layout, lossy_selector(selector)
        self._neuron_bytes = packing.record_bytes / layers / layout.neurons
        self._operations_per_byte = operations(layout, 1) / self._neuron_bytes
        # The weights outside the clusters. Those of attention and the selector are for a layer.
        self._attention_bytes = self._head_bytes = 0.0
        self._selector_bytes = float(predictor_bytes(lossy, layout) if lossy else 0)
        for name, tensor in packing.resident(selector).items():
            layer, _, part = name.rpartition(".")
            if part in _SELECTOR_TENSORS:
                self._selector_bytes += tensor.size_bytes / layers
            elif layer:
                self._attention_bytes += tensor.size_bytes / layers
            elif name == "head":
                self._head_bytes += tensor.size_bytes

    def seconds(
        self,
        params: Params,
        trace: Trace,
        work: Work,
        tokens: float = 1,
        sharing: Sharing | None = None,
    ) -> Doubles:
        """For each step of the trace. A step is `tokens` long: a chunk, if a prompt is read."""
        compute = on_threads(self._rates.compute, params.threads)

        def kernel_s(size: float, uses: float, calls: int = 1) -> float:
            per_byte = compute.byte_s + uses * self._operations_per_byte * compute.operation_s
            return size * per_byte + calls * compute.call_s * bool(size)

        select_s = kernel_s(self._selector_bytes, tokens)
        before_s = select_s + kernel_s(self._attention_bytes, tokens, _ATTENTION_CALLS)
        guesses = params.prefetch_depth > 0 and params.hot_neuron_threshold < 1

        unit_bytes = trace.width * self._neuron_bytes
        unit_s = kernel_s(unit_bytes, trace.sharing, calls=0)
        if trace.width == 1:
            unit_s += unit_bytes * (compute.scattered_byte_s - compute.byte_s)
        units = trace.spans[:, :, 0, 1].astype(np.float64)
        clusters_s = units * unit_s
        if sharing:
            device_s = unit_seconds(sharing.device, self.packing.layout, trace)
            split = params.split if tokens == 1 else params.prefill_split
            clusters_s = sharing.seconds(
                clusters_s,
                units * device_s,
                None if params.adaptive_split else split,
            )
        clusters_s = clusters_s + work.batches * compute.call_s

        layers_s = self._with_reads(before_s, guesses * select_s, clusters_s, work, params)
        seconds: Doubles = layers_s.sum(axis=1) + kernel_s(self._head_bytes, 1) + work.bookkeeping_s
        return seconds

    def _with_reads(
        self, before_s: float, guess_s: float, clusters_s: Doubles, work: Work, params: Params
    ) -> Doubles:
        """[steps, layers]. A layer's misses are known only after its attention and selector."""
        storage, busy_s, io_depth = self._rates.storage, guess_s + clusters_s, params.io_depth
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
        drag = on_threads(storage.drag, params.threads)
        drag_s = work.reads * drag.read_s + work.read_bytes * drag.byte_s
        seconds: Doubles = np.maximum(busy_s, behind_s + missed_s + last_s) + drag_s
        return before_s + seconds
