"""Runs a model straight from the user's file, in float32, to judge a store against.

The tokens pass through one matrix at a time, and each matrix is read in slabs. So nothing is
written, the memory does not grow with the model, and only a shared expert is read more than once.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from pinfer_tune.engine.mixers import NUMPY_MIXERS
from pinfer_tune.engine.numpy_blocks import Blocks
from pinfer_tune.engine.numpy_residual import Residual
from pinfer_tune.engine.numpy_routing import Choice
from pinfer_tune.hooks.host import RouterVectors
from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.checkpoint import Weights
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.places import head_shapes, layer_shapes
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import BLOCK, K_BLOCK, Floats
from pinfer_tune.system.progress import Update

_SLAB_VALUES = 1 << 18


def _spans(passages: Sequence[Sequence[int]]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(map(len, passages), initial=0))]


class SourceModel:
    def __init__(self, model: ModelSpec, weights: Weights) -> None:
        self._model, self._weights = model, weights

    def _products(self, name: str, rows: range, x: Floats) -> Iterator[Floats]:
        """[tokens, cols] times some rows of a matrix, a few of them at a time."""
        tokens, cols = x.shape
        step = max(_SLAB_VALUES // max(cols, tokens) // BLOCK, 1) * BLOCK
        for first in range(0, len(rows), step):
            yield x @ self._weights.read(name, rows[first : first + step], range(cols)).T

    def _blocks(self, prefix: str, shapes: dict[str, tuple[int, ...]]) -> Blocks:
        def multiply_rows(name: str, rows: range | None, x: Floats) -> Floats:
            return np.hstack([*self._products(prefix + name, rows or range(shapes[name][0]), x)])

        @cache
        def vector(name: str) -> Floats | None:
            if name not in shapes:
                return None
            return self._weights.read(prefix + name, range(1), range(*shapes[name])).ravel()

        return Blocks(self._model, multiply_rows, vector)

    def _layer(self, layer: int) -> Blocks:
        return self._blocks(f"{layer}.", layer_shapes(self._model, layer))

    def _expert(self, blocks: Blocks, layer: int, expert: int, x: Floats) -> Floats:
        """A few neurons at a time, since the tokens' activations of all of them may be large."""
        model, ffn, across = self._model, self._model.ffns[layer], range(self._model.hidden)

        def linear(part: str, rows: range, cols: range, x: Floats) -> Floats:
            return x @ self._weights.read(f"{layer}.{expert}.{part}", rows, cols).T

        def biased(part: str, rows: range, x: Floats) -> Floats:
            biases = blocks.vector(f"{part}_bias")
            return x if biases is None else x + biases.reshape(ffn.experts, -1)[expert, rows]

        step = max(_SLAB_VALUES // max(x.shape) // K_BLOCK, 1) * K_BLOCK
        output = np.zeros_like(x)
        for first in range(0, ffn.neurons, step):
            slab = range(first, min(first + step, ffn.neurons))
            up = biased("up", slab, linear("up", slab, across, x))
            gate = biased("gate", slab, linear("gate", slab, across, x) if model.gated else up)
            activations = activate(model.activation, gate, model.relu_threshold)
            if model.gated:
                activations *= activate_up(model.activation, up)
            output += linear("down", across, slab, activations)
        return biased("down", across, output)

    def _routed(self, blocks: Blocks, layer: int, normed: Floats) -> Floats:
        """The output of a layer's experts, apart from a shared one."""
        ffn, x = self._model.ffns[layer], blocks.weigh("ffn_norm", normed)
        mixed, scales = np.zeros_like(x), np.ones((len(x), 1), np.float32)
        if ffn.top_k:
            inputs = blocks.weigh("router_norm", normed) if ffn.separate_norms else x
            logits = blocks.multiply("router", inputs)
            scales = Choice.of(ffn, RouterVectors.of(blocks.vector), logits).weights
        for expert in np.flatnonzero(scales.any(axis=0)).tolist():
            tokens = np.flatnonzero(scales[:, expert])
            output = self._expert(blocks, layer, expert, x[tokens])
            mixed[tokens] += scales[tokens, expert][:, None] * output
        return mixed

    def _shared(self, blocks: Blocks, layer: int, normed: Floats) -> Floats:
        if not (neurons := self._model.ffns[layer].shared_neurons):
            return np.zeros_like(normed)
        batches = math.ceil(len(normed) * neurons / (4 * _SLAB_VALUES))
        return np.vstack([blocks.shared_expert(x) for x in np.array_split(normed, batches)])

    def _rows(self, name: str, ids: Sequence[int], length: int = 0) -> Floats:
        across = range(length or self._model.hidden)
        return np.vstack([self._weights.read(name, range(i, i + 1), across) for i in ids])

    def _add_ngrams(
        self, blocks: Blocks, layer: int, residual: Residual, passages: Sequence[Sequence[int]]
    ) -> None:
        model, spec = self._model, self._model.ngrams[layer]
        assert model.streams
        ids = np.vstack([spec.rows_of((), passage) for passage in passages]).ravel().tolist()
        embeddings = self._rows(f"{layer}.{TABLE}", ids, spec.row_length).reshape(-1, spec.width)
        for rows in _spans(passages):
            history = np.zeros(spec.state_bytes(model.hidden, model.streams.count), np.uint8)
            residual.add_ngrams(blocks, spec, embeddings, history.view(np.float32), rows)

    def logits(self, passages: Sequence[Sequence[int]], update: Update) -> Iterator[Floats]:
        """[tokens of all the passages, a part of the vocabulary], part after part."""
        model, shape, lengths = self._model, self._model.transformer, [*map(len, passages)]
        assert shape
        embeddings = self._rows("embedding", [token for passage in passages for token in passage])
        embeddings *= shape.embedding_scale
        if shape.learned_positions:
            embeddings += self._rows("positions", [place for n in lengths for place in range(n)])
        residual = Residual(model, embeddings)
        for layer, spec in enumerate(model.mixers):
            blocks = self._layer(layer)
            if layer in model.ngrams:
                self._add_ngrams(blocks, layer, residual, passages)
            mixer = NUMPY_MIXERS[spec.kind](spec, model.hidden, max(lengths), len(embeddings))
            texts = [(mixer.new_exact_state(), 0, rows) for rows in _spans(passages)]
            x = blocks.weigh("attention_norm", residual.read(blocks, "attention"))
            residual.add(blocks, "attention", mixer.run(blocks, x, texts))
            x = residual.read(blocks, "ffn")
            routed = self._routed(blocks, layer, x)
            residual.end_layer(blocks, routed, self._shared(blocks, layer, x))
            update((layer + 1) / (len(model.layers) + 1))
        ends = self._blocks("", head_shapes(model))
        x = ends.weigh("norm", residual.read(ends, "head"))
        products = self._products("embedding" if shape.tied_head else "head", range(shape.vocab), x)
        return map(ends.finish_logits, products)

    def replayed(self, tokens: int, update: Update) -> Iterator[Floats]:
        """[tokens, hidden], layer after layer: a replay's FFN outputs for its first inputs."""
        layers, hidden = len(self._model.layers), self._model.hidden
        for layer in range(layers):
            inputs = range(layer * hidden, (layer + 1) * hidden)
            x = self._weights.read("inputs", range(tokens), inputs)
            yield self._routed(self._layer(layer), layer, x)
            update((layer + 1) / layers)
