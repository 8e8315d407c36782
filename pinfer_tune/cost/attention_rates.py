"""What attention over a KV cache costs on this processor, from made-up layers of two shapes."""

import time
from dataclasses import dataclass
from itertools import cycle
from statistics import median

import numpy as np

from pinfer_tune.hooks import registry
from pinfer_tune.hooks.host import Buffers, Segment
from pinfer_tune.model.attention import Attention
from pinfer_tune.model.blocks import Matrix, matrix_bytes
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import LayerSpec, ModelSpec, Transformer
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system import native
from pinfer_tune.system.units import MIB

_HIDDEN = 32  # so small that the projections cost nothing
_CONTEXT, _PROMPT_ROWS = 2048, 128
_STATES_BYTES = 96 * MIB  # to rotate through: more than a processor's cache
_DECODE_CALLS, _PROMPT_CALLS = 48, 5
# Heads, KV heads and their size. The first is bound by memory, and the second more by compute.
_UNGROUPED, _GROUPED = (16, 16, 64), (32, 4, 128)


@dataclass(frozen=True)
class AttentionRates:
    byte_s: float  # for one token: each byte of the cache that it goes through
    operation_s: float  # and each multiply-add with those
    prompt_operation_s: float  # a prompt's tokens share the bytes


class _Weights:
    def __init__(self, attention: Attention) -> None:
        shapes = {f"0.{part}": shape for part, shape in attention.matrices(_HIDDEN).items()}
        self._matrices = {
            name: Matrix(native.allocate(np.uint8, matrix_bytes("f16", *shape)), "f16", *shape)
            for name, shape in (shapes | {"head": (_HIDDEN, _HIDDEN)}).items()
        }
        self._ones = np.ones(_HIDDEN, np.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._matrices

    def matrix(self, name: str) -> Matrix:
        return self._matrices[name]

    def vector(self, name: str) -> Floats:
        return self._ones

    def optional(self, name: str) -> Floats | None:
        return self._ones if name in ("0.attention_norm", "0.ffn_norm") else None


def _attention(heads: int, kv_heads: int, head_dim: int) -> Attention:
    return Attention(heads, kv_heads, head_dim, (0.0,) * (head_dim // 2), head_dim**-0.5)


def _seconds(attention: Attention, threads: int) -> tuple[float, float]:
    """At the end of the context: for one token, and for each of a prompt's."""
    shape = Transformer(vocab=_HIDDEN, norm_eps=1e-5, tied_head=True, trained_context=_CONTEXT)
    layers = (LayerSpec(attention, Ffn(_HIDDEN)),)
    model = ModelSpec("probe", layers, _HIDDEN, "silu", transformer=shape)
    host, buffers = (
        registry.host_of(registry.backend("native")),
        Buffers.allocate(_PROMPT_ROWS, _HIDDEN),
    )
    decoder = host.decoder(model, _Weights(attention), buffers, _CONTEXT, threads)
    states = [decoder.new_states() for _ in range(_STATES_BYTES // attention.kv_bytes(_CONTEXT))]
    for one in states:
        one.commit(_CONTEXT)
        for view in one.contents(_CONTEXT, checkpoint=False, to_fill=True):
            view[:] = 0x20
    turns = cycle(states)

    def call_s(rows: int) -> float:
        started = time.perf_counter()
        decoder.mix(0, [Segment(next(turns), _CONTEXT - rows, range(rows))])
        return (time.perf_counter() - started) / rows

    return (
        median(call_s(1) for _ in range(_DECODE_CALLS)),
        median(call_s(_PROMPT_ROWS) for _ in range(_PROMPT_CALLS)),
    )


def measure_attention(threads: int) -> AttentionRates:
    shapes = [_attention(*shape) for shape in (_UNGROUPED, _GROUPED)]
    token_s, prompt_s = np.array([_seconds(shape, threads) for shape in shapes]).T
    size, operations = np.array(
        [(one.state_bytes_read(_CONTEXT - 1), one.operations(_CONTEXT - 1)) for one in shapes]
    ).T
    # Each shape's time is that of its bytes and its operations. Noise must not make one negative.
    _, operation_s = np.linalg.solve(np.stack([size, operations], axis=1), token_s)
    operation_s = np.clip(operation_s, 0, min(token_s / operations))
    byte_s = (token_s[0] - operation_s * operations[0]) / size[0]
    return AttentionRates(float(byte_s), float(operation_s), float(np.mean(prompt_s / operations)))
