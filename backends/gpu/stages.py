"""The launches for each stage of a layer. Nothing here waits, so any of it can be in a graph."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.backends.gpu.device import Arena, Buffer, Device, Pool, aligned, groups_for
from pinfer_tune.backends.gpu.experts import ACTIVATIONS, ExpertBuffers, ExpertKernels, NeuronRule
from pinfer_tune.backends.gpu.mixers import Call
from pinfer_tune.backends.gpu.products import GROUP, Products
from pinfer_tune.backends.gpu.sizes import logit_rows, mixers_of, scratch_sizes
from pinfer_tune.backends.gpu.weights import load_weights

from pinfer_tune.hooks.device_host import CHOICE, DeviceJob, Part, WeightReader

_WIDE_GROUP = 1024  # for a token's norm, where the device has groups so large


class _Residual(NamedTuple):
    norm_eps: float
    residual_scale: float


class _Router(NamedTuple):
    groups: int
    chosen_groups: int
    renormalise: int
    scale: float


class Stages:
    """Each method works on the rows of `parts`."""

    def __init__(self, device: Device, job: DeviceJob, reader: WeightReader, group: int) -> None:
        assert job.model.transformer
        self._job, self._model, self._shape = job, job.model, job.model.transformer
        self.stream, self.pool, self.mixers = device.stream(), Pool([]), mixers_of(job)
        self.parts: Sequence[Part] = ()
        self.tokens = 0
        self._weights = load_weights(device, job, self.mixers, reader)

        sizes = scratch_sizes(job)
        arena = Arena(device, sum(map(aligned, sizes.values())))
        self.buffers = buffers = {name: arena.take(size) for name, size in sizes.items()}
        self.dense_choices = np.array([[(0, 1)]] * job.max_tokens, CHOICE)
        arena.fill(buffers["dense_choices"], self.dense_choices)
        routed = ExpertBuffers(*(buffers[one.name] for one in fields(ExpertBuffers)))
        dense = replace(routed, choices=buffers["dense_choices"])
        self._expert_buffers = [routed if ffn.top_k else dense for ffn in job.model.ffns]

        self._call = Call.on(device, self.stream, buffers)
        self._multiply = Products(device, self.stream, group).multiply
        of_layout = partial(ExpertKernels, device, self.stream)
        self._experts = cache(partial(of_layout, cluster_neurons=job.cluster_neurons, group=group))
        self._norm_group = (
            min(device.largest_group, _WIDE_GROUP) if job.model.hidden > _WIDE_GROUP else GROUP
        )

    def _add(self, name: str, layer: int, norm: str, *more: Any, **switches: bool) -> None:
        """One of residual.cl's kernels, whose next norm is that one of that layer."""
        defines = dict.fromkeys(("OUTPUT_NORMS", "SEPARATE_NORMS", "SHARED_GATE"), False) | switches
        sizes = {"GROUP": self._norm_group, "HIDDEN": self._model.hidden}
        kernel = self._call.kernel(
            "residual.cl", name, CENTRED=self._shape.layer_norm, **sizes, **defines
        )
        buffers, vectors = self.buffers, self._weights[layer].vectors
        self.stream.launch(
            kernel,
            [self.tokens],
            _Residual(self._shape.norm_eps, self._shape.residual_scale),
            *(buffers["residual"], buffers["normed"], vectors[norm], vectors[f"{norm}_bias"]),
            *(buffers["inputs"], *more),
        )

    def _weighed(self, layer: int, norm: str, rows: range) -> Buffer:
        """Inputs from `normed`, for a block with a norm of its own."""
        vectors, hidden, inputs = (
            self._weights[layer].vectors,
            self._model.hidden,
            self.buffers["other_inputs"],
        )
        self.stream.launch(
            self._call.kernel("elementwise.cl", "weigh"),
            [groups_for(hidden, GROUP), len(rows)],
            *(hidden, rows.start, self.buffers["normed"]),
            *(vectors[norm], vectors.get(f"{norm}_bias"), inputs),
        )
        return inputs

    def _ffn_inputs(self, layer: int, norm: str) -> Buffer:
        if self._model.ffns[layer].separate_norms:
            return self._weighed(layer, norm, range(self.tokens))
        return self.buffers["inputs"]

    def normalise(self, layer: int, norm: str) -> None:
        self._add("add_mixer", layer, norm, None, None)

    def mix(self, layer: int) -> None:
        buffers, weights, outputs = (
            self.buffers,
            self._weights[layer],
            self.buffers["block_outputs"],
        )
        self._multiply(
            weights.projections["mixer_in"], buffers["inputs"], buffers["products"], self.tokens
        )
        for part in self.parts:
            self.mixers[layer].run(
                self._call, weights.vectors, part.states.layers[layer], part.rows
            )
            if part.saves_checkpoint:
                part.states.save_checkpoint(layer)
        self._multiply(
            weights.projections["mixer_out"], buffers["inner_inputs"], outputs, self.tokens
        )
        norm = weights.vectors["attention_output_norm"]
        self._add("add_mixer", layer, "ffn_norm", outputs, norm, OUTPUT_NORMS=norm is not None)

    def route(self, layer: int) -> None:
        self._route(layer, self._ffn_inputs(layer, "router_norm"), self.buffers["choices"])

    def guess(self, layer: int) -> None:
        """From an earlier layer's input."""
        norm = "router_norm" if self._model.ffns[layer].separate_norms else "ffn_norm"
        self._route(layer, self._weighed(layer, norm, range(1)), self.buffers["guesses"])

    def _route(self, layer: int, inputs: Buffer, choices: Buffer) -> None:
        ffn, weights = self._model.ffns[layer], self._weights[layer]
        logits = self.buffers["products"]
        self._multiply(weights.projections["router"], inputs, logits, self.tokens)
        sizes = {"EXPERTS": ffn.experts, "TOP_K": ffn.top_k, "GROUPED": ffn.groups > 1}
        self.stream.launch(
            self._call.kernel("router.cl", "route", **sizes),
            [self.tokens],
            _Router(ffn.groups, ffn.chosen_groups, ffn.renormalise, ffn.routed_scale),
            *(logits, weights.vectors["selection_bias"], weights.vectors["expert_scales"]),
            choices,
        )

    def run_experts(self, layer: int, jobs: NDArray[np.int32] | None = None) -> None:
        """The clusters of the table that is on the device. Only many tokens have jobs."""
        vectors, kernels = self._weights[layer].vectors, self._experts(self._job.layouts[layer])
        rule = NeuronRule(self._model.relu_threshold, vectors["gate_bias"], vectors["up_bias"])
        common, top_k = (self.pool, self._expert_buffers[layer], rule), self._top_k(layer)
        if jobs is None:
            kernels.run_few(*common, self.tokens, top_k)
        else:
            kernels.run_many(*common, jobs, top_k)

    def _top_k(self, layer: int) -> int:
        return self._model.ffns[layer].top_k or 1

    def run_shared(self, layer: int) -> None:
        buffers, projections = self.buffers, self._weights[layer].projections
        neurons, products = self._model.ffns[layer].shared_neurons, buffers["products"]
        inputs, inner = self._ffn_inputs(layer, "shared_norm"), buffers["inner_inputs"]
        self._multiply(projections["shared_in"], inputs, products, self.tokens)
        self.stream.launch(
            self._call.kernel("elementwise.cl", "gate"),
            [groups_for(neurons, GROUP), self.tokens],
            *(neurons, ACTIVATIONS.index(self._model.activation), products, inner),
        )
        self._multiply(projections["shared_out"], inner, buffers["block_outputs"], self.tokens)

    def add_ffn(self, layer: int, with_cpu: bool) -> None:
        ffn, buffers, vectors = self._model.ffns[layer], self.buffers, self._weights[layer].vectors
        self._add(
            "add_ffn",
            layer + 1,
            "attention_norm" if layer + 1 < len(self._model.layers) else "norm",
            *(self._top_k(layer), self._expert_buffers[layer].choices, buffers["pair_outputs"]),
            buffers["cpu_outputs"] if with_cpu else None,
            *(vectors["down_bias"], vectors["routed_output_norm"]),
            buffers["block_outputs"] if ffn.shared_neurons else None,
            buffers["other_inputs" if ffn.separate_norms else "inputs"],
            *(vectors["shared_output_gate"], vectors["shared_output_norm"]),
            *(vectors["ffn_output_norm"], vectors["layer_scale"]),
            OUTPUT_NORMS=self._model.layers[layer].output_norms,
            SEPARATE_NORMS=ffn.separate_norms,
            SHARED_GATE=ffn.shared_output_gate,
        )

    def head(self, rows: range) -> None:
        self._multiply(
            self._weights[-1].projections["head"],
            *(self._weighed(-1, "norm", rows), self.buffers["products"], len(rows)),
            stride=logit_rows(self._job)[1],
            scale=self._shape.logit_scale,
            cap=self._shape.logit_cap,
        )
