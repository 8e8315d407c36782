"""Attention: the calls to csrc/mixers/attention.c, and the NumPy twin of that file."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.native_structs import c_matrix, c_norm
from pinfer_tune.engine.numpy_blocks import Blocks, softmax
from pinfer_tune.hooks.host import Norm, ResidentWeights
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.system import native
from pinfer_tune.system.native import ffi, lib, pointer
from pinfer_tune.system.units import round_up


class NativeAttention:
    """One serves all the layers that have the same description."""

    def __init__(self, spec: Attention, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, self._frequencies = spec, np.array(spec.frequencies, np.float32)
        shape = {
            "hidden": hidden,
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "context": context,
            "max_tokens": max_tokens,
            "window": spec.window or context,
            "scale": spec.attention_scale,
            "head_norms": spec.qk_norm == "head",
            "frequencies": pointer(self._frequencies),
        }
        self._shape, self._handle = ffi.new("pt_attention_shape *", shape), ffi.NULL

    def scratch_bytes(self, threads: int) -> int:
        return int(lib.pt_attention_bytes(self._shape, threads))

    def open(self, decoder: Any) -> None:
        created = lib.pt_attention_create(decoder, self._shape)
        self._handle = native.own(created, lib.pt_attention_destroy, decoder, self._frequencies)

    def bind(self, weights: ResidentWeights, layer: int) -> Callable[[Any, int, int], None]:
        """A function of a pointer to the layer's state, the position, and the number of tokens."""

        def projection(part: str) -> dict[str, Any]:
            name = f"{layer}.{part}"
            found = {key: pointer(weights.optional(f"{name}_{key}")) for key in ("bias", "norm")}
            if part == "query" and name not in weights:
                name = f"{layer}.qkv"
            return found | ({"matrix": c_matrix(weights.matrix(name))} if name in weights else {})

        fields = {
            "norm": c_norm(Norm.of(weights, f"{layer}.attention_norm")),
            "qkv": [projection(part) for part in self._spec.qkv_rows],
            "out": projection("out"),
        }
        return partial(
            lib.pt_attention_run, self._handle, ffi.new("pt_attention_weights *", fields)
        )

    def state_in(self, memory: Bytes) -> NDArray[np.uint16]:
        """[kv_heads, keys and values, all positions and dimensions]"""
        return memory.view(np.uint16).reshape(self._spec.kv_heads, 2, -1)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        head_dim = round_up(self._spec.head_dim, PANEL)
        keys = state[:, 0, : round_up(position, PANEL) * head_dim]
        values = state.reshape(len(state), 2, head_dim // PANEL, -1)[:, 1, :, : position * PANEL]
        return [keys, values]


class NumpyAttention:
    def __init__(self, spec: Attention, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, self._state_shape = spec, (2, context, spec.kv_heads, spec.head_dim)
        widths = sum(spec.qkv_rows.values()) + hidden + context
        self.scratch_bytes = 16 * (max_tokens * widths + context * spec.head_dim)

    def state_in(self, memory: Bytes) -> NDArray[np.float16]:
        """[keys and values, context, kv_heads, head_dim]"""
        return memory.view(np.float16)[: np.prod(self._state_shape)].reshape(self._state_shape)

    def new_exact_state(self) -> Floats:
        """In float32, where an engine's is rounded to f16."""
        return np.zeros(self._state_shape, np.float32)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        return [state[:, :position]]

    def _rotate(self, heads: Floats, positions: NDArray[np.intp]) -> Floats:
        frequencies = np.array(self._spec.frequencies, np.float32)
        angles = positions.astype(np.float32)[:, None, None] * frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        a, b = np.split(heads, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def _attend(self, state: NDArray[Any], position: int, *projected: Floats) -> None:
        """The result takes the place of the queries."""
        spec, (queries, keys, values) = self._spec, projected
        end = position + len(queries)
        positions = np.arange(position, end)
        state[0, position:end], state[1, position:end] = self._rotate(keys, positions), values
        queries[:] = self._rotate(queries, positions) * np.float32(spec.attention_scale)
        unseen = np.arange(end) > positions[:, None]
        unseen |= np.arange(end) <= positions[:, None] - (spec.window or end)
        for head in range(spec.heads):
            kv_head = head // (spec.heads // spec.kv_heads)
            scores = queries[:, head] @ state[0, :end, kv_head].T
            scores[unseen] = -np.inf
            queries[:, head] = softmax(scores) @ state[1, :end, kv_head]

    def run(
        self, blocks: Blocks, x: Floats, texts: Sequence[tuple[NDArray[Any], int, slice]]
    ) -> Floats:
        """Each of the texts has a state, a position, and some of the rows of x."""
        by_head = (len(x), -1, self._spec.head_dim)
        projected = [
            blocks.norm(f"{part}_norm", blocks.linear(part, x)).reshape(by_head)
            for part in self._spec.qkv_rows
        ]
        for state, position, rows in texts:
            self._attend(state, position, *(part[rows] for part in projected))
        return blocks.linear("out", projected[0].reshape(len(x), -1))
