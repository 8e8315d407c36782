"""The host in NumPy: slow, and plain enough to check the C against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pinfer_tune.engine.mixers import NUMPY_MIXERS
from pinfer_tune.engine.mixers.states import ArrayStates
from pinfer_tune.engine.numpy_blocks import Blocks
from pinfer_tune.engine.numpy_residual import Residual
from pinfer_tune.engine.numpy_routing import Choice
from pinfer_tune.hooks.host import (
    Buffers,
    Norm,
    Prediction,
    ResidentWeights,
    Routing,
    Segment,
    Selection,
)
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
    def multiply_rows(name: str, rows: range | None, x: Floats) -> Floats:
        matrix = weights.matrix(prefix + name)
        return _multiply(matrix.part(rows.start, len(rows)) if rows else matrix, x)

    return Blocks(model, multiply_rows, vector=lambda name: weights.optional(prefix + name))


class _Decoder:
    def __init__(
        self, model: ModelSpec, weights: ResidentWeights, buffers: Buffers, context: int
    ) -> None:
        self._model, self._buffers, self._ends = model, buffers, _blocks(model, weights, "")
        self._layers = [_blocks(model, weights, f"{i}.") for i in range(len(model.layers))]
        shape, self._context = (model.hidden, context, len(buffers.residual)), context
        self._mixers = [NUMPY_MIXERS[spec.kind](spec, *shape) for spec in model.mixers]
        self._block_output = np.zeros_like(buffers.residual)  # of a mixer or a shared expert

    def new_states(self) -> ArrayStates:
        return ArrayStates(self._mixers, self._model, self._context)

    def begin(self, tokens: int) -> None:
        self._residual = Residual(self._model, self._buffers.residual[:tokens])

    def add_ngrams(self, layer: int, segment: Segment, embeddings: Floats) -> None:
        blocks, spec = self._layers[layer], self._model.ngrams[layer]
        own = slice(segment.rows.start, segment.rows.stop)
        self._residual.add_ngrams(blocks, spec, embeddings, segment.states.histories[layer], own)

    def mix(self, layer: int, segments: Sequence[Segment]) -> None:
        for states, position, rows in segments:
            blocks, own = self._layers[layer], slice(rows.start, rows.stop)
            x = blocks.weigh("attention_norm", self._residual.read(blocks, "attention", own))
            text = (states.layers[layer], position, slice(len(rows)))
            self._block_output[own] = self._mixers[layer].run(blocks, x, [text])

    def add_mixer(self, layer: int, tokens: int) -> None:
        blocks = self._layers[layer]
        self._residual.add(blocks, "attention", self._block_output[:tokens])
        self._block_output[:tokens] = 0
        self._buffers.normed[:tokens] = normed = self._residual.read(blocks, "ffn")
        self._buffers.ffn_inputs[:tokens] = blocks.weigh("ffn_norm", normed)

    def run_shared(self, layer: int, tokens: int) -> None:
        normed = self._buffers.normed[:tokens]
        self._block_output[:tokens] = self._layers[layer].shared_expert(normed)

    def add_ffn(self, layer: int, tokens: int) -> None:
        routed, shared = self._buffers.ffn_outputs[:tokens], self._block_output[:tokens]
        self._residual.end_layer(self._layers[layer], routed.astype(np.float32), shared)
        routed[:] = 0

    def logits(self, rows: range, out: Floats) -> None:
        for row, own in zip(rows, out, strict=True):
            normed = self._residual.read(self._ends, "head", slice(row, row + 1))
            x = self._ends.weigh("norm", normed)
            found = self._ends.finish_logits(self._ends.multiply("head", x).ravel())
            own[: len(found)] = found


@dataclass(frozen=True)
class _Picker:
    normed: Floats
    selection: Selection
    ranked: bool

    def _list(self, scores: Floats) -> None:
        self.selection.scores[: len(scores)] = scores
        if self.selection.mask is not None:
            self.selection.mask[: len(scores)] = scores > 0
        best = np.abs(scores).max(axis=0)
        ids = np.flatnonzero(best > 0)
        self.selection.list_units(
            ids[np.argsort(-best[ids], kind="stable")] if self.ranked else ids
        )

    def _route(self, routing: Routing, tokens: int) -> None:
        logits = _multiply(routing.matrix, _apply(routing.norm, self.normed[:tokens]))
        choice = Choice.of(routing.ffn, routing.vectors, logits)
        if routing.slack:
            choice.leave_out(routing.assured, routing.slack * (1 - routing.resident))
        self._list(choice.weights)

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
        self._list(np.maximum(scores, 0) * (scale != 0))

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
        streams = 40 * model.streams.count * model.hidden if model.streams else 0
        return _SLAB_BYTES + mixer + max_tokens * (4 * model.hidden + 24 * shared + streams)

    def picker(
        self, normed: Floats, selection: Selection, threads: int, *, ranked: bool
    ) -> _Picker:
        return _Picker(normed, selection, ranked)

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return 32 * max_tokens * (units + hidden)
