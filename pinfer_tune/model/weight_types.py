"""Quantised blocks in GGUF's own order: each row is a series of blocks."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Precision = Literal["f16", "q8_0", "q4_0"]  # those that any weights can be packed at
Quant = Literal["f16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k", "q2"]  # q2 is for predictors
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Blocks = Bytes  # [rows, blocks, bytes]; a block of zero bytes holds zeros

BLOCK, K_BLOCK = 32, 256  # columns
K_QUANTS: tuple[Quant, ...] = ("q4_k", "q5_k", "q6_k")
BLOCK_BYTES: dict[Quant, int] = {
    "f16": 64, "q8_0": 34, "q4_0": 18, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q2": 10,
}  # fmt: skip


def block_cols(quant: Quant) -> int:
    return K_BLOCK if quant in K_QUANTS else BLOCK


def pad(values: NDArray[Any], *steps: int) -> NDArray[Any]:
    """Adds zeros, until each of the first axes is a multiple of its step."""
    extra = [(0, -size % step) for size, step in zip(values.shape, steps, strict=False)]
    extra += [(0, 0)] * (values.ndim - len(steps))
    return np.pad(values, extra) if any(after for _, after in extra) else values


def _quantise_q2(values: Floats) -> Bytes:
    """Levels one RMS apart are best for normal weights. The scale is then fitted to them."""
    x = values.reshape(-1, BLOCK)
    rms = np.sqrt(np.einsum("ij,ij->i", x, x) / BLOCK)[:, None]
    levels = (x > -rms).astype(np.uint8) + (x > 0) + (x > rms)
    centred = levels - np.float32(1.5)
    scales = np.einsum("ij,ij->i", x, centred) / np.einsum("ij,ij->i", centred, centred)
    packed = sum(levels[:, 8 * k : 8 * k + 8] << 2 * k for k in range(4))
    return np.hstack([scales.astype(np.float16)[:, None].view(np.uint8), packed], dtype=np.uint8)


def quantise(values: Floats, quant: Quant) -> Blocks:
    """[rows, cols], padded with zeros to whole blocks. K-quants are only ever read from a file."""
    values = np.ascontiguousarray(pad(values, 1, BLOCK))
    if quant == "f16":
        data = values.astype(np.float16).view(np.uint8)
    elif quant == "q2":
        data = _quantise_q2(values)
    else:
        import gguf  # only packing needs it

        wide = values.reshape(-1, math.gcd(values.size, 4096))  # gguf is slow on narrow rows
        data = gguf.quantize(wide, gguf.GGMLQuantizationType[quant.upper()])
    return data.reshape(len(values), -1, BLOCK_BYTES[quant])


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _fields(data: Bytes, run: int, bits: int) -> Bytes:
    """Each run of bytes gives its lowest fields first, then the next lowest, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = data.reshape(len(data), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _dequantise_k(blocks: Bytes, quant: Quant) -> Floats:
    if quant == "q6_k":
        six = _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4
        scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
        values: Floats = scales[..., None] * (six.view(np.int8) - 32).reshape(-1, 16, 16)
        return values
    levels = _fields(blocks[:, -128:], 32, 4)
    if quant == "q5_k":
        levels |= _fields(blocks[:, 16:48], 32, 1) << 4
    own, shared = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4, 4)
    small = np.concatenate([own & 63, shared.reshape(-1, 2, 4) | own >> 6 << 4], axis=2)
    scales, minima = (_half(blocks, 2 * kind) * small[:, kind] for kind in (0, 1))
    values = scales[..., None] * levels.reshape(-1, 8, 32)
    values -= minima[..., None]
    return values


def dequantise(blocks: Blocks, quant: Quant) -> Floats:
    """[rows, cols], with any padding. A deployed process uses this, so it leaves gguf out."""
    flat = np.ascontiguousarray(blocks).reshape(-1, BLOCK_BYTES[quant])
    if quant == "f16":
        values = flat.view(np.float16).astype(np.float32)
    elif quant in K_QUANTS:
        values = _dequantise_k(flat, quant)
    elif quant == "q8_0":
        values = _half(flat, 0) * flat[:, 2:].view(np.int8)
    else:
        run, bits, middle = (16, 4, 8) if quant == "q4_0" else (8, 2, 1.5)
        values = _half(flat, 0) * (_fields(flat[:, 2:], run, bits) - np.float32(middle))
    return values.reshape(len(blocks), -1)
