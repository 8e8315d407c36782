"""The table of weight types. Blocks are in GGUF's own order: each row is a series of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.encoding import encode

Precision = Literal["f16", "q8_0", "q4_0"]  # those that any weights can be packed at
Quant = Literal[
    "f16", "q8_0", "q4_0", "bf16", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs",
    "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "tq1_0", "tq2_0",
    "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "nvfp4", "mxfp4", "q2",
]  # fmt: skip
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Blocks = Bytes  # [rows, blocks, bytes]; a block of zero bytes holds zeros

BLOCK, K_BLOCK = 32, 256  # columns
FLOAT_TYPES = frozenset(("f16", "bf16"))  # their products round no input


@dataclass(frozen=True)
class WeightType:
    block_cols: int
    block_bytes: int
    decode: Callable[[Bytes], Floats]  # of [blocks, block_bytes]
    encode: Callable[[Floats], Bytes] | None = None  # None if it is only ever read from a file
    # The kinds of record that it has FFN kernels for. Every type has a matrix product.
    records: tuple[str, ...] = ("tile",)
    # A block's 16-bit fields, which a panel puts first: their bytes, and if GGUF has them last.
    f16_bytes: int = 2
    f16_last: bool = False
    exponent_bytes: int = 0  # a panel puts these first too
    has_codebook: bool = False  # which comes from the gguf package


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


def _decode_as_gguf(name: str, blocks: Bytes) -> Floats:
    import gguf

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


def codebook(quant: Quant) -> NDArray[np.int8]:
    """[entries, weights of an entry]"""
    import gguf

    kind = getattr(gguf.quants, quant.upper())
    kind.init_grid()
    return np.array(kind.grid, np.int8).reshape(kind.grid_shape)


def _encode_bf16(values: Floats) -> Bytes:
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)


def _decode_bf16(blocks: Bytes) -> Floats:
    return (blocks.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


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


def _five_bits(data: Bytes) -> Bytes:
    levels = _fields(data[:, 4:], 16, 4)
    levels |= _fields(data[:, :4], 1, 1) << 4
    return levels


def _decode_q4_1(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * _fields(blocks[:, 4:], 16, 4) + _half(blocks, 2)


def _decode_q5_0(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * (_five_bits(blocks[:, 2:]) - np.float32(16))


def _decode_q5_1(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * _five_bits(blocks[:, 4:]) + _half(blocks, 2)


def _scaled(scales: NDArray[Any], levels: NDArray[Any]) -> Floats:
    """[blocks, scales, levels of a scale]"""
    values: Floats = scales[..., None] * levels.reshape(*scales.shape, -1)
    return values


_IQ4_VALUES = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)


def _decode_iq4_nl(blocks: Bytes) -> Floats:
    return _scaled(_half(blocks, 0), _IQ4_VALUES.take(_fields(blocks[:, 2:], 16, 4)))


def _decode_iq4_xs(blocks: Bytes) -> Floats:
    six = _fields(blocks[:, 4:8], 1, 4) | _fields(blocks[:, 2:4], 1, 2) << 4
    scales = _half(blocks, 0) * (six - np.float32(32))
    return _scaled(scales, _IQ4_VALUES.take(_fields(blocks[:, 8:], 16, 4)))


def _decode_q2_k(blocks: Bytes) -> Floats:
    values = _scaled(_half(blocks, 80) * (blocks[:, :16] & 15), _fields(blocks[:, 16:80], 32, 2))
    values -= (_half(blocks, 82) * (blocks[:, :16] >> 4))[..., None]
    return values


def _decode_q3_k(blocks: Bytes) -> Floats:
    three = _fields(blocks[:, 32:96], 32, 2) | _fields(blocks[:, :32], 32, 1) << 2
    six = _fields(blocks[:, 96:104], 8, 4) | _fields(blocks[:, 104:108], 4, 2) << 4
    return _scaled(_half(blocks, 108) * (six - np.float32(32)), three.view(np.int8) - 4)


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
    return _scaled(_half(blocks, 208) * blocks[:, 192:208].view(np.int8), six.view(np.int8) - 32)


def _decode_tq1_0(blocks: Bytes) -> Floats:
    """A byte is a fraction in base 3. Each run of bytes gives all its first digits first."""
    powers = np.array([[1], [3], [9], [27], [81]], np.uint8)
    runs = [(run[:, None] * powers) for run in np.split(blocks[:, :52], [32, 48], axis=1)]
    fractions = np.hstack([run.reshape(len(blocks), -1) for run in runs])[:, :K_BLOCK]
    return _scaled(_half(blocks, 52), (fractions.astype(np.int16) * 3 >> 8) - 1)


def _decode_tq2_0(blocks: Bytes) -> Floats:
    return _half(blocks, 64) * (_fields(blocks[:, :64], 32, 2) - np.float32(1))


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


def _decode_nvfp4(blocks: Bytes) -> Floats:
    """A scale is the top of a small f16: four bits of exponent and three of fraction."""
    bits = np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F).astype(np.uint16) << 7
    scales = bits.view(np.float16).astype(np.float32) * 128
    return _scaled(scales, _MXFP4_DOUBLED.take(_fields(blocks[:, 4:], 8, 4)))


def _with_codebook(name: str, block_bytes: int, f16_bytes: int = 2) -> WeightType:
    decode = partial(_decode_as_gguf, name)
    return WeightType(K_BLOCK, block_bytes, decode, f16_bytes=f16_bytes, has_codebook=True)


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
    "bf16": WeightType(BLOCK, 64, _decode_bf16, _encode_bf16, f16_bytes=64),
    "q4_1": WeightType(BLOCK, 20, _decode_q4_1, f16_bytes=4),
    "q5_0": WeightType(BLOCK, 22, _decode_q5_0),
    "q5_1": WeightType(BLOCK, 24, _decode_q5_1, f16_bytes=4),
    "iq4_nl": WeightType(BLOCK, 18, _decode_iq4_nl),
    "iq4_xs": WeightType(K_BLOCK, 136, _decode_iq4_xs, f16_bytes=4),
    "q2_k": WeightType(K_BLOCK, 84, _decode_q2_k, f16_bytes=4, f16_last=True),
    "q3_k": WeightType(K_BLOCK, 110, _decode_q3_k, f16_last=True),
    "q4_k": WeightType(K_BLOCK, 144, partial(_decode_with_minima, 4), f16_bytes=4),
    "q5_k": WeightType(K_BLOCK, 176, partial(_decode_with_minima, 5), f16_bytes=4),
    "q6_k": WeightType(K_BLOCK, 210, _decode_q6_k, f16_last=True),
    "tq1_0": WeightType(K_BLOCK, 54, _decode_tq1_0, f16_last=True),
    "tq2_0": WeightType(K_BLOCK, 66, _decode_tq2_0, f16_last=True),
    "iq1_s": _with_codebook("IQ1_S", 50),
    "iq1_m": _with_codebook("IQ1_M", 56, f16_bytes=0),
    "iq2_xxs": _with_codebook("IQ2_XXS", 66),
    "iq2_xs": _with_codebook("IQ2_XS", 74),
    "iq2_s": _with_codebook("IQ2_S", 82),
    "iq3_xxs": _with_codebook("IQ3_XXS", 98),
    "iq3_s": _with_codebook("IQ3_S", 110),
    "nvfp4": WeightType(2 * BLOCK, 36, _decode_nvfp4, f16_bytes=0),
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
