"""Runs a model straight from the user's file, in float32, to judge a store against.

The tokens pass through one matrix at a time, and each matrix is read in slabs. So every weight is
read once, nothing is written, and the memory does not grow with the model.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pinfer_tune.model.activations import activate
from pinfer_tune.model.checkpoint import Weights
from pinfer_tune.model.spec import ModelSpec, Transformer
from pinfer_tune.model.weight_types import BLOCK, Floats
from pinfer_tune.store.layout import layer_vectors, qkv_rows
from pinfer_tune.system.progress import Update

_SLAB_VALUES = 1 << 18


def _softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


class SourceModel:
    def __init__(self, model: ModelSpec, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._vectors = layer_vectors(model)

    @property
    def _shape(self) -> Transformer:
        assert self._model.transformer
        return self._model.transformer

    def _products(self, name: str, rows: int, x: Floats) -> Iterator[Floats]:
        """[tokens, cols] times a [rows, cols] matrix, for a few of its rows at a time."""
        tokens, cols = x.shape
        step = max(_SLAB_VALUES // max(cols, tokens) // BLOCK, 1) * BLOCK
        for first in range(0, rows, step):
            yield x @ self._weights.read(name, range(first, min(first + step, rows)), range(cols)).T

    def _multiply(self, name: str, rows: int, x: Floats) -> Floats:
        return np.hstack(list(self._products(name, rows, x)))

    def _vector(self, name: str, length: int) -> Floats:
        return self._weights.read(name, range(1), range(length))

    def _biased(self, layer: int, part: str, x: Floats) -> Floats:
        if f"{part}_bias" not in self._vectors:
            return x
        return x + self._vector(f"{layer}.{part}_bias", x.shape[-1])

    def _normed(self, name: str, x: Floats) -> Floats:
        length, centred = x.shape[-1], self._shape.layer_norm
        if centred:
            x = x - x.mean(axis=-1, keepdims=True)
        rms: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._shape.norm_eps)
        x = x / rms * self._vector(name, length)
        if centred:
            x += self._vector(f"{name}_bias", length)
        return x

    def _heads(self, layer: int, part: str, x: Floats, positions: Floats) -> Floats:
        """Queries, keys or values, as [tokens, heads, head_dim]."""
        found = self._multiply(f"{layer}.{part}", qkv_rows(self._model)[part], x)
        found = self._biased(layer, part, found)
        if length := self._vectors.get(f"{part}_norm"):
            found = self._normed(f"{layer}.{part}_norm", found.reshape(-1, length))
        found = found.reshape(len(x), -1, self._shape.head_dim)
        if part == "value":
            return found
        angles = positions[:, None, None] * np.array(self._shape.frequencies, np.float32)
        turned = found[..., : angles.shape[-1]] + 1j * found[..., angles.shape[-1] :]
        turned *= np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def _attention(self, layer: int, x: Floats, positions: Floats) -> Floats:
        shape, indices = self._shape, np.arange(len(x))
        queries, keys, values = (
            self._heads(layer, part, x, positions) for part in ("query", "key", "value")
        )
        behind = indices[:, None] - indices
        unseen = (behind < 0) | (behind > positions[:, None])  # later, or in another passage
        for head in range(shape.heads):
            shared = head // (shape.heads // shape.kv_heads)
            scores = queries[:, head] @ keys[:, shared].T * np.float32(shape.attention_scale)
            scores[unseen] = -np.inf
            queries[:, head] = _softmax(scores) @ values[:, shared]
        out = self._multiply(f"{layer}.out", self._model.hidden, queries.reshape(len(x), -1))
        return self._biased(layer, "out", out)

    def _expert(self, layer: int, expert: int, x: Floats) -> Floats:
        model, prefix = self._model, f"{layer}.{expert}"
        gate = self._multiply(f"{prefix}.{'gate' if model.gated else 'up'}", model.neurons, x)
        activations = activate(model.activation, self._biased(layer, "gate", gate))
        del gate
        if model.relu_threshold:
            activations[activations <= model.relu_threshold] = 0
        if model.gated:
            up = self._multiply(f"{prefix}.up", model.neurons, x)
            activations *= np.maximum(up, 0) if model.activation == "drelu" else up
        down = self._multiply(f"{prefix}.down", model.hidden, activations)
        return self._biased(layer, "down", down)

    def _ffn(self, layer: int, x: Floats) -> Floats:
        model = self._model
        if not model.top_k:
            return self._expert(layer, 0, x)
        scales = _softmax(self._multiply(f"{layer}.router", model.experts, x))
        unchosen = np.argsort(-scales, axis=1, kind="stable")[:, model.top_k :]
        np.put_along_axis(scales, unchosen, 0, axis=1)
        if model.renormalise:
            scales /= scales.sum(axis=1, keepdims=True)
        mixed = np.zeros_like(x)
        for expert in np.flatnonzero(scales.any(axis=0)).tolist():
            tokens = np.flatnonzero(scales[:, expert])
            scale: Floats = scales[tokens, expert][:, None]
            mixed[tokens] += scale * self._expert(layer, expert, x[tokens])
        return mixed

    def _rows(self, name: str, ids: Sequence[int]) -> Floats:
        across = range(self._model.hidden)
        return np.vstack([self._weights.read(name, range(i, i + 1), across) for i in ids])

    def logits(self, passages: Sequence[Sequence[int]], update: Update) -> Iterator[Floats]:
        """[tokens of all the passages, a part of the vocabulary], part after part."""
        shape, layers = self._shape, self._model.layers
        places = [place for passage in passages for place in range(len(passage))]
        state = self._rows("embedding", [token for passage in passages for token in passage])
        state *= shape.embedding_scale
        if shape.learned_positions:
            state += self._rows("positions", places)
        positions = np.array(places, np.float32)
        for layer in range(layers):
            x = self._normed(f"{layer}.attention_norm", state)
            state += shape.residual_scale * self._attention(layer, x, positions)
            x = self._normed(f"{layer}.ffn_norm", state)
            state += shape.residual_scale * self._ffn(layer, x)
            update((layer + 1) / (layers + 1))
        head = "embedding" if shape.tied_head else "head"
        return self._products(head, shape.vocab, self._normed("norm", state) * shape.logit_scale)

    def replayed(self, tokens: int, update: Update) -> Iterator[Floats]:
        """[tokens, hidden], layer after layer: a replay's FFN outputs for its first inputs."""
        layers, hidden = self._model.layers, self._model.hidden
        for layer in range(layers):
            inputs = range(layer * hidden, (layer + 1) * hidden)
            yield self._ffn(layer, self._weights.read("inputs", range(tokens), inputs))
            update((layer + 1) / layers)
