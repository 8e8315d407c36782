"""Matrices in the kernels' layouts, which csrc/kernels.h describes: panels, and single rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.weight_types import (
    BLOCK,
    BLOCK_BYTES,
    Blocks,
    Bytes,
    Floats,
    Quant,
    block_cols,
    dequantise,
    pad,
    quantise,
)
from pinfer_tune.system.units import round_up

PANEL = 8  # rows
_HALVES_BYTES: dict[Quant, int] = {"f16": 64, "q4_k": 4, "q5_k": 4}  # that open a block; or 2


def panel_bytes(quant: Quant, cols: int) -> int:
    return PANEL * round_up(cols, block_cols(quant)) // block_cols(quant) * BLOCK_BYTES[quant]


def matrix_bytes(quant: Quant, rows: int, cols: int) -> int:
    return round_up(rows, PANEL) // PANEL * panel_bytes(quant, cols)


def row_bytes(quant: Quant, cols: int) -> int:
    return panel_bytes(quant, cols if quant == "f16" else round_up(cols, PANEL * BLOCK)) // PANEL


def to_panels(blocks: Blocks, quant: Quant) -> Bytes:
    """[panels, panel_bytes], padded with rows of zeros."""
    rows = pad(np.roll(blocks, 2, axis=2) if quant == "q6_k" else blocks, PANEL)
    rows = np.ascontiguousarray(rows).reshape(-1, PANEL, *rows.shape[1:])
    cut, shape = _HALVES_BYTES.get(quant, 2), (len(rows), rows.shape[2], -1)
    parts: list[NDArray[Any]] = [rows[..., :cut].view(np.uint16), rows[..., cut:].view(np.uint32)]
    turned = [np.ascontiguousarray(part.transpose(0, 2, 3, 1)) for part in parts if part.size]
    joined = np.concatenate([part.reshape(shape).view(np.uint8) for part in turned], axis=2)
    return joined.reshape(len(rows), -1)


def _from_panels(data: Bytes, quant: Quant, cols: int) -> Blocks:
    size, cut = PANEL * BLOCK_BYTES[quant], PANEL * _HALVES_BYTES.get(quant, 2)
    panels = np.ascontiguousarray(data).reshape(-1, panel_bytes(quant, cols) // size, size)
    parts: list[NDArray[Any]] = [
        panels[..., :cut].view(np.uint16),
        panels[..., cut:].view(np.uint32),
    ]
    split = [part.reshape(*panels.shape[:2], -1, PANEL) for part in parts if part.size]
    turned = [np.ascontiguousarray(part.transpose(0, 3, 1, 2)).view(np.uint8) for part in split]
    blocks = np.concatenate(turned, axis=3).reshape(-1, panels.shape[1], BLOCK_BYTES[quant])
    return np.roll(blocks, -2, axis=2) if quant == "q6_k" else blocks


def pack_panels(values: Floats, quant: Quant) -> Bytes:
    """[rows, cols] to [panels, panel_bytes], padded with zeros."""
    return to_panels(quantise(values, quant), quant)


def unpack_panels(data: Bytes, quant: Quant, cols: int) -> Floats:
    """Whole panels to [8 * panels, cols]."""
    return dequantise(_from_panels(data, quant, cols), quant)[:, :cols]


def to_rows(blocks: Blocks, quant: Quant) -> Bytes:
    """[rows, row_bytes]"""
    if quant == "f16":
        return blocks.reshape(len(blocks), -1)
    as_rows = pad(blocks, 1, PANEL).reshape(-1, 1, BLOCK_BYTES[quant])
    return to_panels(as_rows, quant).reshape(len(blocks), -1)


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
