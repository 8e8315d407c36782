"""One tensor of a GGUF, of any type that the gguf library can decode."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import cast

import gguf
import numpy as np

from pinfer_tune.model.tensor_files import check_shape, read_window
from pinfer_tune.model.weight_types import (
    BLOCK,
    WEIGHT_TYPES,
    Blocks,
    Bytes,
    Floats,
    Quant,
    dequantise,
    pad,
)
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up

_FLOATS = ("F32", "F16")


@cache
def _decodes(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int

    @property
    def block_cols(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][1]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) // self.block_cols * self.block_bytes

    @property
    def quant(self) -> Quant | None:
        """The engine's type whose blocks are this tensor's."""
        name = self.kind.name.lower()
        return cast(Quant, name) if name in WEIGHT_TYPES and name != "f16" else None

    @property
    def own_quant(self) -> Quant:
        return "f16" if self.kind.name in _FLOATS else self.quant or "q8_0"

    def check(self, shape: tuple[int, ...], implied_by: str) -> None:
        where = f"{self.path}: {self.name}"
        check_shape(where, self.shape, shape, implied_by)
        if not _decodes(self.kind):
            raise InputError(f"{where} has the type {self.kind.name}, which is not supported")

    def blocks(self, rows: range, cols: range) -> Blocks:
        """The blocks that hold any of these columns."""
        if self.quant == "bf16":  # the engine's blocks are 32 of the file's
            first, end = cols.start // BLOCK * BLOCK, round_up(cols.stop, BLOCK)
            data = _window(self, rows, range(first, min(end, self.shape[-1])))
            return pad(data, 1, 2 * BLOCK).reshape(len(rows), -1, 2 * BLOCK)
        return _window(self, rows, cols).reshape(len(rows), -1, self.block_bytes)

    def read(self, rows: range, cols: range) -> Floats:
        with np.errstate(all="ignore"):  # the packer refuses a NaN by name
            if self.quant and self.quant != "bf16":
                values = dequantise(self.blocks(rows, cols), self.quant)
            else:
                values = gguf.dequantize(_window(self, rows, cols), self.kind)
        first = cols.start % self.block_cols
        return values[:, first : first + len(cols)]


@lru_cache(maxsize=1)  # the packer asks for a slab's values, and then for its blocks
def _window(tensor: GgufTensor, rows: range, cols: range) -> Bytes:
    width, size = tensor.block_cols, tensor.block_bytes
    part = range(cols.start // width * size, -(-cols.stop // width) * size)
    return read_window(tensor.path, tensor.offset, tensor.shape[-1] // width * size, rows, part)
