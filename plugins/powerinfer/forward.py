"""A model's forward pass in NumPy, for several runs at once, with one matrix in memory.

The engine cannot do this job: it has no predictors on the residual, nor PowerInfer's deviations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.mixers.attention import NumpyAttention
from pinfer_tune.engine.numpy_blocks import Blocks
from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.sparsity.sample import LayerWeights
from pinfer_tune.store.store import Store

_SLAB_VALUES = 1 << 20


def slabs(store: Store, name: str) -> Iterator[Floats]:
    """The rows of a matrix outside the FFN, as floats. A projection's come in whole heads."""
    model = store.architecture
    assert model.transformer
    if name == "embedding" and model.transformer.tied_head:
        name = "head"
    stored = store.packing.fused_parts[name][0] if name in store.packing.fused_parts else name
    matrix = store.load({stored: store.manifest.tensors[stored]}).matrix(name)
    return matrix.slabs(_SLAB_VALUES, PANEL * model.attentions[0].head_dim)


def as_powerinfer_computes(model: ModelSpec) -> ModelSpec:
    """PowerInfer has no FATReLU, and never reads the epsilon of an OPT's norms."""
    if model.transformer and model.transformer.layer_norm:
        model = model.with_transformer(norm_eps=1e-30)
    return replace(model, relu_threshold=0)


@dataclass
class Run:
    """A text on its way through the layers."""

    state: Floats  # [tokens, hidden]: the residual
    model: ModelSpec  # as it is defined, or as PowerInfer computes it
    kept: NDArray[np.bool_] | None = None  # [tokens, neurons], in the layer at hand


class Forward:
    def __init__(self, store: Store, context: int) -> None:
        self._store, self._model, self._context = store, store.architecture, context

    def blocks(self, model: ModelSpec, prefix: str = "") -> Blocks:
        """The arithmetic of `model`, on the store's tensors whose names have this prefix."""

        def multiply(name: str, rows: range | None, x: Floats) -> Floats:
            assert rows is None  # only latent attention asks for some
            return np.concatenate([x @ slab.T for slab in slabs(self._store, prefix + name)], -1)

        def vector(name: str) -> Floats | None:
            is_stored = prefix + name in self._store.manifest.tensors
            return self._store.read(prefix + name)[0] if is_stored else None

        return Blocks(model, multiply, vector)

    def embed(self, tokens: Sequence[int]) -> Floats:
        """A full context starts afresh, as in the engine."""
        ids, state = np.array(tokens), np.empty((len(tokens), self._model.hidden), np.float32)
        for slab in slabs(self._store, "embedding"):
            inside = (ids >= 0) & (ids < len(slab))
            state[inside] = slab[ids[inside]]
            ids -= len(slab)
        if self._model.transformer and self._model.transformer.learned_positions:
            state += self._store.read("positions")[np.arange(len(ids)) % self._context]
        return state

    def norm(self, run: Run, name: str, tokens: slice = slice(None)) -> Floats:
        return self.blocks(run.model).norm(name, run.state[tokens])

    def attend(self, layer: int, runs: Sequence[Run]) -> None:
        x = np.vstack([self.norm(run, f"{layer}.attention_norm") for run in runs])
        ends = list(accumulate((len(run.state) for run in runs), initial=0))
        context = min(self._context, len(x))
        mixer = NumpyAttention(self._model.attentions[layer], self._model.hidden, context, len(x))
        cache = mixer.new_exact_state()  # each text starts at position 0, so one serves them all
        texts = [
            (cache, 0, slice(start, min(start + context, end)))
            for first, end in pairwise(ends)
            for start in range(first, end, context)
        ]
        outputs = mixer.run(self.blocks(self._model, f"{layer}."), x, texts)
        for run, output in zip(runs, np.split(outputs, ends[1:-1]), strict=True):
            run.state += output

    def ffn(self, layer: int, runs: Sequence[Run]) -> None:
        activation, weights = self._model.activation, LayerWeights(self._store, layer)
        inputs = [self.norm(run, f"{layer}.ffn_norm") for run in runs]
        for ids, part in weights.slabs(0):
            for run, x in zip(runs, inputs, strict=True):
                gates = (
                    x @ (part.up if part.gate is None else part.gate).T
                    + weights.gate_biases[0, ids]
                )
                a = activate(activation, gates, run.model.relu_threshold)
                if run.kept is not None:
                    a *= run.kept[:, ids]
                if part.gate is not None:
                    a *= activate_up(activation, x @ part.up.T)
                run.state += a @ part.down
        for run in runs:
            run.state += weights.down_bias

    def logits(self, runs: Sequence[Run], tokens: slice) -> Floats:
        """[runs, tokens, vocab]"""
        x = np.stack([self.norm(run, "norm", tokens) for run in runs])
        return self.blocks(self._model).multiply("head", x)
