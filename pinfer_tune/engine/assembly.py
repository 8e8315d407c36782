"""Builds an engine from a store and the knobs. engine/memory.py accounts for all it allocates."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pinfer_tune import native, registry
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.compute import Backend, ClusterCompute, Task
from pinfer_tune.engine.decoder import Decoder, Engine, Replay
from pinfer_tune.engine.ffn import StreamedFfn, look_ahead
from pinfer_tune.engine.host import Buffers, Host
from pinfer_tune.engine.host_native import NativeHost
from pinfer_tune.engine.host_numpy import NumpyHost
from pinfer_tune.engine.params import Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.engine.residency import Residency, pin_clusters
from pinfer_tune.engine.selectors import open_selector
from pinfer_tune.errors import InputError
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.records import Layout
from pinfer_tune.model.store import RECORDS, Store
from pinfer_tune.model.tensors import resident


@dataclass(frozen=True)
class EngineSpec:
    """All that decides what an engine does. It can be sent to a worker."""

    store: Path
    profile: Path | None  # without one, all neurons count alike
    backend: str
    context: int
    params: Params


def host_for(backend: Backend, threads: int) -> Host:
    return NativeHost(threads) if backend.capabilities.host == "native" else NumpyHost()


def check_support(backend: Backend, model: Architecture, layout: Layout, params: Params) -> None:
    if params.selector not in model.selectors:
        raise InputError(
            f"the selector {params.selector} does not apply to this model; "
            f"use {' or '.join(model.selectors)}"
        )
    able = backend.capabilities
    for lacking, what in (
        (layout.quant not in able.quants, layout.quant),
        (layout.record not in able.records, f"{layout.record} records"),
        (params.selector == "gate_first" and not able.masks, "neuron masks"),
        (params.hot_neuron_threshold < 1 and able.pinned_only, "clusters that are not pinned"),
    ):
        if lacking:
            raise InputError(f"the backend {backend.name} does not support {what}")


def _open_residency(spec: EngineSpec, store: Store, compute: ClusterCompute) -> Residency:
    clustering = Clustering(store.layout, store.architecture.layers, spec.params.cluster_size)
    ranking = Ranking(clustering, Profile(spec.profile).counts(store) if spec.profile else None)
    hot = ranking.order[: ranking.hot(spec.params.hot_neuron_threshold)].copy()
    del ranking
    native.lib.pt_os_trim()
    file = store.file(RECORDS)
    return Residency(
        clustering, spec.params, pin_clusters(file, clustering, hot, compute.pin), file
    )


def open_engine(spec: EngineSpec, *, keep_activations: bool = False) -> Engine:
    store, backend, params = Store.open(spec.store), registry.backend(spec.backend), spec.params
    model, layout, chunk = store.architecture, store.layout, min(params.chunk_size, spec.context)
    check_support(backend, model, layout, params)

    # Residency comes first: its temporaries are gone before the rest is allocated.
    compute = backend.open(layout, chunk, params.threads)
    residency = _open_residency(spec, store, compute)
    native.lib.pt_os_trim()

    host = host_for(backend, params.threads)
    weights = store.load(resident(store.manifest.tensors, params.selector))
    buffers = Buffers.allocate(chunk, model.hidden)
    selector = open_selector(params.selector, model, layout, weights, host, buffers.normed)
    task = Task(
        buffers.ffn_inputs, selector.scales, buffers.ffn_outputs, residency.slots, selector.mask
    )
    if keep_activations:
        task.activations = native.allocate(np.float32, chunk, layout.neurons)
    depth = params.prefetch_depth if params.hot_neuron_threshold < 1 else 0
    ffn = StreamedFfn(selector, residency, compute, task, look_ahead(model.layers, depth))
    if not model.transformer:
        return Replay(store, ffn, buffers, spec.context, weights)
    ops = host.decoder(model, weights, buffers, spec.context)
    return Decoder(store, ffn, buffers, spec.context, weights, ops)
