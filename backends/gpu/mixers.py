"""The launches of kernels/attention.cl and kernels/delta_net.cl."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from pinfer_tune.backends.gpu.device import Buffer, Device, Stream, groups_for
from pinfer_tune.backends.gpu.products import GROUP, input_bytes

from pinfer_tune.model.attention import CACHED_VALUE_BYTES, KV_BLOCK, Attention
from pinfer_tune.model.delta_net import DeltaNet
from pinfer_tune.model.spec import Mixer
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.units import round_up

PART_TOKENS = 256  # the most rows of a Part

_GROWTH = 1024  # positions, by which a KV cache grows
_LARGEST_HEAD = 512
_BUSY_GROUPS, _LEAST_SPLITS, _MOST_SPLITS, _SPLIT_SLOTS = 512, 48, 128, 128
_FEW_QUERIES = 8
_STRIP = 32  # as in kernels/delta_net.cl

Buffers = Mapping[str, Buffer]
Vectors = Mapping[str, Buffer | None]


def has_kernels(mixer: Mixer) -> bool:
    if isinstance(mixer, Attention):
        fits = mixer.head_dim % 8 == 0 and mixer.head_dim <= _LARGEST_HEAD
        return fits and mixer.kv_type == "f16" and not mixer.indexer
    return isinstance(mixer, DeltaNet)


class GpuMixer(ABC):
    """What lies between a layer's products. One serves all the layers with its description."""

    inward: dict[str, int]  # the rows of each matrix that takes the layer's input
    out: str  # the last matrix
    columns: int  # of that
    vectors: tuple[str, ...]
    grows = False  # its state, with the text

    @property
    def stride(self) -> int:
        return sum(self.inward.values())

    def constants(self) -> dict[str, Floats]:
        """More vectors, which come from the description."""
        return {}

    def sizes(self, max_tokens: int) -> dict[str, int]:
        """The bytes that it needs in each buffer."""
        rows = input_bytes(max_tokens, self.columns)
        return {"products": 4 * max_tokens * self.stride, "inner_inputs": rows}

    @abstractmethod
    def state_bytes(self, positions: int) -> int:
        """With room for so many."""

    def filled_bytes(self, position: int) -> int:
        """The start of the state that holds anything. At position 0, it is zeros."""
        return self.state_bytes(position)

    @abstractmethod
    def run(self, call: "Call", vectors: Vectors, state: Buffer, rows: range) -> None:
        """From `products` to `inner_inputs`."""


@dataclass(frozen=True)
class Call:
    stream: Stream
    buffers: Buffers
    kernel: Any  # a cached function of a file, a name and macros

    @classmethod
    def on(cls, device: Device, stream: Stream, buffers: Buffers) -> "Call":
        @cache
        def kernel(file: str, name: str, **defines: int) -> Any:
            return device.kernel(file, name, {"GROUP": GROUP, **defines})

        return cls(stream, buffers, kernel)


class _Attention(NamedTuple):
    heads: int
    kv_heads: int
    window: int
    slots: int
    splits: int
    first_row: int
    tokens: int
    stride: int
    key_offset: int
    value_offset: int
    gate_offset: int


class _Heads(NamedTuple):
    pairs: int
    qk_norm: int
    value_norm: int
    original_context: int
    rotary_scale: float
    scale: float
    query_growth: float
    norm_eps: float


class GpuAttention(GpuMixer):
    out, vectors = "out", ("query_norm", "key_norm", "sinks")

    def __init__(self, spec: Attention, context: int, norm_eps: float) -> None:
        self._spec, self._context, self.columns = spec, context, spec.heads * spec.head_dim
        self.inward = spec.qkv_rows | ({"output_gate": self.columns} if spec.output_gate else {})
        self._window = min(spec.window or context, context)
        self._slot_bytes = 2 * CACHED_VALUE_BYTES * spec.kv_heads * spec.head_dim
        # All of a part's keys are written before any of its queries attends.
        self._most_slots = round_up(min(context, self._window + PART_TOKENS), KV_BLOCK)
        self.grows = spec.slots(context) >= context
        self._heads = _Heads(
            len(spec.frequencies),
            (None, "head", "whole").index(spec.qk_norm),
            spec.value_norm,
            min(spec.original_context, context),
            *(spec.rotary_scale, spec.attention_scale, spec.query_growth, norm_eps),
        )

    def constants(self) -> dict[str, Floats]:
        return {"frequencies": np.array(self._spec.frequencies_for(self._context), np.float32)}

    def state_bytes(self, positions: int) -> int:
        slots = round_up(max(positions, 1), _GROWTH) if self.grows else self._most_slots
        return self._slot_bytes * min(slots, self._most_slots)

    def filled_bytes(self, position: int) -> int:
        return self._slot_bytes * min(round_up(position, KV_BLOCK), self._most_slots)

    def _tiling(self, tokens: int, slots: int) -> tuple[int, int, int]:
        """The queries of a group, the groups for each KV head, and the splits."""
        spec, queries = self._spec, _FEW_QUERIES
        count = tokens * spec.heads // spec.kv_heads
        if count > 2 * _FEW_QUERIES:
            queries = 32 if spec.head_dim <= 128 else 16 if spec.head_dim <= 256 else _FEW_QUERIES
        groups = groups_for(count, queries)
        useful = min(max(slots // _SPLIT_SLOTS, _LEAST_SPLITS), _MOST_SPLITS, slots // KV_BLOCK)
        return queries, groups, min(groups_for(_BUSY_GROUPS, groups * spec.kv_heads), useful)

    def sizes(self, max_tokens: int) -> dict[str, int]:
        spec, most = self._spec, min(max_tokens, PART_TOKENS)
        runs = max(n * self._tiling(n, self._most_slots)[2] for n in range(1, most + 1))
        partials = 4 * runs * spec.heads * (spec.head_dim + 2)
        return super().sizes(max_tokens) | {"early": 4 * most * self.columns, "late": partials}

    def run(self, call: Call, vectors: Vectors, state: Buffer, rows: range) -> None:
        spec, tokens, slots = self._spec, len(rows), state.size // self._slot_bytes
        queries, groups, splits = self._tiling(tokens, slots)
        bunches = GROUP // (spec.head_dim // 2)
        kernel = partial(
            call.kernel,
            "attention.cl",
            DIM=spec.head_dim,
            QUERIES=queries,
            KEYS=32 if queries == _FEW_QUERIES else 64,
            GATHERED=1 << (groups_for(queries, bunches) - 1).bit_length(),
        )
        shape = _Attention(
            *(spec.heads, spec.kv_heads, self._window, slots, splits, rows.start, tokens),
            stride=self.stride,
            key_offset=self.columns,
            value_offset=self.columns + self.inward.get("value", 0),
            gate_offset=self.stride - self.columns if spec.output_gate else -1,
        )
        names = "positions", "products", "early", "late", "inner_inputs"
        positions, products, turned, partials, inputs = (call.buffers[name] for name in names)
        norms = vectors["query_norm"], vectors["key_norm"], vectors["frequencies"]
        call.stream.launch(
            kernel("prepare"),
            [spec.heads + 2 * spec.kv_heads, tokens],
            *(shape, self._heads, positions, products, *norms, turned, state),
        )
        call.stream.launch(
            kernel("attend"),
            [splits, spec.kv_heads, groups],
            *(shape, positions, turned, state, partials),
        )
        call.stream.launch(
            kernel("merge"),
            [groups_for(self.columns, GROUP), tokens],
            *(shape, positions, partials, vectors["sinks"], products, inputs),
        )


class _DeltaNet(NamedTuple):
    key_heads: int
    value_heads: int
    value_dim: int
    taps: int
    tiled_heads: int
    sigmoid_gate: int
    first_row: int
    tokens: int
    stride: int
    norm_eps: float


class GpuDeltaNet(GpuMixer):
    out, vectors = "linear_out", ("linear_convolution", "linear_rates", "linear_norm")

    def __init__(self, spec: DeltaNet, norm_eps: float) -> None:
        self._spec, self._norm_eps, self.columns = spec, norm_eps, spec.value_heads * spec.value_dim
        of_heads = dict.fromkeys(("linear_strength", "linear_decay"), spec.value_heads)
        self.inward = spec.qkv_rows | {"linear_gate": self.columns} | of_heads

    def state_bytes(self, positions: int) -> int:
        return self._spec.state_bytes(positions)

    def sizes(self, max_tokens: int) -> dict[str, int]:
        most = min(max_tokens, PART_TOKENS)
        own = {"early": 4 * most * self._spec.channels, "late": 4 * most * self.columns}
        return super().sizes(max_tokens) | own

    def run(self, call: Call, vectors: Vectors, state: Buffer, rows: range) -> None:
        spec, kernel = self._spec, partial(call.kernel, "delta_net.cl", KEY_DIM=self._spec.key_dim)
        shape = _DeltaNet(
            *(spec.key_heads, spec.value_heads, spec.value_dim, spec.taps),
            *(spec.tiled_heads, spec.sigmoid_gate, rows.start, len(rows)),
            *(self.stride, self._norm_eps),
        )
        names = "products", "early", "late", "inner_inputs"
        products, convolved, recalled, inputs = (call.buffers[name] for name in names)
        call.stream.launch(
            kernel("convolve"),
            [groups_for(spec.channels, GROUP)],
            *(shape, products, vectors["linear_convolution"], state, convolved),
        )
        call.stream.launch(
            kernel("scan"),
            [groups_for(spec.value_dim, _STRIP), spec.value_heads],
            *(shape, products, convolved, vectors["linear_rates"], state, recalled),
        )
        call.stream.launch(
            kernel("finish"),
            [groups_for(self.columns, GROUP), len(rows)],
            *(shape, products, recalled, vectors["linear_norm"], inputs),
        )


def gpu_mixer(spec: Mixer, context: int, norm_eps: float) -> GpuMixer:
    if isinstance(spec, Attention):
        return GpuAttention(spec, context, norm_eps)
    assert isinstance(spec, DeltaNet)
    return GpuDeltaNet(spec, norm_eps)
