"""Attention: the calls to csrc/mixers/attention.c, and the NumPy twin of that file."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.mixers.base import NativeMixer, NumpyMixer, Text
from pinfer_tune.engine.mixers.indexer import NumpyIndexer, c_indexer_weights
from pinfer_tune.engine.native_structs import c_matrix, c_type
from pinfer_tune.engine.numpy_blocks import Blocks, rotate, sigmoid, softmax
from pinfer_tune.hooks.host import ResidentWeights
from pinfer_tune.model.attention import KV_BLOCK, KV_SPAN, Attention
from pinfer_tune.model.weight_types import Bytes, Floats, pad
from pinfer_tune.system.native import pointer
from pinfer_tune.system.units import round_up


class NativeAttention(NativeMixer):
    def __init__(self, spec: Attention, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, self._context = spec, context
        shape = {
            "hidden": hidden,
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "max_tokens": max_tokens,
            "window": spec.window or context,
            "slots": spec.slots(context),
            "kv_type": c_type(spec.kv_type),
            "rotary": self._rotary(spec.frequencies_for(context), spec.rotary_scale),
            "scale": spec.attention_scale,
            "query_growth": spec.query_growth,
            "original_context": spec.original_context,
            "head_norms": spec.qk_norm == "head",
            "value_norm": spec.value_norm,
            "keys_as_values": spec.keys_as_values,
            "indexer": asdict(spec.indexer) if spec.indexer else {},
        }
        super().__init__(spec.kind, shape)

    def _weights(self, weights: ResidentWeights, prefix: str) -> dict[str, Any]:
        def projection(part: str) -> dict[str, Any]:
            name = prefix + part
            found = {"bias": pointer(weights.optional(f"{name}_bias"))}
            if part == "query" and name not in weights:
                name = f"{prefix}qkv"
            return found | ({"matrix": c_matrix(weights.matrix(name))} if name in weights else {})

        fields: dict[str, Any] = {"qkv": [projection(part) for part in self._spec.qkv_rows]}
        fields |= {part: projection(part) for part in ("output_gate", "out")}
        if self._spec.indexer:
            fields["indexer"] = c_indexer_weights(weights, prefix)
        vectors = ("query_norm", "key_norm", "sinks")
        return fields | {name: pointer(weights.optional(prefix + name)) for name in vectors}

    def state_in(self, memory: Bytes) -> NDArray[np.uint16]:
        """The KV cache, and then any indexer's keys."""
        return memory.view(np.uint16)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        spec = self._spec
        cache, rest = np.split(state, [spec.kv_bytes(self._context) // state.itemsize])
        spans = cache[: spec.kv_bytes(round_up(position, KV_SPAN)) // state.itemsize]
        if not (indexer := spec.indexer):
            return [spans]
        of_blocks, own = np.split(rest, [indexer.block_values(spec.slots(self._context))])
        of_blocks = of_blocks[: indexer.block_values(position)]
        return [spans, of_blocks, own[: position * indexer.head_dim]]


class NumpyAttention(NumpyMixer):
    def __init__(self, spec: Attention, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, self._frequencies = spec, spec.frequencies_for(context)
        self._slots = min(spec.slots(context), context)
        self._indexer = NumpyIndexer(spec.indexer, self._rotate) if spec.indexer else None
        head_width = spec.head_dim
        if spec.kv_type == "q8_0":
            head_width = round_up(spec.head_dim, KV_BLOCK) // KV_BLOCK * (1 + KV_BLOCK // 2)
        self._kv_width = 2 * spec.kv_heads * head_width
        index_width = spec.indexer.head_dim if spec.indexer else 0
        self._state_shape = (self._slots, self._kv_width + index_width)
        widths = sum(rows for rows, _ in spec.matrices(hidden).values()) + self._slots + max_tokens
        self.scratch_bytes = 16 * (max_tokens * widths + self._slots * spec.head_dim)

    def state_in(self, memory: Bytes) -> NDArray[np.float16]:
        """[slots, all keys, all values and any indexer's key]"""
        return memory.view(np.float16)[: np.prod(self._state_shape)].reshape(self._state_shape)

    def new_exact_state(self) -> Floats:
        return np.zeros(self._state_shape, np.float32)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        return [state[:position]]

    def _rotate(self, heads: Floats, positions: NDArray[np.intp]) -> Floats:
        pairs, turned = len(self._frequencies), heads.copy()
        halves = turned[..., :pairs], turned[..., pairs : 2 * pairs]
        rotate(*halves, positions, self._frequencies, self._spec.rotary_scale)
        return turned

    def _stored(self, heads: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
        """In q8_0, each 32 values are a scale and then their bytes, two to an f16's place."""
        if self._spec.kv_type == "f16":
            return heads.astype(dtype)
        blocks = pad(heads, 1, 1, 1, KV_BLOCK).reshape(*heads.shape[:-1], -1, KV_BLOCK)
        scales = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
        levels = np.rint(blocks / np.maximum(scales, np.float32(1e-30))).astype(np.int8)
        parts = [scales.astype(np.float16), levels.view(np.float16)]
        return np.concatenate(parts, axis=-1).reshape(*heads.shape[:-1], -1)

    def _values(self, stored: NDArray[Any]) -> NDArray[Any]:
        """[2, positions, head_dim]"""
        if self._spec.kv_type == "f16":
            return stored
        blocks = stored.reshape(*stored.shape[:-1], -1, 1 + KV_BLOCK // 2)
        values = blocks[..., :1].astype(np.float32) * blocks[..., 1:].copy().view(np.int8)
        return values.reshape(*stored.shape[:-1], -1)[..., : self._spec.head_dim]

    def _attend(
        self, blocks: Blocks, x: Floats, state: NDArray[Any], position: int, *projected: Floats
    ) -> None:
        """The result takes the place of the queries."""
        spec, (queries, keys, values) = self._spec, projected
        end, sinks = position + len(queries), blocks.vector("sinks")
        state, index_keys = np.split(state, [self._kv_width], axis=1)
        state = state.reshape(self._slots, 2, spec.kv_heads, -1).swapaxes(0, 1)
        positions = np.arange(position, end)
        fresh = self._stored(np.stack([self._rotate(keys, positions), values]), state.dtype)
        queries[:] = self._rotate(queries, positions) * np.float32(spec.attention_scale)
        if spec.query_growth:
            growth = 1 + spec.query_growth * np.log1p(positions // spec.original_context)
            queries *= growth[:, None, None]
        earlier = np.arange(max(position - (spec.window or end), 0), position)
        ages = positions[:, None] - np.concatenate([earlier, positions])
        unseen = (ages < 0) | (ages >= (spec.window or end))
        if self._indexer:
            unseen |= self._indexer.left_out(blocks, x, index_keys, position)
        for head in range(spec.heads):
            kv_head = head // (spec.heads // spec.kv_heads)
            seen = np.hstack([state[:, earlier % self._slots, kv_head], fresh[:, :, kv_head]])
            seen = self._values(seen)
            scores = queries[:, head] @ seen[0].T
            scores[unseen] = -np.inf
            if sinks is not None:
                scores = np.pad(scores, ((0, 0), (0, 1)), constant_values=sinks[head])
            queries[:, head] = softmax(scores)[:, : seen.shape[1]] @ seen[1]
        state[:, positions[-self._slots :] % self._slots] = fresh[:, -self._slots :]

    def run(self, blocks: Blocks, x: Floats, texts: Sequence[Text]) -> Floats:
        spec, by_head = self._spec, (len(x), -1, self._spec.head_dim)
        keys = blocks.linear("key", x)
        values = (keys if spec.keys_as_values else blocks.linear("value", x)).reshape(by_head)
        projected = [
            blocks.norm("query_norm", blocks.linear("query", x)).reshape(by_head),
            blocks.norm("key_norm", keys).reshape(by_head),
            blocks.normalise(values) if spec.value_norm else values,
        ]
        for state, position, rows in texts:
            self._attend(blocks, x[rows], state, position, *(part[rows] for part in projected))
        attended = projected[0].reshape(len(x), -1)
        if spec.output_gate:
            attended *= sigmoid(blocks.linear("output_gate", x))
        return blocks.linear("out", attended)
