"""Host operations in NumPy: slow, and plain enough to check the C against."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pinfer_tune.engine.host import Buffers, Norm, Prediction, Routing, Selection
from pinfer_tune.model.activations import activate
from pinfer_tune.model.blocks import PANEL, Matrix
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.layout import qkv_rows
from pinfer_tune.store.store import Loaded
from pinfer_tune.system import native
from pinfer_tune.system.units import MIB, round_up

_SLAB_VALUES = 1 << 18
_SLAB_BYTES = 16 * MIB  # a slab's temporaries, and the buffers of NumPy's BLAS


def _multiply(matrix: Matrix, x: Floats, first: int = 0, rows: int | None = None) -> Floats:
    """[tokens, cols] to [tokens, rows], unpacking a slab at a time to bound the memory."""
    step, end = round_up(_SLAB_VALUES // matrix.cols + 1, PANEL), first + (rows or matrix.rows)
    slabs = (matrix.unpack(row, min(step, end - row)) for row in range(first, end, step))
    return np.hstack([x @ slab.T for slab in slabs])


def _apply(norm: Norm, x: Floats) -> Floats:
    x = x if norm.weights is None else x * norm.weights
    return x if norm.bias is None else x + norm.bias


def _softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


class _Decoder:
    def __init__(self, model: ModelSpec, weights: Loaded, buffers: Buffers, context: int) -> None:
        assert model.transformer
        self._shape = shape = model.transformer
        self._weights, self._buffers = weights, buffers
        self._widths = qkv_rows(model)
        self._keys, self._values = native.allocate(
            np.float16, 2, model.layers, context, shape.kv_heads, shape.head_dim
        )

    def _normalise(self, x: Floats) -> Floats:
        if self._shape.layer_norm:
            x = x - x.mean(axis=-1, keepdims=True)
        rms: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._shape.norm_eps)
        return x / rms

    def _rotate(self, heads: Floats, positions: Floats) -> Floats:
        angles = positions[:, None, None] * np.array(self._shape.frequencies, np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        a, b = np.split(heads, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _adjust(self, name: str, x: Floats) -> Floats:
        """Applies a projection's bias and norm to its result."""
        x = _apply(Norm(bias=self._weights.optional(f"{name}_bias")), x)
        if (norm := self._weights.optional(f"{name}_norm")) is None:
            return x
        return (self._normalise(x.reshape(-1, len(norm))) * norm).reshape(x.shape)

    def _project(self, layer: int, x: Floats) -> list[Floats]:
        """Queries, keys and values, each [tokens, heads, head_dim]."""
        parts, first = [], 0
        for part, width in self._widths.items():
            if (name := f"{layer}.{part}") in self._weights:
                found = _multiply(self._weights.matrix(name), x)
            else:
                found = _multiply(self._weights.matrix(f"{layer}.qkv"), x, first, width)
            parts.append(self._adjust(name, found).reshape(len(x), -1, self._shape.head_dim))
            first += round_up(width, PANEL)
        return parts

    def attend(self, layer: int, position: int, tokens: int) -> None:
        shape, weights, end = self._shape, self._weights, position + tokens
        state = self._buffers.state[:tokens]
        x = _apply(Norm.of(weights, f"{layer}.attention_norm"), self._normalise(state))
        queries, keys, values = self._project(layer, x)
        positions = np.arange(position, end, dtype=np.float32)
        queries = self._rotate(queries, positions) * np.float32(shape.attention_scale)
        self._keys[layer, position:end] = self._rotate(keys, positions)
        self._values[layer, position:end] = values

        attended, future = np.empty_like(queries), np.arange(end) > positions[:, None]
        for head in range(shape.heads):
            shared = head // (shape.heads // shape.kv_heads)
            scores = queries[:, head] @ self._keys[layer, :end, shared].T
            scores[future] = -np.inf
            attended[:, head] = _softmax(scores) @ self._values[layer, :end, shared]

        out = _multiply(weights.matrix(f"{layer}.out"), attended.reshape(tokens, -1))
        state += shape.residual_scale * self._adjust(f"{layer}.out", out)
        self._buffers.normed[:tokens] = normed = self._normalise(state)
        self._buffers.ffn_inputs[:tokens] = _apply(Norm.of(weights, f"{layer}.ffn_norm"), normed)

    def merge(self, tokens: int) -> None:
        self._buffers.state[:tokens] += (
            self._shape.residual_scale * self._buffers.ffn_outputs[:tokens]
        )
        self._buffers.ffn_outputs[:tokens] = 0

    def logits(self, token: int) -> Floats:
        x = self._normalise(self._buffers.state[token : token + 1])
        logits = _multiply(self._weights.matrix("head"), _apply(Norm.of(self._weights, "norm"), x))
        return logits.ravel() * np.float32(self._shape.logit_scale)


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
        losers = np.argsort(-logits, axis=1, kind="stable")[:, routing.top_k :]
        np.put_along_axis(scores := _softmax(logits), losers, 0, axis=1)
        shares = scores / scores.sum(axis=1, keepdims=True)
        scores = shares if routing.renormalise else scores
        if tokens == 1 and losers.size:
            worth = routing.top_k * shares * (logits - logits[0, losers[0, 0]])
            lesser = logits < np.sort(logits)[0, -routing.assured]
            scores[lesser & (worth < routing.slack * (1 - routing.resident))] = 0
        self._list(scores)

    def _predict(self, rule: Prediction, scales: Floats, tokens: int) -> None:
        experts, parts = scales.shape[1], []
        for expert in range(experts):
            x = _apply(rule.norm, self.normed[:tokens])
            for stage, rows in zip(rule.stages, rule.stage_rows(experts), strict=True):
                x = _multiply(stage, x, expert * round_up(rows, PANEL), rows)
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
    def decoder(
        self, model: ModelSpec, weights: Loaded, buffers: Buffers, context: int
    ) -> _Decoder:
        return _Decoder(model, weights, buffers, context)

    def picker(self, normed: Floats, selection: Selection, *, ranked: bool) -> _Picker:
        return _Picker(normed, selection, ranked)

    def kv_bytes(self, model: ModelSpec, context: int) -> int:
        return 2 * 2 * model.layers * context * qkv_rows(model)["key"]

    def scratch_bytes(self, model: ModelSpec, context: int, max_tokens: int) -> int:
        assert model.transformer
        widths = sum(qkv_rows(model).values()) + model.hidden + context
        return _SLAB_BYTES + 16 * (max_tokens * widths + context * model.transformer.head_dim)

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return 32 * max_tokens * (units + hidden)
