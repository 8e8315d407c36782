"""Builds an engine from a store and the knobs. engine/memory.py accounts for all it allocates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pinfer_tune.engine.accelerator.placement import Placement
from pinfer_tune.engine.accelerator.scheduler import Scheduler
from pinfer_tune.engine.calibration import Calibration, Skipping
from pinfer_tune.engine.clusters import Clustering, Ints, Ranking
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.embeddings import Embedding, TableFile, ngram_table
from pinfer_tune.engine.ffn import FfnLayer, StreamedFfn
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.lending import Lending
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.profile import Profile
from pinfer_tune.engine.residency import Residency, pin_clusters
from pinfer_tune.engine.selectors import Dense, Predicted, Routed, Selections, Selector
from pinfer_tune.engine.support import check_support, lossy_selector
from pinfer_tune.engine.workspace import Decoder, Parts, Replay, Workspace
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import ClusterCompute, Task
from pinfer_tune.hooks.host import Buffers, Host, Norm, Prediction, RouterVectors, Routing
from pinfer_tune.model.records import Layout
from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import Floats, pad
from pinfer_tune.store.neuron_order import NeuronOrder
from pinfer_tune.store.repair import self_repairing, with_repairs
from pinfer_tune.store.store import Loaded, Store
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


def _hot_sets(spec: EngineSpec, store: Store, clustering: Clustering) -> tuple[Ints, Ints]:
    """The clusters that the host pins, and those that the accelerator does."""
    ranking = Ranking(clustering, Profile(spec.profile).counts(store) if spec.profile else None)
    hot = ranking.order[: ranking.hot(spec.params.hot_neuron_threshold)]
    if not spec.params.accelerator:
        return hot.copy(), np.zeros(0, np.int64)
    placement = Placement(clustering, ranking, spec.params)
    return hot[placement.on_host[: len(hot)]], hot[placement.held[: len(hot)]]


def _open_residency(
    spec: EngineSpec, store: Store, computes: Sequence[ClusterCompute], *, full_context: bool
) -> tuple[Residency, Scheduler | None, Lending]:
    memory = MemoryModel(store.packing, registry.backend(spec.backend), spec.context, 0)
    clustering = memory.clustering(spec.params.cluster_size)
    chunk = min(spec.params.chunk_size, spec.context)
    (on_host, held), source = _hot_sets(spec, store, clustering), store.clusters()
    scheduler = Scheduler(spec.params, clustering, chunk) if spec.params.accelerator else None
    if scheduler:
        scheduler.pin(source, held, np.intersect1d(held, on_host))
    native.lib.pt_os_trim()
    offsets, handles = pin_clusters(source, clustering, on_host, [one.pin for one in computes])
    offsets[held] = np.maximum(offsets[held], 0)  # pinned, though only the scheduler knows where
    lending = Lending.of(memory, spec.params, int((offsets >= 0).sum()), full_context=full_context)
    residency = Residency(clustering, spec.params, (offsets, handles), source, lending.slots(0))
    return residency, scheduler, lending


def _skippings(spec: EngineSpec, store: Store) -> list[Skipping | None]:
    sparsity = spec.params.by_layer("sparsity", len(store.architecture.layers))
    selector = lossy_selector(spec.params.selector)
    if not (selector and any(sparsity)):
        return [None] * len(sparsity)
    assert spec.calibration
    return Calibration(spec.calibration).skippings(selector, store, sparsity)


@dataclass(frozen=True)
class _Resident:
    """What an engine holds once, and all its workspaces use."""

    spec: EngineSpec
    store: Store
    residency: Residency
    scheduler: Scheduler | None
    skippings: list[Skipping | None]
    order: NeuronOrder
    weights: Loaded
    embedding: Embedding | None
    ngram_tables: dict[int, TableFile]


class _FfnBuilder:
    """Builds each layer's selector and task on the resident weights."""

    def __init__(self, resident: _Resident, host: Host, chunk: int) -> None:
        spec, store = resident.spec, resident.store
        self._params, self._model = spec.params, store.architecture
        self._layouts, self._order = store.packing.layouts, resident.order
        self._skippings, self.weights = resident.skippings, resident.weights
        self._slacks = spec.params.by_layer("routing_slack", len(self._layouts))
        self.buffers = Buffers.allocate(chunk, self._model.hidden)
        # Layers of one shape share these.
        self._selections = cache(
            partial(Selections, host, self.buffers.normed, spec.params.most_threads)
        )
        self._dense = cache(partial(Dense, max_tokens=chunk))

    def _biases(self, layer: int, part: str = "gate") -> Floats | None:
        biases, layout = self.weights.optional(f"{layer}.{part}_bias"), self._layouts[layer]
        if biases is None:
            return None
        return pad(biases.reshape(layout.experts, -1), 1, layout.expert_neurons).ravel()

    def _prediction(self, layer: int, norm: Norm) -> Prediction | None:
        model, order = self._model, self._order.ids[layer].ravel() if self._order.ids else None
        if self._params.selector == "gate_first":
            biases = np.full(self._layouts[layer].neurons, -model.relu_threshold, np.float32)
            if (own := self._biases(layer)) is not None:
                biases += own
            gate = self.weights.matrix(f"{layer}.gate_first")
            return Prediction([gate], norm, model.activation, biases, None, order)
        skipping = self._skippings[layer]
        if not skipping or skipping.biases is None:
            return None
        return Prediction(
            skipping.stages, norm, model.activation, skipping.biases, skipping.floors, order
        )

    def _experts(self, layer: int, norm: Norm, residency: Residency) -> Selector:
        ffn, layout = self._model.ffns[layer], self._layouts[layer]
        if not ffn.top_k:
            return self._dense(layout)
        router, resident = self.weights.matrix(f"{layer}.router"), np.ones(ffn.experts, np.float32)
        if ffn.separate_norms:
            norm = Norm.of(self.weights, f"{layer}.router_norm")
        vectors = RouterVectors.of(lambda name: self.weights.optional(f"{layer}.{name}"))
        routing = Routing(router, norm, ffn, vectors, self._slacks[layer], resident)
        selections = self._selections(layout.experts, layout.expert_neurons)
        return Routed(selections, routing, partial(residency.shares, layer))

    def selector(self, layer: int, residency: Residency) -> Selector:
        norm = Norm.of(self.weights, f"{layer}.ffn_norm")
        experts = self._experts(layer, norm, residency)
        if not (prediction := self._prediction(layer, norm)):
            return experts
        return Predicted(experts, self._selections(self._layouts[layer].neurons, 1), prediction)

    def task(self, layer: int, selector: Selector, residency: Residency) -> Task:
        buffers, skipping = self.buffers, self._skippings[layer]
        task = Task(buffers.ffn_inputs, selector.scales, buffers.ffn_outputs, residency.slots)
        task.mask, task.threshold = selector.mask, self._model.relu_threshold
        if (biases := self._biases(layer)) is not None:
            task.biases = self._order.arrange(layer, biases)
        if (biases := self._biases(layer, "up")) is not None:
            task.up_biases = self._order.arrange(layer, biases)
        if skipping and not skipping.stages and skipping.floors is not None:
            task.floors = self._order.arrange(layer, skipping.floors)
        return task

    def constant(self, layer: int) -> Floats | None:
        bias = self.weights.vector(f"{layer}.down_bias") if self._model.biased else None
        skipping = self._skippings[layer]
        if not (skipping and self._params.mean_stand_in):
            return bias
        return skipping.mean if bias is None else skipping.mean + bias

    def down_biases(self, layer: int) -> Floats | None:
        if not self._model.ffns[layer].expert_biases:
            return None
        return self.weights.vector(f"{layer}.down_bias").reshape(-1, self._model.hidden)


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
    residency, scheduler, lending = _open_residency(
        spec, store, [opened[one] for one in layouts], full_context=full_context
    )
    native.lib.pt_os_trim()

    order, skippings = store.neuron_order(), _skippings(spec, store)
    tensors = store.packing.resident(params.selector)
    weights = store.load({name: t for name, t in tensors.items() if name != "order"})
    embedding = Embedding(store, weights) if store.architecture.transformer else None
    tables = {layer: ngram_table(store, layer) for layer in store.architecture.ngrams}
    resident = _Resident(
        spec, store, residency, scheduler, skippings, order, weights, embedding, tables
    )
    own = _workspace(resident, opened, chunk)
    if keep_activations:
        _keep_activations(own.ffn.layers, layouts, chunk)
    return Engine(store, lending, embedding, own, partial(_longer_workspace, resident, opened))


def _longer_workspace(resident: _Resident, opened: Mapping[Layout, Any], chunk: int) -> Workspace:
    return _workspace(resident, {key: one.for_tokens(chunk) for key, one in opened.items()}, chunk)


def _workspace(
    resident: _Resident, opened: Mapping[Layout, ClusterCompute], chunk: int
) -> Workspace:
    spec, store, residency = resident.spec, resident.store, resident.residency
    model = store.architecture.with_kv_type(spec.params.kv_type)
    host = registry.host_of(registry.backend(spec.backend))
    builder = _FfnBuilder(resident, host, chunk)
    weights, buffers, decoder = resident.weights, builder.buffers, None
    if model.transformer:
        decoder = host.decoder(model, weights, buffers, spec.context, spec.params.most_threads)
    layers = []
    for index, layout in enumerate(store.packing.layouts):
        selector, has_shared = builder.selector(index, residency), model.ffns[index].shared_neurons
        layer = FfnLayer(
            selector=selector,
            compute=opened[layout],
            task=builder.task(index, selector, residency),
            run_shared=partial(decoder.run_shared, index) if decoder and has_shared else None,
            constant=builder.constant(index),
            down_biases=builder.down_biases(index),
        )
        layers.append(layer)
    ffn = StreamedFfn(residency, layers, resident.scheduler, spec.params)
    parts = Parts(store, weights, ffn, buffers)
    if not (decoder and resident.embedding):
        return Replay(parts)
    return Decoder(parts, decoder, resident.embedding, resident.ngram_tables)


def _keep_activations(layers: Sequence[FfnLayer], layouts: Sequence[Layout], chunk: int) -> None:
    """The layers take turns with one array."""
    shared = native.allocate(np.float32, chunk * max(layout.neurons for layout in layouts))
    for layer, layout in zip(layers, layouts, strict=True):
        layer.task.activations = shared[: chunk * layout.neurons].reshape(chunk, -1)
