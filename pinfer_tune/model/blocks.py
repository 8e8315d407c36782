"""Matrices in the kernels' layouts, which csrc/kernels.h describes: panels, and single rows."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.units import round_up

Quant = Literal["f16", "q8_0", "q4_0"]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

PANEL = 8  # rows
BLOCK = 32  # columns
_BLOCK_BYTES: dict[Quant, int] = {"f16": 64, "q8_0": 34, "q4_0": 18}  # of one row


def panel_bytes(quant: Quant, cols: int) -> int:
    return PANEL * round_up(cols, BLOCK) // BLOCK * _BLOCK_BYTES[quant]


def matrix_bytes(quant: Quant, rows: int, cols: int) -> int:
    return round_up(rows, PANEL) // PANEL * panel_bytes(quant, cols)


def _row_step(quant: Quant) -> int:
    return BLOCK if quant == "f16" else PANEL * BLOCK


def row_bytes(quant: Quant, cols: int) -> int:
    return panel_bytes(quant, round_up(cols, _row_step(quant))) // PANEL


def pad(values: Floats, row_step: int, col_step: int) -> Floats:
    extra = (-values.shape[0] % row_step, -values.shape[1] % col_step)
    return np.pad(values, ((0, extra[0]), (0, extra[1]))) if any(extra) else values


def pack_panels(values: Floats, quant: Quant) -> Bytes:
    """[rows, cols] to [panels, panel_bytes], padded with zeros."""
    values = pad(values, PANEL, BLOCK)
    panels, blocks = values.shape[0] // PANEL, values.shape[1] // BLOCK
    if quant == "f16":
        halves = values.astype(np.float16).reshape(panels, PANEL, -1).transpose(0, 2, 1)
        return np.ascontiguousarray(halves).reshape(panels, -1).view(np.uint8)

    import gguf  # only packing needs it

    kind = gguf.GGMLQuantizationType[quant.upper()]
    wide = values.reshape(-1, math.gcd(values.size, 4096))  # gguf is slow on narrow rows
    plain = gguf.quantize(np.ascontiguousarray(wide), kind).reshape(panels, PANEL, blocks, -1)
    scales = np.ascontiguousarray(plain[..., :2].view(np.uint16).transpose(0, 2, 3, 1))
    words = np.ascontiguousarray(plain[..., 2:].view(np.uint32).transpose(0, 2, 3, 1))
    parts = [part.reshape(panels, blocks, -1).view(np.uint8) for part in (scales, words)]
    return np.concatenate(parts, axis=2).reshape(panels, -1)


def unpack_panels(data: Bytes, quant: Quant, cols: int) -> Floats:
    """Whole panels to [8 * panels, cols]."""
    padded = round_up(cols, BLOCK)
    data = np.ascontiguousarray(data)
    if quant == "f16":
        halves = data.view(np.float16).reshape(-1, padded, PANEL).transpose(0, 2, 1)
        return halves.reshape(-1, padded)[:, :cols].astype(np.float32)

    blocks = data.reshape(-1, padded // BLOCK, PANEL * _BLOCK_BYTES[quant])
    scales = blocks[..., : 2 * PANEL].view(np.float16).astype(np.float32).transpose(0, 2, 1)
    words = blocks[..., 2 * PANEL :].view(np.uint32).reshape(*blocks.shape[:2], -1, PANEL)
    plain = np.ascontiguousarray(words.transpose(0, 3, 1, 2)).view(np.uint8)
    if quant == "q8_0":
        levels = plain.view(np.int8)
    else:
        levels = np.concatenate([plain & 15, plain >> 4], axis=3).view(np.int8) - np.int8(8)
    values: Floats = levels * scales[..., None]
    return values.reshape(-1, padded)[:, :cols]


def pack_rows(values: Floats, quant: Quant) -> Bytes:
    """[rows, cols] to [rows, row_bytes]."""
    values = pad(values, 1, _row_step(quant))
    if quant == "f16":
        return values.astype(np.float16, order="C").view(np.uint8)
    return pack_panels(values.reshape(-1, BLOCK), quant).reshape(len(values), -1)


def unpack_rows(data: Bytes, quant: Quant, cols: int) -> Floats:
    """[rows, row_bytes] to [rows, cols]."""
    if quant == "f16":
        return data.view(np.float16)[:, :cols].astype(np.float32)
    return unpack_panels(data, quant, BLOCK).reshape(len(data), -1)[:, :cols]


@dataclass(frozen=True)
class Matrix:
    """A matrix in panels. Rows and columns do not count the padding."""

    data: Bytes
    quant: Quant
    rows: int
    cols: int

    def __post_init__(self) -> None:
        if self.data.shape != (matrix_bytes(self.quant, self.rows, self.cols),):
            raise ValueError(f"wrong size for a {self.quant} matrix of {self.rows} x {self.cols}")

    def unpack(self, first_row: int, rows: int) -> Floats:
        """Up to `rows` rows, from one that starts a panel."""
        rows = min(rows, self.rows - first_row)
        start, end = (matrix_bytes(self.quant, n, self.cols) for n in (first_row, first_row + rows))
        return unpack_panels(self.data[start:end], self.quant, self.cols)[:rows]
