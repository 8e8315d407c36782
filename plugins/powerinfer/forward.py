"""A model's forward pass in NumPy, for several runs at once, with one matrix in memory.

The engine cannot do this job: it has no predictors on the residual, nor PowerInfer's deviations.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.powerinfer.weights import slabs, vector

from pinfer_tune.model.weight_types import Floats
from pinfer_tune.sparsity.sample import LayerWeights
from pinfer_tune.store.store import Store

_TINY = 1e-30


@dataclass
class Run:
    """A text on its way through the layers."""

    state: Floats  # [tokens, hidden]: the residual
    faithful: bool  # computed as the model defines it; otherwise, as PowerInfer does
    kept: NDArray[np.bool_] | None = None  # [tokens, neurons], in the layer at hand


class Forward:
    def __init__(self, store: Store, context: int) -> None:
        assert store.architecture.transformer
        self._store, self._model = store, store.architecture
        self._shape, self._context = store.architecture.transformer, context
        self._attention = store.architecture.mixers[0]  # PowerInfer takes no layers that differ

    def embed(self, tokens: Sequence[int]) -> Floats:
        """A full context starts afresh, as in the engine."""
        ids, state = np.array(tokens), np.empty((len(tokens), self._model.hidden), np.float32)
        for slab in slabs(self._store, "embedding"):
            inside = (ids >= 0) & (ids < len(slab))
            state[inside] = slab[ids[inside]]
            ids -= len(slab)
        if self._shape.learned_positions:
            state += self._store.read("positions")[np.arange(len(ids)) % self._context]
        return state

    def normalised(self, run: Run) -> Floats:
        """Before the norm's weights."""
        x, eps = run.state, self._shape.norm_eps
        if self._shape.layer_norm:
            x = x - x.mean(axis=1, keepdims=True)
            eps = eps if run.faithful else _TINY  # PowerInfer never reads an OPT's
        scaled: Floats = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + np.float32(eps))
        return scaled

    def norm(self, run: Run, name: str) -> Floats:
        weights, bias = vector(self._store, name), vector(self._store, f"{name}_bias")
        return self.normalised(run) * weights + bias

    def _project(self, name: str, inputs: Sequence[Floats]) -> list[Floats]:
        matrix, bias = np.vstack([*slabs(self._store, name)]), vector(self._store, f"{name}_bias")
        return [x @ matrix.T + bias for x in inputs]

    def _heads(self, x: Floats) -> Floats:
        return x.reshape(len(x), -1, self._attention.head_dim).swapaxes(0, 1)

    def _rotated(self, x: Floats) -> Floats:
        angles = np.outer(np.arange(len(x)), self._attention.frequencies)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        a, b = np.split(self._heads(x), 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _attend_in_place(self, queries: Floats, keys: Floats, values: Floats) -> None:
        """Within one context. The result takes the place of the queries."""
        shape, future = self._attention, ~np.tri(len(queries), dtype=np.bool_)
        keys, values, results = self._rotated(keys), self._heads(values), self._heads(queries)
        for head, query in enumerate(self._rotated(queries) * np.float32(shape.attention_scale)):
            shared = head // (shape.heads // shape.kv_heads)
            scores = query @ keys[shared].T
            scores[future] = -np.inf
            shares = np.exp(scores - scores.max(axis=1, keepdims=True))
            results[head] = shares @ values[shared] / shares.sum(axis=1, keepdims=True)

    def attend(self, layer: int, runs: Sequence[Run]) -> None:
        inputs = [self.norm(run, f"{layer}.attention_norm") for run in runs]
        projected = [self._project(f"{layer}.{part}", inputs) for part in ("query", "key", "value")]
        for parts in zip(*projected, strict=True):
            for start in range(0, len(parts[0]), self._context):
                self._attend_in_place(*(part[start : start + self._context] for part in parts))
        for run, output in zip(runs, self._project(f"{layer}.out", projected[0]), strict=True):
            run.state += output

    def ffn(self, layer: int, runs: Sequence[Run]) -> None:
        model, weights = self._model, LayerWeights(self._store, layer)
        inputs = [self.norm(run, f"{layer}.ffn_norm") for run in runs]
        for ids, part in weights.slabs(0):
            for run, x in zip(runs, inputs, strict=True):
                a = x @ (part.up if part.gate is None else part.gate).T + weights.gate_bias[ids]
                a *= a > model.relu_threshold * run.faithful  # PowerInfer has no FATReLU
                if run.kept is not None:
                    a *= run.kept[:, ids]
                if part.gate is not None:
                    up = x @ part.up.T
                    a *= np.maximum(up, 0) if model.activation == "drelu" else up
                run.state += a @ part.down
        for run in runs:
            run.state += weights.down_bias

    def logits(self, runs: Sequence[Run], tokens: slice) -> Floats:
        """[runs, tokens, vocab]"""
        x = np.stack([self.norm(Run(run.state[tokens], run.faithful), "norm") for run in runs])
        return np.concatenate([x @ slab.T for slab in slabs(self._store, "head")], axis=2)
