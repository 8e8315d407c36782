"""Turns the work of a replay into seconds, at this device's rates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pinfer_tune.cost.rates import Compute, Doubles, Rates, operations
from pinfer_tune.cost.replay import Work
from pinfer_tune.cost.split import Sharing, Tiers, unit_seconds
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.sequence import Phase
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks.selector import predictor_bytes
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.native import PAGE, lib

_SELECTOR_TENSORS = ("router", "gate_first")
_SHARED_CALLS, _STREAM_CALLS, _NGRAM_CALLS = 3, 10, 4  # for one layer
_LAUNCH_S = 1e-5  # on a GPU, for one of those calls, which is about two kernels
# Gathering a token for an expert, and adding up its output, cost as much as so many more neurons.
_EXPERT_OVERHEAD_NEURONS = 80
# A layer's norms, rotations and conversions cost as much as so many of attention's multiply-adds,
# for each element of a token's hidden state.
_LAYER_OVERHEAD_OPERATIONS = 1000


@dataclass
class _Weights:
    """What some weights of each layer cost, in seconds."""

    once_s: Doubles  # to go through their bytes
    each_use_s: Doubles  # for each token's operations

    @classmethod
    def none(cls, layers: int) -> "_Weights":
        return cls(*np.zeros((2, layers)))

    def add(self, layer: int, size_bytes: float, weights: float, rate: Compute) -> None:
        self.once_s[layer] += size_bytes * rate.byte_s
        self.each_use_s[layer] += weights * rate.operation_s

    def seconds(self, uses: float, calls_s: Any = 0) -> Doubles:
        seconds: Doubles = self.once_s + uses * self.each_use_s + calls_s * (self.once_s > 0)
        return seconds


class CostModel:
    def __init__(self, packing: Packing, selector: str, rates: Rates) -> None:
        self.packing, self._selector_name, self._rates = packing, selector, rates
        layouts, lossy = packing.layouts, lossy_selector(selector)
        self._weights_per_byte = (
            operations(packing.layout, packing.layout.neurons) / packing.layout.layer_bytes
        )
        self._neuron, self._selector, self._mixer, self._shared = (
            _Weights.none(len(layouts)) for _ in range(4)
        )
        self._head = _Weights.none(1)
        for index, layout in enumerate(layouts):
            for quant, size in zip(layout.quants, layout.part_bytes, strict=True):
                self._neuron.add(
                    index, size / layout.record_neurons, layout.hidden, self._rate(quant)
                )
            if lossy:
                size = predictor_bytes(lossy, layout)
                self._selector.add(index, size, size * self._weights_per_byte, rates.compute)
        self._mixer_calls = np.array([x.kernel_calls for x in packing.model.mixers] or 0)
        self._mixer_calls += _STREAM_CALLS * bool(packing.model.streams)
        for index in packing.model.ngrams:
            self._mixer_calls[index] += _NGRAM_CALLS
        for name, tensor in packing.resident(selector).items():
            layer, _, part = name.rpartition(".")
            cost = tensor.size_bytes, tensor.rows * tensor.cols, self._rate(tensor.kind)
            if part in _SELECTOR_TENSORS:
                self._selector.add(int(layer), *cost)
            elif part.startswith("shared_"):
                self._shared.add(int(layer), *cost)
            elif layer:
                self._mixer.add(int(layer), *cost)
            elif name.startswith("head"):
                self._head.add(0, *cost)

    def _rate(self, kind: Any) -> Compute:
        cpu = self._rates.cpu
        return cpu.kernels.get(kind, self._rates.compute) if cpu else self._rates.compute

    def _states_s(self, tokens: float, position: int) -> Any:
        """For each layer's mixer to go through its state, such as the KV cache, and to norm."""
        mixers, compute = self.packing.model.mixers, self._rates.compute
        size = np.array([mixer.state_bytes_read(position) for mixer in mixers] or 0)
        if not self._rates.cpu:
            return size * (compute.byte_s + tokens * self._weights_per_byte * compute.operation_s)
        rates = self._rates.cpu.attention
        count = np.array([mixer.operations(position) for mixer in mixers] or 0)
        one_token_s = size * rates.byte_s + count * rates.operation_s
        overhead = _LAYER_OVERHEAD_OPERATIONS * self.packing.layout.hidden * bool(mixers)
        return one_token_s + ((tokens - 1) * count + tokens * overhead) * rates.prompt_operation_s

    def _resident_s(self, tokens: float, position: int) -> tuple[Doubles, Doubles, Doubles]:
        """By layer: all that comes before its clusters, and its shared expert. Then the head."""
        call_s = self._rates.compute.call_s
        before_s = self._selector.seconds(tokens, call_s) + self._states_s(tokens, position)
        before_s += self._mixer.seconds(tokens, self._mixer_calls * call_s)
        shared_s = self._shared.seconds(tokens, _SHARED_CALLS * call_s)
        return before_s, shared_s, self._head.seconds(1, call_s)

    def seconds(
        self,
        params: Params,
        trace: Trace,
        work: Work,
        phase: Phase,
        tokens: float,
        position: int,
        sharing: Sharing | Tiers | None = None,
    ) -> Doubles:
        """For each step of the trace. A step is `tokens` long, and at about this position."""
        compute, layouts = self._rates.compute, self.packing.layouts
        select_s = self._selector.seconds(tokens, compute.call_s)
        before_s, shared_s, head_s = self._resident_s(tokens, position)
        if isinstance(sharing, Tiers):
            rates = replace(
                self._rates, compute=replace(sharing.device, call_s=_LAUNCH_S), cpu=None
            )
            device = CostModel(self.packing, self._selector_name, rates)
            on_device_s, shared_s, head_s = device._resident_s(tokens, position)
            before_s = np.where(sharing.cpu_mixers, before_s, on_device_s)
        guesses = params.prefetch_depth > 0 and params.hot_neuron_threshold < 1

        unit_s = self._neuron.seconds(trace.sharing) * [trace.unit_neurons(x) for x in layouts]
        if self._rates.cpu and trace.width > 1:
            unit_s += _EXPERT_OVERHEAD_NEURONS * trace.sharing * self._neuron.each_use_s
        if trace.width == 1:
            neuron_bytes = np.array([one.layer_bytes / one.neurons for one in layouts])
            unit_s += neuron_bytes * (compute.scattered_byte_s - compute.byte_s)
        units = trace.spans[:, :, 0, 1].astype(np.float64)
        clusters_s = units * unit_s
        if sharing:
            device_s = units * unit_seconds(sharing.device, layouts, trace)
            fixed_split = params.split if phase == "decode" else params.prefill_split
            split = None if params.adaptive_split else fixed_split
            if isinstance(sharing, Tiers):
                size = units * [x.bytes_of(trace.unit_neurons(x)) for x in layouts]
                clusters_s = sharing.seconds(clusters_s, device_s, size, split)
            else:
                clusters_s = sharing.seconds(clusters_s, device_s, split)
        clusters_s = clusters_s + work.batches * compute.call_s

        # A layer guesses with a later one's selector, and computes its shared expert, as it reads.
        meanwhile_s = guesses * select_s.mean() + shared_s
        layers_s = self._with_reads(before_s, meanwhile_s, clusters_s, work, params)
        self._add_table_reads(layers_s, tokens)
        seconds: Doubles = layers_s.sum(axis=1) + head_s + work.bookkeeping_s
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
        busy_s = busy_s + work.reads * storage.drag.read_s + work.read_bytes * storage.drag.byte_s
        if self.packing.in_place and self._rates.cpu:  # each reader interleaves what it has read
            interleaving_s = work.read_bytes * self._rates.cpu.interleave_byte_s
            busy_s = busy_s + interleaving_s / params.threads
            missed_s = missed_s + interleaving_s / min(io_depth, params.threads)
        seconds: Doubles = np.maximum(busy_s, behind_s + missed_s + last_s)
        return before_s + seconds
