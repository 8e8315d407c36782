"""Host operations in NumPy: slow, and plain enough to check the C against."""

from collections.abc import Callable

import numpy as np

from pinfer_tune import native
from pinfer_tune.engine.host import Buffers, Scoring, Selection
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import PANEL, Floats, Matrix
from pinfer_tune.model.store import Loaded
from pinfer_tune.model.tensors import qkv_rows
from pinfer_tune.units import MIB, round_up

_SLAB_VALUES = 1 << 18
_SLAB_BYTES = 16 * MIB  # a slab's temporaries, and the buffers of NumPy's BLAS


def _multiply(matrix: Matrix, x: Floats) -> Floats:
    """[tokens, cols] to [tokens, rows], unpacking a slab at a time to bound the memory."""
    step = round_up(_SLAB_VALUES // matrix.cols + 1, PANEL)
    return np.hstack([x @ matrix.unpack(row, step).T for row in range(0, matrix.rows, step)])


def _softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


class _Decoder:
    def __init__(
        self, model: Architecture, weights: Loaded, buffers: Buffers, context: int
    ) -> None:
        assert model.transformer
        self._shape = shape = model.transformer
        self._weights, self._buffers = weights, buffers
        self._widths = list(qkv_rows(model).values())
        self._keys, self._values = native.allocate(
            np.float16, 2, model.layers, context, shape.kv_heads, shape.head_dim
        )

    def _normalise(self, x: Floats) -> Floats:
        rms: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._shape.norm_eps)
        return x / rms

    def _rotate(self, heads: Floats, positions: Floats) -> Floats:
        angles = positions[:, None, None] * np.array(self._shape.frequencies, np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        a, b = np.split(heads, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _split_heads(self, qkv: Floats) -> list[Floats]:
        parts = []
        for width in self._widths:
            parts.append(qkv[:, :width].reshape(len(qkv), -1, self._shape.head_dim))
            qkv = qkv[:, round_up(width, PANEL) :]
        return parts

    def attend(self, layer: int, position: int, tokens: int) -> None:
        shape, weights, end = self._shape, self._weights, position + tokens
        state = self._buffers.state[:tokens]
        x = self._normalise(state) * weights.vector(f"{layer}.attention_norm")
        queries, keys, values = self._split_heads(_multiply(weights.matrix(f"{layer}.qkv"), x))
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
        state += shape.residual_scale * out
        self._buffers.normed[:tokens] = normed = self._normalise(state)
        self._buffers.ffn_inputs[:tokens] = normed * weights.vector(f"{layer}.ffn_norm")

    def merge(self, tokens: int) -> None:
        self._buffers.state[:tokens] += (
            self._shape.residual_scale * self._buffers.ffn_outputs[:tokens]
        )
        self._buffers.ffn_outputs[:tokens] = 0

    def logits(self, token: int) -> Floats:
        x = self._normalise(self._buffers.state[token : token + 1]) * self._weights.vector("norm")
        return _multiply(self._weights.matrix("head"), x).ravel() * np.float32(
            self._shape.logit_scale
        )


class NumpyHost:
    def decoder(
        self, model: Architecture, weights: Loaded, buffers: Buffers, context: int
    ) -> _Decoder:
        return _Decoder(model, weights, buffers, context)

    def picker(
        self, scoring: Scoring, normed: Floats, selection: Selection, *, ranked: bool
    ) -> Callable[[int, int], None]:
        def pick(layer: int, tokens: int) -> None:
            scores = _multiply(scoring.matrices[layer], normed[:tokens] * scoring.norms[layer])
            if scoring.top_k:
                losers = np.argsort(-scores, axis=1, kind="stable")[:, scoring.top_k :]
                np.put_along_axis(scores, losers, -np.inf, axis=1)
                scores = _softmax(scores)
            selection.scores[:tokens] = np.maximum(scores, 0)
            if selection.mask is not None:
                selection.mask[:tokens] = scores > 0
            best = scores.max(axis=0)
            ids = np.flatnonzero(best > 0)
            selection.list_units(ids[np.argsort(-best[ids], kind="stable")] if ranked else ids)

        return pick

    def kv_bytes(self, model: Architecture, context: int) -> int:
        return 2 * 2 * model.layers * context * qkv_rows(model)["key"]

    def scratch_bytes(self, model: Architecture, context: int, max_tokens: int) -> int:
        assert model.transformer
        widths = sum(qkv_rows(model).values()) + model.hidden + context
        return _SLAB_BYTES + 16 * (max_tokens * widths + context * model.transformer.head_dim)

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return 16 * max_tokens * (units + hidden)
