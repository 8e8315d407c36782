"""Matrices in the kernels' layouts: panels, and single rows. See csrc/kernels/kernels.h."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.weight_types import (
    BLOCK,
    WEIGHT_TYPES,
    Blocks,
    Bytes,
    Floats,
    Quant,
    dequantise,
    pad,
    quantise,
)
from pinfer_tune.system.native import ffi, lib, pointer
from pinfer_tune.system.units import round_up

PANEL = 8  # rows


def panel_bytes(quant: Quant, cols: int) -> int:
    kind = WEIGHT_TYPES[quant]
    return PANEL * round_up(cols, kind.block_cols) // kind.block_cols * kind.block_bytes


def matrix_bytes(quant: Quant, rows: int, cols: int) -> int:
    return round_up(rows, PANEL) // PANEL * panel_bytes(quant, cols)


def row_bytes(quant: Quant, cols: int) -> int:
    return panel_bytes(quant, cols if quant == "f16" else round_up(cols, PANEL * BLOCK)) // PANEL


def _split(data: Bytes, quant: Quant, rows: int) -> list[NDArray[Any]]:
    """Cuts the last axis, a block of so many rows, into the units that panels interleave."""
    kind = WEIGHT_TYPES[quant]
    cuts = [rows * kind.exponent_bytes, rows * (kind.exponent_bytes + kind.f16_bytes)]
    parts = zip(np.split(data, cuts, axis=-1), (np.uint8, np.uint16, np.uint32), strict=True)
    return [part.view(unit) for part, unit in parts if part.size]


def block_form(quant: Quant) -> dict[str, int]:
    """The fields of a pt_block_form."""
    kind = WEIGHT_TYPES[quant]
    return {
        "cols": kind.block_cols,
        "bytes": kind.block_bytes,
        "single_bytes": kind.exponent_bytes,
        "half_bytes": kind.f16_bytes,
        "halves_last": kind.f16_last,
        "exponent_bits": 0x7F80 if quant == "bf16" else 0x7C00,
        "float_bytes": 2 if quant == "iq4_xs" else kind.f16_bytes,
    }


def interleave(rows: Bytes, quant: Quant, panels: Bytes) -> bool:
    """Fills [panels, panel_bytes] from [rows, bytes]. Returns whether the weights are finite."""
    form, (count, size) = block_form(quant), rows.shape
    source = ffi.new("pt_rows *", [pointer(rows), size, count, size])
    shape = len(panels), panels.shape[1] // (PANEL * form["bytes"])
    return bool(
        lib.pt_interleave(ffi.new("pt_block_form *", form), source, *shape, pointer(panels))
    )


def to_panels(blocks: Blocks, quant: Quant) -> Bytes:
    """[panels, panel_bytes], padded with rows of zeros."""
    rows = np.ascontiguousarray(blocks).reshape(len(blocks), -1)
    panels = np.empty((round_up(len(rows), PANEL) // PANEL, PANEL * rows.shape[1]), np.uint8)
    interleave(rows, quant, panels)
    return panels


def _from_panels(data: Bytes, quant: Quant, cols: int) -> Blocks:
    kind = WEIGHT_TYPES[quant]
    size = PANEL * kind.block_bytes
    panels = np.ascontiguousarray(data).reshape(-1, panel_bytes(quant, cols) // size, size)
    split = [part.reshape(*panels.shape[:2], -1, PANEL) for part in _split(panels, quant, PANEL)]
    turned = [np.ascontiguousarray(part.transpose(0, 3, 1, 2)).view(np.uint8) for part in split]
    blocks = np.concatenate(turned, axis=3).reshape(-1, panels.shape[1], kind.block_bytes)
    return np.roll(blocks, -kind.f16_bytes, axis=2) if kind.f16_last else blocks


def pack_panels(values: Floats, quant: Quant) -> Bytes:
    """[rows, cols] to [panels, panel_bytes], padded with zeros."""
    return to_panels(quantise(values, quant), quant)


def unpack_panels(data: Bytes, quant: Quant, cols: int, rows: list[int] | None = None) -> Floats:
    """Whole panels to [8 * panels, cols], or to only these of their rows."""
    blocks = _from_panels(data, quant, cols)
    return dequantise(blocks if rows is None else blocks[rows], quant)[:, :cols]


def to_rows(blocks: Blocks, quant: Quant) -> Bytes:
    """[rows, row_bytes]"""
    if quant == "f16":
        return blocks.reshape(len(blocks), -1)
    as_rows = pad(blocks, 1, PANEL).reshape(-1, 1, blocks.shape[2])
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

    def part(self, first_row: int, rows: int) -> "Matrix":
        """Up to `rows` rows, from one that starts a panel."""
        rows = min(rows, self.rows - first_row)
        start, end = (matrix_bytes(self.quant, n, self.cols) for n in (first_row, first_row + rows))
        return Matrix(self.data[start:end], self.quant, rows, self.cols)

    def slabs(self, values: int, multiple: int = PANEL) -> Iterator[Floats]:
        """The rows as floats, about so many values at a time, in multiples of so many rows."""
        step = round_up(values // self.cols + 1, multiple)
        for part in (self.part(row, step) for row in range(0, self.rows, step)):
            yield unpack_panels(part.data, self.quant, self.cols)[: part.rows]
