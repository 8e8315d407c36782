"""The table of weight types. Blocks are in GGUF's own order: each row is a series of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.encoding import encode

Precision = Literal["f16", "q8_0", "q4_0"]  # those that any weights can be packed at
Quant = Literal["f16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k", "mxfp4", "q2"]  # as in WEIGHT_TYPES
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Blocks = Bytes  # [rows, blocks, bytes]; a block of zero bytes holds zeros

BLOCK, K_BLOCK = 32, 256  # columns


@dataclass(frozen=True)
class WeightType:
    block_cols: int
    block_bytes: int
    decode: Callable[[Bytes], Floats]  # of [blocks, block_bytes]
    encode: Callable[[Floats], Bytes] | None = None  # None if it is only ever read from a file
    # The kinds of record that it has FFN kernels for. Every type has a matrix product.
    records: tuple[str, ...] = ("tile",)
    # A block's f16 values, which a panel puts first: their bytes, and whether GGUF has them last.
    f16_bytes: int = 2
    f16_last: bool = False
    exponent_bytes: int = 0  # a panel puts these first too


def pad(values: NDArray[Any], *steps: int) -> NDArray[Any]:
    """Adds zeros, until each of the first axes is a multiple of its step."""
    extra = [(0, -size % step) for size, step in zip(values.shape, steps, strict=False)]
    extra += [(0, 0)] * (values.ndim - len(steps))
    return np.pad(values, extra) if any(after for _, after in extra) else values


def _encode_q2(values: Floats) -> Bytes:
    """Levels one RMS apart are best for normal weights. The scale is then fitted to them."""
    x = values.reshape(-1, BLOCK)
    rms = np.sqrt(np.einsum("ij,ij->i", x, x) / BLOCK)[:, None]
    levels = (x > -rms).astype(np.uint8) + (x > 0) + (x > rms)
    centred = levels - np.float32(1.5)
    scales = np.einsum("ij,ij->i", x, centred) / np.einsum("ij,ij->i", centred, centred)
    packed = sum(levels[:, 8 * k : 8 * k + 8] << 2 * k for k in range(4))
    return np.hstack([scales.astype(np.float16)[:, None].view(np.uint8), packed], dtype=np.uint8)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(data: Bytes, run: int, bits: int) -> Bytes:
    """Each run of bytes gives its lowest fields first, then the next lowest, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = data.reshape(len(data), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _decode_q8_0(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * blocks[:, 2:].view(np.int8)


def _decode_centred(run: int, bits: int, middle: float, blocks: Bytes) -> Floats:
    return _half(blocks, 0) * (_fields(blocks[:, 2:], run, bits) - np.float32(middle))


def _decode_with_minima(bits: int, blocks: Bytes) -> Floats:
    levels = _fields(blocks[:, -128:], 32, 4)
    if bits == 5:
        levels |= _fields(blocks[:, 16:48], 32, 1) << 4
    own, shared = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4, 4)
    small = np.concatenate([own & 63, shared.reshape(-1, 2, 4) | own >> 6 << 4], axis=2)
    scales, minima = (_half(blocks, 2 * kind) * small[:, kind] for kind in (0, 1))
    values: Any = scales[..., None] * levels.reshape(-1, 8, 32)
    values -= minima[..., None]
    return cast(Floats, values)


def _decode_q6_k(blocks: Bytes) -> Floats:
    six = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    values: Floats = scales[..., None] * (six.view(np.int8) - 32).reshape(-1, 16, 16)
    return values


# A code is a sign, two bits of exponent and one of fraction. Doubled, they are all integers.
_MXFP4_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
_MXFP4_SCALES = (2.0 ** np.arange(-128, 128)).astype(np.float32)
# The nearest code to a doubled value, by that value's size in halves, rounded up.
_MXFP4_CODES = np.searchsorted([1, 3, 5, 7, 10, 14, 20], np.arange(33)).astype(np.uint8)


def _encode_mxfp4(values: Floats) -> Bytes:
    """A block's largest weight becomes 4 or 6 times its scale."""
    x = values.reshape(-1, BLOCK)
    sizes = np.abs(x)
    exponents = np.maximum(sizes.max(axis=1, keepdims=True).view(np.int32) >> 23, 2) - 2
    halves = np.ceil(sizes / _MXFP4_SCALES[exponents] * 2).astype(np.uint8)
    codes = _MXFP4_CODES.take(halves) | (x < 0) * np.uint8(8)
    return np.hstack([exponents.astype(np.uint8), codes[:, :16] | codes[:, 16:] << 4])


def _decode_mxfp4(blocks: Bytes) -> Floats:
    values: Floats = _MXFP4_DOUBLED.take(_fields(blocks[:, 1:], 16, 4))
    values *= _MXFP4_SCALES.take(blocks[:, :1])
    return values


_ANY_RECORD = ("tile", "neuron")

WEIGHT_TYPES: dict[Quant, WeightType] = {
    "f16": WeightType(
        BLOCK,
        64,
        decode=lambda blocks: blocks.view(np.float16).astype(np.float32),
        encode=partial(encode, "f16"),
        records=_ANY_RECORD,
        f16_bytes=64,
    ),
    "q8_0": WeightType(BLOCK, 34, _decode_q8_0, partial(encode, "q8_0"), _ANY_RECORD),
    "q4_0": WeightType(
        BLOCK, 18, partial(_decode_centred, 16, 4, 8), partial(encode, "q4_0"), _ANY_RECORD
    ),
    "q4_k": WeightType(K_BLOCK, 144, partial(_decode_with_minima, 4), f16_bytes=4),
    "q5_k": WeightType(K_BLOCK, 176, partial(_decode_with_minima, 5), f16_bytes=4),
    "q6_k": WeightType(K_BLOCK, 210, _decode_q6_k, f16_last=True),
    "mxfp4": WeightType(BLOCK, 17, _decode_mxfp4, _encode_mxfp4, f16_bytes=0, exponent_bytes=1),
    # Our own, for predictors.
    "q2": WeightType(BLOCK, 10, partial(_decode_centred, 8, 2, 1.5), _encode_q2, records=()),
}


def quantise(values: Floats, quant: Quant) -> Blocks:
    """[rows, cols], padded with zeros to whole blocks."""
    kind = WEIGHT_TYPES[quant]
    assert kind.encode, f"{quant} is only ever read from a file"
    data = kind.encode(np.ascontiguousarray(pad(values, 1, kind.block_cols)))
    return data.reshape(len(values), -1, kind.block_bytes)


def dequantise(blocks: Blocks, quant: Quant) -> Floats:
    """[rows, cols], with any padding."""
    kind = WEIGHT_TYPES[quant]
    values = kind.decode(np.ascontiguousarray(blocks).reshape(-1, kind.block_bytes))
    return values.reshape(len(blocks), -1)
