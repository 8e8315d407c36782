"""Builds an engine from a store and the knobs. engine/memory.py accounts for all it allocates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pinfer_tune.engine.accelerator.placement import Placement
from pinfer_tune.engine.accelerator.scheduler import Scheduler
from pinfer_tune.engine.calibration import Calibration, Skipping
from pinfer_tune.engine.clusters import Clustering, Ints, Ranking
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.device_assembly import assemble_on_device
from pinfer_tune.engine.embeddings import Embedding, TableFile, ngram_table
from pinfer_tune.engine.ffn import FfnLayer, StreamedFfn
from pinfer_tune.engine.ffn_builder import FfnBuilder, Resident
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.lending import Lending
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.profile import Profile
from pinfer_tune.engine.residency import Residency, pin_clusters
from pinfer_tune.engine.support import check_support, lossy_selector
from pinfer_tune.engine.workspace import Decoder, Parts, Replay, Workspace
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import ClusterCompute
from pinfer_tune.hooks.host import Buffers
from pinfer_tune.model.records import Layout
from pinfer_tune.model.spec import Activation
from pinfer_tune.store.repair import self_repairing, with_repairs
from pinfer_tune.store.store import Store
from pinfer_tune.system import native


@dataclass(frozen=True)
class EngineSpec:
    """All that decides what an engine does. It can be sent to a worker."""

    store: Path
    profile: Path | None  # without one, all neurons count alike
    backend: str  # the CPU's; an accelerator is among the params
    context: int
    params: Params
    calibration: Path | None = None  # of a lossy selector


def _hot_sets(params: Params, clustering: Clustering, ranking: Ranking) -> tuple[Ints, Ints]:
    """The clusters that the host pins, and those that the accelerator does."""
    hot = ranking.order[: ranking.hot(params.hot_neuron_threshold)]
    if not params.accelerator:
        return hot.copy(), np.zeros(0, np.int64)
    placement = Placement(clustering, ranking, params)
    return hot[placement.on_host[: len(hot)]], hot[placement.held[: len(hot)]]


def _open_residency(
    store: Store,
    memory: MemoryModel,
    params: Params,
    ranking: Ranking,
    computes: Sequence[ClusterCompute],
    *,
    full_context: bool,
) -> tuple[Residency, Scheduler | None, Lending]:
    clustering = memory.clustering(params.cluster_size)
    chunk = min(params.chunk_size, memory.context)
    (on_host, held), source = _hot_sets(params, clustering, ranking), store.clusters()
    scheduler = Scheduler(params, clustering, chunk) if params.accelerator else None
    if scheduler:
        scheduler.pin(source, held, np.intersect1d(held, on_host))
    native.lib.pt_os_trim()
    offsets, handles = pin_clusters(source, clustering, on_host, [one.pin for one in computes])
    offsets[held] = np.maximum(offsets[held], 0)  # pinned, though only the scheduler knows where
    lending = Lending.of(memory, params, int((offsets >= 0).sum()), full_context=full_context)
    residency = Residency(clustering, params, (offsets, handles), source, lending.slots(0))
    return residency, scheduler, lending


def _skippings(spec: EngineSpec, store: Store) -> list[Skipping | None]:
    sparsity = spec.params.by_layer("sparsity", len(store.architecture.layers))
    selector = lossy_selector(spec.params.selector)
    if not (selector and any(sparsity)):
        return [None] * len(sparsity)
    assert spec.calibration
    return Calibration(spec.calibration).skippings(selector, store, sparsity)


@dataclass(frozen=True)
class _Shared:
    """What all the workspaces of an engine on the CPU use."""

    spec: EngineSpec
    resident: Resident
    residency: Residency
    scheduler: Scheduler | None
    embedding: Embedding | None
    ngram_tables: dict[int, TableFile]


def open_engine(
    spec: EngineSpec,
    *,
    keep_activations: bool = False,
    activation: Activation | None = None,
    full_context: bool = False,
) -> Engine:
    """`activation` replaces the model's own, for a spec whose selector skips no neurons.

    With `full_context`, the cache is always as small as it is beside a full KV cache.
    """
    return with_repairs(partial(_assemble, spec, keep_activations, activation, full_context))


def _assemble(
    spec: EngineSpec, keep_activations: bool, activation: Activation | None, full_context: bool
) -> Engine:
    store = self_repairing(Store.open(spec.store))
    backend, params, layouts = registry.backend(spec.backend), spec.params, store.packing.layouts
    check_support(backend, store.packing, params)

    # Residency comes first: its temporaries are gone before the rest is allocated.
    chunk = min(params.chunk_size, spec.context)
    computed = {one: replace(one, activation=activation or one.activation) for one in layouts}
    opened = {
        one: backend.open(layout, chunk, params.most_threads) for one, layout in computed.items()
    }
    memory, computes = (
        MemoryModel(store.packing, backend, spec.context, 0),
        [opened[one] for one in layouts],
    )
    counts = Profile(spec.profile).counts(store) if spec.profile else None
    ranking = Ranking(memory.clustering(params.cluster_size), counts)
    del counts
    if params.whole_token:
        if keep_activations or activation:
            raise ValueError("only the CPU reports or replaces activations")
        return assemble_on_device(
            store, memory, params, ranking, computes, full_context=full_context
        )
    residency, scheduler, lending = _open_residency(
        store, memory, params, ranking, computes, full_context=full_context
    )
    del ranking
    native.lib.pt_os_trim()

    order, skippings = store.neuron_order(), _skippings(spec, store)
    tensors = store.packing.resident(params.selector)
    weights = store.load({name: t for name, t in tensors.items() if name != "order"})
    embedding = Embedding(store, weights) if store.architecture.transformer else None
    tables = {layer: ngram_table(store, layer) for layer in store.architecture.ngrams}
    resident = Resident(store, skippings, order, weights)
    shared = _Shared(spec, resident, residency, scheduler, embedding, tables)
    own = _workspace(shared, opened, chunk)
    if keep_activations:
        _keep_activations(own.ffn.layers, layouts, chunk)
    return Engine(store, lending, embedding, own, partial(_longer_workspace, shared, opened))


def _longer_workspace(shared: _Shared, opened: Mapping[Layout, Any], chunk: int) -> Workspace:
    return _workspace(shared, {key: one.for_tokens(chunk) for key, one in opened.items()}, chunk)


def _workspace(shared: _Shared, opened: Mapping[Layout, ClusterCompute], chunk: int) -> Workspace:
    spec, store, weights = shared.spec, shared.resident.store, shared.resident.weights
    model = store.architecture.with_kv_type(spec.params.kv_type)
    host, buffers = (
        registry.host_of(registry.backend(spec.backend)),
        Buffers.allocate(chunk, model.hidden),
    )
    builder, decoder = FfnBuilder(shared.resident, spec.params, host, buffers), None
    if model.transformer:
        decoder = host.decoder(model, weights, buffers, spec.context, spec.params.most_threads)
    layers = []
    for index, layout in enumerate(store.packing.layouts):
        has_shared = model.ffns[index].shared_neurons
        run_shared = partial(decoder.run_shared, index) if decoder and has_shared else None
        layers.append(builder.layer(index, opened[layout], shared.residency, run_shared))
    ffn = StreamedFfn(shared.residency, layers, shared.scheduler, spec.params)
    parts = Parts(store, weights, ffn, buffers)
    if not (decoder and shared.embedding):
        return Replay(parts)
    return Decoder(parts, decoder, shared.embedding, shared.ngram_tables)


def _keep_activations(layers: Sequence[FfnLayer], layouts: Sequence[Layout], chunk: int) -> None:
    """The layers take turns with one array."""
    shared = native.allocate(np.float32, chunk * max(layout.neurons for layout in layouts))
    for layer, layout in zip(layers, layouts, strict=True):
        layer.task.activations = shared[: chunk * layout.neurons].reshape(chunk, -1)
