"""Runs a model straight from the user's file, in float32, to judge a store against.

The tokens pass through one matrix at a time, and each matrix is read in slabs. So nothing is
written, the memory does not grow with the model, and only a shared expert is read more than once.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from pinfer_tune.engine.mixers import NUMPY_MIXERS
from pinfer_tune.engine.numpy_blocks import Blocks, expert_weights
from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.checkpoint import Weights
from pinfer_tune.model.places import layer_shapes
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import BLOCK, K_BLOCK, Floats
from pinfer_tune.system.progress import Update

_SLAB_VALUES = 1 << 18


class SourceModel:
    def __init__(self, model: ModelSpec, weights: Weights) -> None:
        self._model, self._weights = model, weights

    def _products(self, name: str, rows: int, x: Floats) -> Iterator[Floats]:
        """[tokens, cols] times a [rows, cols] matrix, for a few of its rows at a time."""
        tokens, cols = x.shape
        step = max(_SLAB_VALUES // max(cols, tokens) // BLOCK, 1) * BLOCK
        for first in range(0, rows, step):
            yield x @ self._weights.read(name, range(first, min(first + step, rows)), range(cols)).T

    def _multiply(self, name: str, rows: int, x: Floats) -> Floats:
        return np.hstack(list(self._products(name, rows, x)))

    def _blocks(self, prefix: str, shapes: dict[str, tuple[int, ...]]) -> Blocks:
        def vector(name: str) -> Floats | None:
            if name not in shapes:
                return None
            return self._weights.read(prefix + name, range(1), range(*shapes[name])).ravel()

        return Blocks(
            self._model, lambda name, x: self._multiply(prefix + name, shapes[name][0], x), vector
        )

    def _layer(self, layer: int) -> Blocks:
        return self._blocks(f"{layer}.", layer_shapes(self._model, layer))

    def _expert(self, blocks: Blocks, prefix: str, neurons: int, x: Floats) -> Floats:
        """A few neurons at a time, since the tokens' activations of all of them may be large."""
        model, across, biases = self._model, range(self._model.hidden), blocks.vector("gate_bias")
        step = max(_SLAB_VALUES // max(x.shape) // K_BLOCK, 1) * K_BLOCK
        output = np.zeros_like(x)
        for first in range(0, neurons, step):
            slab = range(first, min(first + step, neurons))
            up = x @ self._weights.read(f"{prefix}.up", slab, across).T
            gate = x @ self._weights.read(f"{prefix}.gate", slab, across).T if model.gated else up
            gate = gate if biases is None else gate + biases[slab]
            activations = activate(model.activation, gate, model.relu_threshold)
            if model.gated:
                activations *= activate_up(model.activation, up)
            output += activations @ self._weights.read(f"{prefix}.down", across, slab).T
        return blocks.biased("down", output)

    def _ffn(self, layer: int, x: Floats) -> Floats:
        ffn, blocks = self._model.ffns[layer], self._layer(layer)
        mixed, scales = np.zeros_like(x), np.ones((len(x), 1), np.float32)
        if ffn.shared_neurons:
            batches = math.ceil(len(x) * ffn.shared_neurons / (4 * _SLAB_VALUES))
            mixed += np.vstack([blocks.shared_expert(part) for part in np.array_split(x, batches)])
        if ffn.top_k:
            logits = blocks.multiply("router", x)
            scales = expert_weights(logits, ffn.top_k, renormalise=ffn.renormalise)
        for expert in np.flatnonzero(scales.any(axis=0)).tolist():
            tokens = np.flatnonzero(scales[:, expert])
            output = self._expert(blocks, f"{layer}.{expert}", ffn.neurons, x[tokens])
            mixed[tokens] += scales[tokens, expert][:, None] * output
        return mixed

    def _rows(self, name: str, ids: Sequence[int]) -> Floats:
        across = range(self._model.hidden)
        return np.vstack([self._weights.read(name, range(i, i + 1), across) for i in ids])

    def logits(self, passages: Sequence[Sequence[int]], update: Update) -> Iterator[Floats]:
        """[tokens of all the passages, a part of the vocabulary], part after part."""
        model, shape, lengths = self._model, self._model.transformer, [*map(len, passages)]
        assert shape
        residual = self._rows("embedding", [token for passage in passages for token in passage])
        residual *= shape.embedding_scale
        if shape.learned_positions:
            residual += self._rows("positions", [place for n in lengths for place in range(n)])
        spans = [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        for layer, spec in enumerate(model.mixers):
            blocks = self._layer(layer)
            mixer = NUMPY_MIXERS[spec.kind](spec, model.hidden, max(lengths), len(residual))
            texts = [(mixer.new_exact_state(), 0, rows) for rows in spans]
            mixed = mixer.run(blocks, blocks.norm("attention_norm", residual), texts)
            residual += blocks.residual_part("attention", mixed)
            output = self._ffn(layer, blocks.norm("ffn_norm", residual))
            residual += blocks.residual_part("ffn", output)
            update((layer + 1) / (len(model.layers) + 1))
        norms = ("norm", "norm_bias") if shape.layer_norm else ("norm",)
        x = self._blocks("", dict.fromkeys(norms, (model.hidden,))).norm("norm", residual)
        head = "embedding" if shape.tied_head else "head"
        return self._products(head, shape.vocab, x * shape.logit_scale)

    def replayed(self, tokens: int, update: Update) -> Iterator[Floats]:
        """[tokens, hidden], layer after layer: a replay's FFN outputs for its first inputs."""
        layers, hidden = len(self._model.layers), self._model.hidden
        for layer in range(layers):
            inputs = range(layer * hidden, (layer + 1) * hidden)
            yield self._ffn(layer, self._weights.read("inputs", range(tokens), inputs))
            update((layer + 1) / layers)
