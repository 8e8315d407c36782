"""Builds an engine whose tokens run on an accelerator. engine/device_plan.py accounts for it."""

import gc
import math
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from pinfer_tune.engine.accelerator.lane import blaming
from pinfer_tune.engine.accelerator.placement import Placement
from pinfer_tune.engine.clusters import Ranking
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.device_plan import DRIVER_RESERVE_BYTES, DevicePlan
from pinfer_tune.engine.embeddings import Embedding
from pinfer_tune.engine.ffn_builder import FfnBuilder, Resident
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.lending import Lending
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.residency import Residency, pin_clusters
from pinfer_tune.engine.tiers.cpu_mixers import CpuMixers
from pinfer_tune.engine.tiers.ffn import TieredFfn
from pinfer_tune.engine.tiers.memory import DeviceMemory
from pinfer_tune.engine.tiers.workspace import DeviceWorkspace
from pinfer_tune.engine.workspace import Parts
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import ClusterCompute
from pinfer_tune.hooks.device_host import DeviceDecoder
from pinfer_tune.hooks.host import Norm
from pinfer_tune.model.blocks import Matrix, matrix_bytes, pack_panels
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.store.layout import widened_type
from pinfer_tune.store.store import Loaded, Store
from pinfer_tune.system import native
from pinfer_tune.system.errors import InputError, RunError

_SLAB_VALUES = 1 << 18


def _widened(matrix: Matrix) -> Matrix:
    if (quant := widened_type(matrix.quant)) == matrix.quant:
        return matrix
    data, end = native.allocate(np.uint8, matrix_bytes(quant, matrix.rows, matrix.cols)), 0
    for slab in matrix.slabs(_SLAB_VALUES):
        panels = pack_panels(slab, quant).ravel()
        data[end : end + len(panels)] = panels
        end += len(panels)
    return Matrix(data, quant, matrix.rows, matrix.cols)


class _Reader:
    """A WeightReader."""

    def __init__(self, resident: Resident) -> None:
        self._resident, self._packing = resident, resident.store.packing
        self._last: Loaded = resident.weights

    def matrix(self, name: str) -> Matrix:
        whole = self._packing.fused_parts.get(name, [name])[0]
        if whole not in self._last:
            self._last = self._resident.weights
        if whole not in self._last:
            self._last = self._resident.store.load({whole: self._packing.tensors[whole]})
        return _widened(self._last.matrix(name))

    def optional(self, name: str) -> Floats | None:
        layer, _, part = name.rpartition(".")
        if part in ("gate_bias", "up_bias"):
            return self._resident.arranged_biases(int(layer), part.removesuffix("_bias"))
        return self._resident.weights.optional(name)


def _open_device(
    resident: Resident, plan: DevicePlan, params: Params, hot: int
) -> tuple[DeviceDecoder, DeviceMemory]:
    host = registry.device_host(params.accelerator)
    assert host
    gc.collect()  # an earlier engine may still hold the device's memory
    decoder = host.device_decoder(plan.job, _Reader(resident), params.work_group_size)
    free, waves = host.free_bytes(), plan.passing_slots * plan.slot_bytes
    most_bytes = math.inf if free is None else free - waves - DRIVER_RESERVE_BYTES
    return decoder, DeviceMemory(decoder, plan, params, hot, most_bytes)


def _pin(memory: DeviceMemory, layer: int, compute: ClusterCompute, records: Bytes) -> int:
    memory.keep_pinned(layer, records)
    return compute.pin(records)


def _no_longer_workspace(chunk: int) -> NoReturn:
    raise TypeError("a device's workspace has one size")


def assemble_on_device(
    store: Store,
    model: MemoryModel,
    params: Params,
    ranking: Ranking,
    computes: Sequence[ClusterCompute],
    *,
    full_context: bool,
) -> Engine:
    plan, source = model.device_plan(params), store.clusters()
    assert plan
    weights = store.load({name: one for name, one in plan.host_tensors.items() if name != "order"})
    resident = Resident(store, [None] * len(computes), store.neuron_order(), weights)
    placement = Placement(plan.clustering, ranking, params)
    with blaming(params.accelerator, InputError, RunError):
        decoder, memory = _open_device(resident, plan, params, int(placement.held.sum()))
        held = ranking.order[placement.held][: memory.hot]  # fewer, if the device was full
        memory.load_hot_set(source, held)
    native.lib.pt_os_trim()

    is_on_host = ~placement.held & (
        np.arange(len(ranking.order)) < ranking.hot(params.hot_neuron_threshold)
    )
    pins = [partial(_pin, memory, layer, compute) for layer, compute in enumerate(computes)]
    offsets, handles = pin_clusters(source, plan.clustering, ranking.order[is_on_host], pins)
    offsets[held] = 0  # pinned, though the host is never asked for them
    lending = Lending.of(model, params, int((offsets >= 0).sum()), full_context=full_context)
    residency = Residency(plan.clustering, params, (offsets, handles), source, lending.slots(0))
    memory.lock_host_cache(residency)

    host, buffers = registry.host_of(model.backend), decoder.buffers
    builder = FfnBuilder(resident, params, host, buffers)
    layers = [builder.layer(index, compute, residency) for index, compute in enumerate(computes)]
    norms = [Norm.of(weights, f"{index}.ffn_norm") for index in range(len(layers))]
    ffn = TieredFfn(residency, layers, params, (plan, decoder, memory), norms)
    on_cpu = (
        CpuMixers(host, plan, weights, buffers, params.most_threads) if plan.cpu_model else None
    )
    parts, embedding = Parts(store, weights, ffn, buffers), Embedding(store, weights)
    workspace = DeviceWorkspace(parts, decoder, embedding, on_cpu)
    engine = Engine(store, lending, embedding, workspace, _no_longer_workspace)
    with blaming(params.accelerator):
        memory.warm(ranking.order[is_on_host & placement.allowed], offsets)
    return engine
