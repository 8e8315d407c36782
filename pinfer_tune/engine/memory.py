"""The peak memory of a process that runs an engine, known before anything is loaded."""

from dataclasses import astuple, dataclass

from pinfer_tune.engine.assembly import host_for
from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.compute import Backend
from pinfer_tune.engine.host import Buffers
from pinfer_tune.engine.params import Params
from pinfer_tune.engine.residency import LOAD_BYTES
from pinfer_tune.engine.selectors import selector_bytes
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.records import Layout
from pinfer_tune.model.tensors import resident, tensor_table
from pinfer_tune.native import PAGE, lib
from pinfer_tune.units import KIB, MIB

_HEAP_BYTES = 3 * MIB  # Python objects, and library code that is paged in as it first runs
_STACK_BYTES = 64 * KIB  # that each thread touches
_BYTES_PER_LOGIT = 32  # the logits, and sampling's temporaries
_BYTES_PER_POSITION = 1 * KIB  # tokenising a prompt


@dataclass(frozen=True)
class MemoryPlan:
    """Where the memory goes."""

    process_bytes: int  # the interpreter, its libraries and the tokenizer
    weights_bytes: int  # attention, head and selector
    kv_cache_bytes: int
    scratch_bytes: int  # activations, bookkeeping and stacks
    hot_bytes: int
    cache_bytes: int

    @property
    def total_bytes(self) -> int:
        return int(sum(astuple(self)))


@dataclass(frozen=True)
class MemoryModel:
    model: Architecture
    layout: Layout
    backend: Backend
    context: int
    process_bytes: int

    def clustering(self, cluster_size: int) -> Clustering:
        return Clustering(self.layout, self.model.layers, cluster_size)

    def plan(self, params: Params, hot_bytes: int = 0, slots: int = 0) -> MemoryPlan:
        model, layout, clustering = self.model, self.layout, self.clustering(params.cluster_size)
        host, chunk = host_for(self.backend, params.threads), min(params.chunk_size, self.context)
        scratch = (
            _HEAP_BYTES
            + LOAD_BYTES
            + _STACK_BYTES * (params.threads + params.io_depth)
            + Buffers.BYTES_PER_VALUE * chunk * model.hidden
            + self.backend.scratch_bytes(layout, chunk, params.threads)
            + selector_bytes(params.selector, layout, host, chunk)
            + lib.PT_BYTES_PER_CLUSTER * (clustering.count + clustering.per_layer)
            + lib.PT_BYTES_PER_SLOT * slots
            + 4 * PAGE * model.layers  # each layer's hot clusters end in a part of a page
        )
        if model.transformer:
            kv_bytes = host.kv_bytes(model, self.context)
            scratch += host.scratch_bytes(model, self.context, chunk)
            scratch += (
                _BYTES_PER_LOGIT * model.transformer.vocab + _BYTES_PER_POSITION * self.context
            )
        else:
            kv_bytes = 0
            scratch += 4 * chunk * model.layers * model.hidden
        tensors = resident(tensor_table(model, layout), params.selector)
        weights = sum(tensor.paged_bytes for tensor in tensors.values())
        cache_bytes = slots * clustering.slot_bytes
        return MemoryPlan(self.process_bytes, weights, kv_bytes, scratch, hot_bytes, cache_bytes)

    def slot_cost(self, cluster_size: int) -> int:
        """What one more slot adds to the plan."""
        return int(self.clustering(cluster_size).slot_bytes + lib.PT_BYTES_PER_SLOT)
