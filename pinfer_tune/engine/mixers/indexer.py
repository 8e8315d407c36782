"""Attention's indexer: the fields for csrc/mixers/indexer.c, and the NumPy twin of its choice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.native_structs import c_matrix
from pinfer_tune.engine.numpy_blocks import Blocks
from pinfer_tune.hooks.host import ResidentWeights
from pinfer_tune.model.indexer import Indexer
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.native import pointer


def c_indexer_weights(weights: ResidentWeights, prefix: str) -> dict[str, Any]:
    fields = {}
    for part in ("query", "key"):
        fields[part] = c_matrix(weights.matrix(f"{prefix}index_{part}"))
        fields[f"{part}_norm"] = pointer(weights.vector(f"{prefix}index_{part}_norm"))
    return fields


@dataclass(frozen=True)
class NumpyIndexer:
    spec: Indexer
    rotate: Callable[[Floats, NDArray[np.intp]], Floats]  # [tokens, heads, head_dim], by position

    def _scores(
        self, blocks: Blocks, x: Floats, keys: NDArray[Any], positions: NDArray[np.intp]
    ) -> Floats:
        """[tokens, the whole blocks of `keys`]"""
        spec, count = self.spec, len(keys) // self.spec.block
        queries = blocks.norm("index_query_norm", blocks.multiply("index_query", x))
        queries = self.rotate(queries.reshape(len(x), spec.heads, -1), positions)
        grouped = keys[: count * spec.block].reshape(count, 1, spec.block, -1)
        means = blocks.norm("index_key_norm", grouped.mean(axis=2, dtype=np.float32))
        means = self.rotate(means, np.arange(count) * spec.block)[:, 0].astype(keys.dtype)
        scores = np.zeros((len(x), count), np.float32)
        for head in range(spec.heads):
            scores += np.maximum(queries[:, head] @ means.T, 0)
        return scores

    def left_out(
        self, blocks: Blocks, x: Floats, keys: NDArray[Any], position: int
    ) -> NDArray[np.bool_]:
        """[tokens, positions so far], for tokens from `position` on. It adds them to `keys`."""
        spec, end = self.spec, position + len(x)
        keys[position:end] = blocks.multiply("index_key", x)
        unseen = np.zeros((len(x), end), bool)
        if end > spec.most_seen:
            scores = self._scores(blocks, x, keys[:end], np.arange(position, end))
            for token, own in enumerate(scores):
                whole = (position + token + 1) // spec.block
                worst = np.argsort(-own[:whole], kind="stable")[spec.budget // spec.block :]
                unseen[token, : whole * spec.block].reshape(whole, spec.block)[worst] = True
        return unseen
