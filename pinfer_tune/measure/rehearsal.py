"""Runs each kind of a model's layers on a device, on weights of 0, to load all its kernels."""

from dataclasses import dataclass, replace

import numpy as np

from pinfer_tune.engine.device_plan import DevicePlan
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.device_host import Part
from pinfer_tune.model.blocks import PANEL, Matrix, matrix_bytes
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.layout import Packing

REHEARSED_TOKENS = 24  # a prompt of so many takes other kernels than one token does


@dataclass(frozen=True)
class _Zeros:
    """A WeightReader."""

    plan: DevicePlan

    def matrix(self, name: str) -> Matrix:
        packing, quant = self.plan.packing, self.plan.job.quants[name]
        whole, _, rows = packing.fused_parts.get(name) or (name, 0, packing.tensors[name].rows)
        cols = packing.tensors[whole].cols
        return Matrix(np.zeros(matrix_bytes(quant, rows, cols), np.uint8), quant, rows, cols)

    def optional(self, name: str) -> Floats | None:
        tensor = self.plan.packing.tensors.get(name)
        return np.zeros(tensor.cols, np.float32) if tensor else None


def distinct_layers(packing: Packing) -> Packing:
    """With one of each kind of layer, and hardly any vocabulary."""
    model, kept = packing.model, dict[object, int]()
    for index, layer in enumerate(model.layers):
        quants = [packing.quant_of(f"{index}.{name}") for name in model.layer_matrices(index)]
        kept.setdefault((layer, packing.layouts[index], *quants), index)
    numbers = {str(old): str(new) for new, old in enumerate(kept.values())} | {"": ""}
    named = ((*name.rpartition("."), quant) for name, quant in packing.own_quants.items())
    own = {numbers[at] + dot + part: quant for at, dot, part, quant in named if at in numbers}
    model = replace(model, layers=tuple(model.layers[index] for index in kept.values()))
    return replace(packing, model=model.with_transformer(vocab=PANEL), own_quants=own)


def rehearsal_params(accelerator: str, packing: Packing) -> Params:
    return Params(
        cluster_size=packing.layout.expert_neurons,
        cache_size=0,
        hot_neuron_threshold=1,
        prefetch_depth=0,
        threads=1,
        selector=packing.model.selectors[0],
        accelerator=accelerator,
        offload="token",
    )


def rehearse(accelerator: str, packing: Packing) -> int:
    """Returns the device memory that it took. No cluster is placed, so none is computed."""
    host = registry.device_host(accelerator)
    assert host
    plan = DevicePlan.of(packing, rehearsal_params(accelerator, packing), 2 * REHEARSED_TOKENS)
    decoder = host.device_decoder(plan.job, _Zeros(plan), 0)
    states = decoder.new_states()
    for tokens in (1, 1, REHEARSED_TOKENS):
        decoder.begin([Part(states, 0, range(tokens), saves_checkpoint=False)])
        for layer in range(len(plan.job.layouts)):
            if layer not in plan.job.cpu_mixers:
                decoder.mix(layer)
            decoder.start_experts(layer, report=True)
            decoder.choices()
            decoder.add_ffn(layer, with_cpu=False)
        decoder.logits(range(1), np.zeros((1, PANEL), np.float32))
    return plan.needs.weights_bytes
