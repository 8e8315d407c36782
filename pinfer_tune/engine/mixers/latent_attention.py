"""Latent attention: the calls to csrc/mixers/latent_attention.c, and the NumPy twin of that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.mixers.base import NativeMixer, NumpyMixer, Text
from pinfer_tune.engine.native_structs import c_matrix
from pinfer_tune.engine.numpy_blocks import Blocks, rotate, softmax, unit_rms
from pinfer_tune.hooks.host import ResidentWeights
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.latent_attention import LATENT_NORM_EPS, LatentAttention
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.system.native import pointer
from pinfer_tune.system.units import round_up


class NativeLatentAttention(NativeMixer):
    def __init__(self, spec: LatentAttention, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, self._hidden = spec, hidden
        sizes = ("heads", "query_rank", "rank", "value_dim", "plain_dim")
        shape = {name: getattr(spec, name) for name in sizes} | {
            "hidden": hidden,
            "context": context,
            "max_tokens": max_tokens,
            "rotary": self._rotary(spec.frequencies, spec.rotary_scale),
            "scale": spec.attention_scale,
            "norm_eps": LATENT_NORM_EPS,
        }
        super().__init__(spec.kind, shape)

    def _weights(self, weights: ResidentWeights, prefix: str) -> dict[str, Any]:
        spec, hidden = self._spec, self._hidden
        fields = {name: pointer(weights.vector(prefix + name)) for name in spec.vectors(hidden)}
        for name in spec.matrices(hidden):
            fields["query" if name == "query_up" else name] = c_matrix(
                weights.matrix(prefix + name)
            )
        return fields

    def state_in(self, memory: Bytes) -> NDArray[np.uint16]:
        """[positions, as many values as each has], though each 8 positions are interleaved."""
        return memory.view(np.uint16).reshape(-1, self._spec.rank + self._spec.rotary_dim)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        return [state[: round_up(position, PANEL)]]


class NumpyLatentAttention(NumpyMixer):
    def __init__(self, spec: LatentAttention, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, self._context, self._width = spec, context, spec.rank + spec.rotary_dim
        per_token = spec.heads * (spec.plain_dim + spec.rotary_dim + spec.value_dim)
        per_token += self._width + hidden + context
        self.scratch_bytes = 16 * (max_tokens * per_token + context * self._width)

    def state_in(self, memory: Bytes) -> NDArray[np.float16]:
        return memory.view(np.float16).reshape(-1, self._width)

    def new_exact_state(self) -> Floats:
        return np.zeros((self._context, self._width), np.float32)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        return [state[:position]]

    def _rotate(self, x: Floats, position: int) -> None:
        """The last dimensions of [tokens, heads, dimensions]."""
        spec, turned = self._spec, x[..., -self._spec.rotary_dim :]
        positions = np.arange(position, position + len(x))
        rotate(turned[..., ::2], turned[..., 1::2], positions, spec.frequencies, spec.rotary_scale)

    def _queries(self, blocks: Blocks, x: Floats) -> Floats:
        if not self._spec.query_rank:
            return blocks.multiply("query", x)
        compressed = unit_rms(blocks.multiply("query_down", x), LATENT_NORM_EPS)
        return blocks.multiply("query_up", compressed * blocks.required("query_down_norm"))

    def _attend(self, cache: NDArray[Any], position: int, queries: Floats) -> Floats:
        """One head's latent results."""
        end = position + len(queries)
        scores = np.float32(self._spec.attention_scale) * queries @ cache[:end].T
        scores[np.arange(end) > np.arange(position, end)[:, None]] = -np.inf
        gathered: Floats = softmax(scores) @ cache[:end, : self._spec.rank]
        return gathered

    def run(self, blocks: Blocks, x: Floats, texts: Sequence[Text]) -> Floats:
        spec, rank, dim = self._spec, self._spec.rank, self._spec.value_dim
        queries = self._queries(blocks, x).reshape(len(x), spec.heads, -1)
        entries, weights = blocks.multiply("latent", x), blocks.required("latent_norm")
        entries[:, :rank] = unit_rms(entries[:, :rank], LATENT_NORM_EPS) * weights
        for cache, position, rows in texts:
            self._rotate(queries[rows], position)
            self._rotate(entries[rows, None], position)
            cache[position : position + len(entries[rows])] = entries[rows]
        outputs = []
        for head in range(spec.heads):
            plain, turned = np.split(queries[:, head], [spec.plain_dim], axis=1)
            absorbed = blocks.multiply_rows("key_up", range(head * rank, (head + 1) * rank), plain)
            latent = np.hstack([absorbed, turned])
            for cache, position, rows in texts:
                latent[rows, :rank] = self._attend(cache, position, latent[rows])
            own = range(head * dim, (head + 1) * dim)
            outputs.append(blocks.multiply_rows("value_up", own, latent[:, :rank]))
        return blocks.multiply("out", np.hstack(outputs))
