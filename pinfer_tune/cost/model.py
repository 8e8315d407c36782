"""Turns the work of a replay into seconds, at this device's rates."""

from dataclasses import dataclass

import numpy as np

from pinfer_tune.cost.rates import Doubles, Rates, operations
from pinfer_tune.cost.replay import Work
from pinfer_tune.engine.lossy import predictor_bytes
from pinfer_tune.engine.params import Params
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.engine.trace import Trace
from pinfer_tune.model.packing import Packing

_SELECTOR_TENSORS = ("router", "gate_first")
_HOST_CALLS = 4  # in a layer: two for attention, and two products


@dataclass(frozen=True)
class CostModel:
    packing: Packing
    rates: Rates

    def _resident_bytes(self, params: Params) -> tuple[float, float, float]:
        """What a token goes through beside clusters: a layer's attention and selector; the head."""
        layers, lossy = self.packing.model.layers, lossy_selector(params.selector)
        attention = selector = head = 0
        for name, tensor in self.packing.resident(params.selector).items():
            layer, _, part = name.rpartition(".")
            selector += tensor.size_bytes * (part in _SELECTOR_TENSORS)
            attention += tensor.size_bytes * (bool(layer) and part not in _SELECTOR_TENSORS)
            head += tensor.size_bytes * (name == "head")
        predictor = predictor_bytes(lossy, self.packing.layout) if lossy else 0
        return attention / layers, selector / layers + predictor, head

    def seconds(self, params: Params, trace: Trace, work: Work, tokens: float = 1) -> Doubles:
        """For each step of the trace. A step is `tokens` long: a chunk, if a prompt is read."""
        layout, compute, storage = (
            self.packing.layout,
            self.rates.on(params.threads),
            self.rates.storage,
        )
        neuron_bytes = self.packing.record_bytes / self.packing.model.layers / layout.neurons
        operation_s = compute.operation_s * operations(layout, 1) / neuron_bytes  # for each byte
        resident_s = compute.byte_s + tokens * operation_s

        needed = trace.spans[:, :, 0, 1] * trace.width * neuron_bytes
        byte_s = compute.scattered_byte_s if trace.width == 1 else compute.byte_s
        clusters_s = needed * (byte_s + operation_s * trace.sharing) + work.batches * compute.call_s
        attention, selector, head = self._resident_bytes(params)
        select_s = selector * resident_s + compute.call_s * bool(selector)
        before_s = (
            select_s + attention * resident_s + _HOST_CALLS * compute.call_s * bool(attention)
        )
        guess_s = select_s * (
            params.prefetch_depth > 0 and params.hot_neuron_threshold < 1 and tokens == 1
        )

        # Misses are known only when their layer starts. Until they arrive, the rest is computed.
        late_s = storage.seconds(
            (work.reads - work.prefetch_reads).astype(float),
            (work.read_bytes - work.prefetch_bytes).astype(float),
            params.io_depth,
        )
        listed = np.maximum(
            work.pinned_hits + work.cache_hits + work.prefetch_hits + work.misses, 1
        )
        last_s = clusters_s * np.minimum(work.misses, params.io_depth) / listed
        # Guesses are read after the misses. What is left of them holds up the next layer's.
        guessed_s = storage.seconds(
            work.prefetch_reads.astype(float), work.prefetch_bytes.astype(float), params.io_depth
        )
        idle_s = before_s + np.maximum(guess_s + clusters_s - late_s, last_s)
        behind_s = np.roll(np.maximum(guessed_s - idle_s, 0), 1, axis=1)
        layer_s = before_s + np.maximum(guess_s + clusters_s, behind_s + late_s + last_s)

        drag_s = work.reads * storage.read_drag_s + work.read_bytes * storage.byte_drag_s
        hidden = np.minimum(
            (before_s + guess_s + clusters_s) / np.maximum(late_s + guessed_s, 1e-9), 1
        )
        once_s = head * (compute.byte_s + operation_s) + work.bookkeeping_s
        seconds: Doubles = (layer_s + drag_s * hidden).sum(axis=1) + once_s
        return seconds
