"""Floats to blocks of f16, q8_0 or q4_0: the bytes of NumPy and the gguf library, made in C."""

import math

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.system.native import constant, lib, pointer

_BLOCK_COLS = 32
_BLOCK_BYTES = {"f16": 64, "q8_0": 34, "q4_0": 18}


def _encode_slowly(quant: str, values: NDArray[np.float32]) -> NDArray[np.uint8]:
    if quant == "f16":
        return values.astype(np.float16).view(np.uint8)
    import gguf  # only packing needs it, and so a deployed process decodes without it

    wide = values.reshape(-1, math.gcd(values.size, 4096))  # gguf is slow on narrow rows
    return gguf.quantize(wide, gguf.GGMLQuantizationType[quant.upper()])


def encode(quant: str, values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """`values` is contiguous, and its rows are whole blocks."""
    if values.dtype == np.float32:
        blocks = np.empty((values.size // _BLOCK_COLS, _BLOCK_BYTES[quant]), np.uint8)
        if lib.pt_encode(constant(quant), pointer(values), len(blocks), pointer(blocks)):
            return blocks
    return _encode_slowly(quant, values)
