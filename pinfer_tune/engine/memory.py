"""The peak memory of a process that runs an engine, known before anything is loaded."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from functools import cached_property

from pinfer_tune.engine.accelerator.placement import Offload
from pinfer_tune.engine.accelerator.scheduler import BYTES_PER_CLUSTER
from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.device_plan import DevicePlan
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.selectors import Selections
from pinfer_tune.engine.support import check_offload, lossy_selector
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Backend
from pinfer_tune.hooks.host import Buffers, Host
from pinfer_tune.hooks.selector import predictor_bytes
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.records import Layout
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.store.cluster_source import buffer_bytes
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.table import Table
from pinfer_tune.system.native import PAGE, lib
from pinfer_tune.system.units import KIB, MIB

_HEAP_BYTES = 3 * MIB  # Python objects, and library code that is paged in as it first runs
_GGUF_PACKAGE_BYTES = 6 * MIB  # it is imported for a codebook
_STACK_BYTES = 64 * KIB  # that each thread touches
_OBJECT_BYTES_PER_LAYER = 16 * KIB  # in a workspace
_TIER_BOOKKEEPING = 8  # times that of an offloaded FFN
_BYTES_PER_LOGIT = 32  # the logits, and sampling's temporaries
_BYTES_PER_POSITION = 1 * KIB  # tokenising a prompt


@dataclass(frozen=True)
class MemoryPlan:
    """Where the memory goes."""

    process_bytes: int  # the interpreter, its libraries and the tokenizer
    weights_bytes: int  # mixers, shared experts, head and selector
    kv_cache_bytes: int  # with any recurrent states, and the checkpoint
    scratch_bytes: int  # activations, bookkeeping and stacks
    hot_bytes: int  # with an accelerator's clusters, if it shares the host's memory
    cache_bytes: int
    accelerator_bytes: int = 0  # its driver and its scratch, on the host

    @property
    def total_bytes(self) -> int:
        return int(sum(astuple(self)))


@dataclass(frozen=True)
class MemoryModel:
    packing: Packing
    backend: Backend
    context: int
    process_bytes: int
    offloads: Mapping[str, Offload] = field(default_factory=dict)

    @cached_property
    def _device_plans(self) -> dict[object, DevicePlan]:
        return {}

    @property
    def model(self) -> ModelSpec:
        return self.packing.model

    @property
    def layout(self) -> Layout:
        return self.packing.layout

    def model_for(self, params: Params) -> ModelSpec:
        return self.model.with_kv_type(params.kv_type)

    def device_plan(self, params: Params) -> DevicePlan | None:
        """Where the accelerator runs a whole token."""
        if not params.whole_token:
            return None
        if (key := DevicePlan.key(params)) not in self._device_plans:
            check_offload(self.backend, self.packing, params)
            self._device_plans[key] = DevicePlan.of(self.packing, params, self.context)
        return self._device_plans[key]

    def host_model(self, params: Params) -> ModelSpec | None:
        """With the mixers that the CPU runs, if there are any."""
        plan = self.device_plan(params)
        return plan.cpu_model if plan else self.model_for(params)

    def host_state_bytes(self, params: Params) -> int:
        model = self.host_model(params)
        return model.state_bytes(self.context) if model else 0

    def clustering(self, cluster_size: int) -> Clustering:
        return Clustering(self.packing.layouts, cluster_size)

    def _selector_bytes(self, params: Params, host: Host, chunk: int) -> tuple[int, int]:
        """The weights that a selector has outside the store, and its scratch."""
        model, layouts, lossy = self.model, self.packing.layouts, lossy_selector(params.selector)
        gate_first, shapes, weights = params.selector == "gate_first", set[tuple[int, int]](), 0
        predictors = {one: predictor_bytes(lossy, one) if lossy else 0 for one in set(layouts)}
        # Before its levels are chosen, a lossy selector has room for every layer.
        levels = params.by_layer("sparsity", len(layouts)) if params.sparsity else None
        for layer, layout in enumerate(layouts):
            if model.ffns[layer].top_k:
                shapes.add((layout.experts, layout.expert_neurons))
            if gate_first or predictors[layout]:
                shapes.add((layout.neurons, 1))
            biases = model.biased + gate_first + 2 * model.ffns[layer].expert_biases
            weights += 4 * layout.neurons * biases
            if levels[layer] if levels else lossy:
                weights += predictors[layout] + 2 * PAGE + 4 * (2 * layout.neurons + model.hidden)
        sizes = (Selections.size_bytes(host, units, model.hidden, chunk) for units, _ in shapes)
        return weights, sum(sizes)

    def device_scratch_bytes(self, params: Params) -> int:
        """What the accelerator takes of --vram beside its clusters."""
        if plan := self.device_plan(params):
            return plan.fixed_bytes
        scratch, chunk = registry.accelerator(params.accelerator).scratch_bytes, self._chunk(params)
        return sum(scratch(one, chunk, params.work_group_size) for one in set(self.packing.layouts))

    def expansion(self, accelerator: str) -> float:
        """The most device memory that a byte of the records takes."""
        size = registry.accelerator(accelerator).neuron_bytes
        return max(size(one) * one.neurons / one.layer_bytes for one in set(self.packing.layouts))

    def _accelerator_bytes(self, params: Params, allocated_later: int) -> int:
        if not params.accelerator:
            return 0
        offload = self.offloads[params.accelerator]
        bookkeeping = BYTES_PER_CLUSTER * self.clustering(params.cluster_size).count
        if plan := self.device_plan(params):
            shared = (plan.fixed_bytes + params.vram_size) * offload.processor.shares_memory
            own = plan.needs.host_bytes + plan.passing_bytes + _TIER_BOOKKEEPING * bookkeeping
            return offload.driver_bytes + own + shared
        # A layer's clusters pass through the host on their way, before the rest is allocated.
        largest = max(layout.layer_bytes for layout in set(self.packing.layouts))
        passing = min(largest, int(params.vram_size / self.expansion(params.accelerator)))
        return (
            offload.driver_bytes
            + self.device_scratch_bytes(params)
            + 8 * self._chunk(params) * self.model.hidden
            + bookkeeping
            + max(passing - allocated_later, 0)
        )

    def _chunk(self, params: Params) -> int:
        return min(params.chunk_size, self.context)

    def _chunk_bytes(self, params: Params, chunk: int) -> int:
        """The working memory of steps of so many tokens."""
        model, host = self.model_for(params), registry.host_of(self.backend)
        layouts = set(self.packing.layouts)
        scratch = (
            self._selector_bytes(params, host, chunk)[1]
            + Buffers.BYTES_PER_VALUE * chunk * model.hidden
            + sum(self.backend.scratch_bytes(one, chunk, params.most_threads) for one in layouts)
        )
        for layer, ngrams in model.ngrams.items():
            table = self.packing.tensors[f"{layer}.{TABLE}"]
            scratch += Table.size_bytes(table, chunk * ngrams.heads)
            scratch += _STACK_BYTES * lib.PT_TABLE_READERS
        if not model.transformer:
            return scratch + 4 * chunk * len(model.layers) * model.hidden
        if not (on_cpu := self.host_model(params)):
            return scratch
        return scratch + host.decoder_bytes(on_cpu, self.context, chunk, params.most_threads)

    def workspace_bytes(self, params: Params, chunk: int) -> int:
        """A second workspace. It has its own logits, and its own copies of a layer's vectors."""
        vocab = self.model.transformer.vocab if self.model.transformer else 0
        neurons = sum(layout.neurons for layout in self.packing.layouts)
        vectors = self.model.biased + 2 * self.model.main_ffn.expert_biases
        vectors += 2 * (params.selector not in ("dense", "router"))
        return (
            self._chunk_bytes(params, chunk)
            + 4 * vocab
            + 4 * neurons * vectors
            + _OBJECT_BYTES_PER_LAYER * len(self.model.layers)
        )

    def plan(self, params: Params, hot_bytes: int = 0, slots: int = 0) -> MemoryPlan:
        model, clustering = self.model_for(params), self.clustering(params.cluster_size)
        weights = self._selector_bytes(params, registry.host_of(self.backend), 1)[0]
        kv_bytes, device = self.host_state_bytes(params), self.device_plan(params)
        scratch = (
            self._chunk_bytes(params, self._chunk(params))
            + _HEAP_BYTES
            + buffer_bytes(self.packing, params.io_depth)
            + _GGUF_PACKAGE_BYTES * self.packing.needs_codebook
            + _STACK_BYTES * (params.most_threads + params.io_depth)
            + lib.PT_BYTES_PER_CLUSTER * (clustering.count + max(clustering.per_layer))
            + lib.PT_BYTES_PER_SLOT * slots
            + 4 * PAGE * len(model.layers)  # each layer's hot clusters end in a part of a page
        )
        if model.transformer:
            scratch += (
                _BYTES_PER_LOGIT * model.transformer.vocab + _BYTES_PER_POSITION * self.context
            )
        weights += (
            device.host_weights_bytes if device else self.packing.resident_bytes(params.selector)
        )
        cache_bytes = slots * clustering.slot_bytes
        beside = self._accelerator_bytes(params, weights + kv_bytes)
        return MemoryPlan(
            self.process_bytes, weights, kv_bytes, scratch, hot_bytes, cache_bytes, beside
        )

    def slot_cost(self, cluster_size: int) -> int:
        """What one more slot adds to the plan."""
        return int(self.clustering(cluster_size).slot_bytes + lib.PT_BYTES_PER_SLOT)
