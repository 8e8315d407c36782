"""The host in NumPy: slow, and plain enough to check the C against."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pinfer_tune.engine.mixers import NUMPY_MIXERS
from pinfer_tune.engine.mixers.states import ArrayStates
from pinfer_tune.engine.numpy_blocks import Blocks, expert_weights
from pinfer_tune.hooks.host import Buffers, Norm, Prediction, ResidentWeights, Routing, Selection
from pinfer_tune.model.activations import activate
from pinfer_tune.model.blocks import PANEL, Matrix
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.units import MIB, round_up

_SLAB_VALUES = 1 << 18
_SLAB_BYTES = 16 * MIB  # a slab's temporaries, and the buffers of NumPy's BLAS


def _multiply(matrix: Matrix, x: Floats) -> Floats:
    """[tokens, cols] to [tokens, rows], unpacking a slab at a time to bound the memory."""
    return np.hstack([x @ slab.T for slab in matrix.slabs(_SLAB_VALUES)])


def _apply(norm: Norm, x: Floats) -> Floats:
    x = x if norm.weights is None else x * norm.weights
    return x if norm.bias is None else x + norm.bias


def _blocks(model: ModelSpec, weights: ResidentWeights, prefix: str) -> Blocks:
    return Blocks(
        model,
        multiply=lambda name, x: _multiply(weights.matrix(prefix + name), x),
        vector=lambda name: weights.optional(prefix + name),
    )


class _Decoder:
    def __init__(
        self, model: ModelSpec, weights: ResidentWeights, buffers: Buffers, context: int
    ) -> None:
        self._model, self._buffers, self._ends = model, buffers, _blocks(model, weights, "")
        self._layers = [_blocks(model, weights, f"{i}.") for i in range(len(model.layers))]
        shape = (model.hidden, context, len(buffers.residual))
        self._mixers = [NUMPY_MIXERS[spec.kind](spec, *shape) for spec in model.mixers]
        self._state_sizes = [spec.state_bytes(context) for spec in model.mixers]
        self._shared_output = np.zeros_like(buffers.residual)

    def new_states(self) -> ArrayStates:
        return ArrayStates(self._mixers, self._state_sizes)

    def begin(self, tokens: int) -> None:
        self._shared_output[:tokens] = 0  # a step that failed may have left one there

    def mix(self, layer: int, states: ArrayStates, position: int, tokens: int) -> None:
        blocks, residual = self._layers[layer], self._buffers.residual[:tokens]
        text = (states.layers[layer], position, slice(tokens))
        mixed = self._mixers[layer].run(blocks, blocks.norm("attention_norm", residual), [text])
        residual += blocks.residual_part("attention", mixed)
        self._buffers.normed[:tokens] = blocks.normalise(residual)
        self._buffers.ffn_inputs[:tokens] = blocks.norm("ffn_norm", residual)

    def run_shared(self, layer: int, tokens: int) -> None:
        inputs = self._buffers.ffn_inputs[:tokens]
        self._shared_output[:tokens] = self._layers[layer].shared_expert(inputs)

    def add_ffn(self, layer: int, tokens: int) -> None:
        streamed, shared = self._buffers.ffn_outputs[:tokens], self._shared_output[:tokens]
        output = shared + streamed.astype(np.float32)
        self._buffers.residual[:tokens] += self._layers[layer].residual_part("ffn", output)
        streamed[:] = shared[:] = 0

    def logits(self, token: int) -> Floats:
        assert self._model.transformer
        x = self._ends.norm("norm", self._buffers.residual[token : token + 1])
        scale = np.float32(self._model.transformer.logit_scale)
        return self._ends.multiply("head", x).ravel() * scale


@dataclass(frozen=True)
class _Picker:
    normed: Floats
    selection: Selection
    ranked: bool

    def _list(self, scores: Floats) -> None:
        self.selection.scores[: len(scores)] = np.maximum(scores, 0)
        if self.selection.mask is not None:
            self.selection.mask[: len(scores)] = scores > 0
        best = scores.max(axis=0)
        ids = np.flatnonzero(best > 0)
        self.selection.list_units(
            ids[np.argsort(-best[ids], kind="stable")] if self.ranked else ids
        )

    def _route(self, routing: Routing, tokens: int) -> None:
        logits = _multiply(routing.matrix, _apply(routing.norm, self.normed[:tokens]))
        scores = expert_weights(logits, routing.top_k, renormalise=routing.renormalise)
        if routing.slack and routing.top_k < logits.shape[1]:
            ranked, shares = -np.sort(-logits), scores / scores.sum(axis=1, keepdims=True)
            worth = routing.top_k * shares * (logits - ranked[:, [routing.top_k]])
            lesser = logits < ranked[:, [routing.assured - 1]]
            scores[lesser & (worth < routing.slack * (1 - routing.resident))] = 0
        self._list(scores)

    def _predict(self, rule: Prediction, scales: Floats, tokens: int) -> None:
        experts, parts = scales.shape[1], []
        for expert in range(experts):
            x = _apply(rule.norm, self.normed[:tokens])
            for stage, rows in zip(rule.stages, rule.stage_rows(experts), strict=True):
                x = _multiply(stage.part(expert * round_up(rows, PANEL), rows), x)
            parts.append(x)
        scores, width = np.hstack(parts) + rule.biases, len(rule.biases) // experts
        scale = scales[:tokens].repeat(width, axis=1)
        if rule.floors is not None:
            scores = np.abs(scale * activate(rule.activation, scores)) - rule.floors
        if rule.order is not None:
            scores = scores[:, np.arange(experts).repeat(width) * width + rule.order]
        self._list(scores * (scale != 0))

    def route(self, routing: Routing) -> Callable[[int], None]:
        return partial(self._route, routing)

    def predict(self, prediction: Prediction, scales: Floats) -> Callable[[int], None]:
        return partial(self._predict, prediction, scales)


class NumpyHost:
    name = "numpy"

    def decoder(
        self,
        model: ModelSpec,
        weights: ResidentWeights,
        buffers: Buffers,
        context: int,
        threads: int,
    ) -> _Decoder:
        return _Decoder(model, weights, buffers, context)

    def decoder_bytes(self, model: ModelSpec, context: int, max_tokens: int, threads: int) -> int:
        mixer = max(
            NUMPY_MIXERS[spec.kind](spec, model.hidden, context, max_tokens).scratch_bytes
            for spec in model.distinct_mixers
        )
        shared = max(ffn.shared_neurons for ffn in model.ffns)
        return _SLAB_BYTES + mixer + max_tokens * (4 * model.hidden + 24 * shared)

    def picker(
        self, normed: Floats, selection: Selection, threads: int, *, ranked: bool
    ) -> _Picker:
        return _Picker(normed, selection, ranked)

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return 32 * max_tokens * (units + hidden)
