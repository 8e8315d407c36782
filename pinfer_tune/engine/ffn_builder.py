"""Builds each FFN layer's selector and task on the resident weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from pinfer_tune.engine.calibration import Skipping
from pinfer_tune.engine.ffn import FfnLayer
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import Residency
from pinfer_tune.engine.selectors import Dense, Predicted, Routed, Selections, Selector
from pinfer_tune.hooks.backend import ClusterCompute, Task
from pinfer_tune.hooks.host import Buffers, Host, Norm, Prediction, RouterVectors, Routing
from pinfer_tune.model.weight_types import Floats, pad
from pinfer_tune.store.neuron_order import NeuronOrder
from pinfer_tune.store.store import Loaded, Store


@dataclass(frozen=True)
class Resident:
    """What an engine holds once, and all its workspaces use."""

    store: Store
    skippings: list[Skipping | None]
    order: NeuronOrder
    weights: Loaded

    def biases(self, layer: int, part: str) -> Floats | None:
        """[neurons], by original id."""
        biases, layout = (
            self.weights.optional(f"{layer}.{part}_bias"),
            self.store.packing.layouts[layer],
        )
        if biases is None:
            return None
        return pad(biases.reshape(layout.experts, -1), 1, layout.expert_neurons).ravel()

    def arranged_biases(self, layer: int, part: str) -> Floats | None:
        """As in Task."""
        biases = self.biases(layer, part)
        return None if biases is None else self.order.arrange(layer, biases)


class FfnBuilder:
    def __init__(self, resident: Resident, params: Params, host: Host, buffers: Buffers) -> None:
        store, chunk = resident.store, len(buffers.residual)
        self._params, self._model, self._resident = params, store.architecture, resident
        self._layouts, self._order = store.packing.layouts, resident.order
        self._skippings, self.weights, self.buffers = resident.skippings, resident.weights, buffers
        self._slacks = params.by_layer("routing_slack", len(self._layouts))
        # Layers of one shape share these.
        self._selections = cache(
            partial(Selections, host, self.buffers.normed, params.most_threads)
        )
        self._dense = cache(partial(Dense, max_tokens=chunk))

    def _prediction(self, layer: int, norm: Norm) -> Prediction | None:
        model, order = self._model, self._order.ids[layer].ravel() if self._order.ids else None
        if self._params.selector == "gate_first":
            biases = np.full(self._layouts[layer].neurons, -model.relu_threshold, np.float32)
            if (own := self._resident.biases(layer, "gate")) is not None:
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

    def _selector(self, layer: int, residency: Residency) -> Selector:
        norm = Norm.of(self.weights, f"{layer}.ffn_norm")
        experts = self._experts(layer, norm, residency)
        if not (prediction := self._prediction(layer, norm)):
            return experts
        return Predicted(experts, self._selections(self._layouts[layer].neurons, 1), prediction)

    def _task(self, layer: int, selector: Selector, residency: Residency) -> Task:
        buffers, skipping = self.buffers, self._skippings[layer]
        task = Task(buffers.ffn_inputs, selector.scales, buffers.ffn_outputs, residency.slots)
        task.mask, task.threshold = selector.mask, self._model.relu_threshold
        task.biases = self._resident.arranged_biases(layer, "gate")
        task.up_biases = self._resident.arranged_biases(layer, "up")
        if skipping and not skipping.stages and skipping.floors is not None:
            task.floors = self._order.arrange(layer, skipping.floors)
        return task

    def _constant(self, layer: int) -> Floats | None:
        bias = self.weights.vector(f"{layer}.down_bias") if self._model.biased else None
        skipping = self._skippings[layer]
        if not (skipping and self._params.mean_stand_in):
            return bias
        return skipping.mean if bias is None else skipping.mean + bias

    def _down_biases(self, layer: int) -> Floats | None:
        if not self._model.ffns[layer].expert_biases:
            return None
        return self.weights.vector(f"{layer}.down_bias").reshape(-1, self._model.hidden)

    def layer(
        self,
        index: int,
        compute: ClusterCompute,
        residency: Residency,
        run_shared: Callable[[int], None] | None = None,
    ) -> FfnLayer:
        selector = self._selector(index, residency)
        task = self._task(index, selector, residency)
        constant, down_biases = self._constant(index), self._down_biases(index)
        return FfnLayer(selector, compute, task, run_shared, constant, down_biases)
