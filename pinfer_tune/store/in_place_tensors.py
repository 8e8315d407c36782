"""Reads the matrices outside the records from the model's own files."""

import errno

import numpy as np

from pinfer_tune.model.blocks import PANEL, interleave, panel_bytes
from pinfer_tune.model.file_matrix import FileMatrix
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Bytes, Floats, Quant, dequantise, pad
from pinfer_tune.store.model_files import ModelFile
from pinfer_tune.system import native
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.units import MIB

_SLAB_BYTES = 1 * MIB


class RowReader:
    def __init__(self, file: ModelFile, matrix: FileMatrix, quant: Quant) -> None:
        self.file, self._matrix, self._quant = file, matrix, quant
        self._pages = np.zeros(0, np.uint8)

    def _read(self, rows: range) -> Bytes:
        """[rows, row_bytes]. The next call may overwrite it."""
        offsets, size = self._matrix.row_offsets(rows), self._matrix.row_bytes
        start, span = int(offsets.min()), int(np.ptp(offsets)) + size
        if len(self._pages) < span + 2 * PAGE:
            self._pages = native.allocate(np.uint8, span + 2 * PAGE)
        found = self.file.read(start, span, self._pages).reshape(-1, size)
        return found if self._matrix.is_in_order else found[(offsets - start) // size]

    def row(self, index: int) -> Floats:
        """With any padding."""
        blocks = pad(self._read(range(index, index + 1)), 1, WEIGHT_TYPES[self._quant].block_bytes)
        with np.errstate(all="ignore"):
            values: Floats = dequantise(blocks, self._quant)[0]
        if not np.isfinite(values).all():
            raise self.file.failure(errno.EDOM)
        return values

    def fill(self, rows: int, cols: int, out: Bytes) -> None:
        """Writes the whole matrix as panels."""
        panels = out.reshape(-1, panel_bytes(self._quant, cols))
        step = max(_SLAB_BYTES // panels.shape[1], 1) * PANEL
        for first in range(0, rows, step):
            slab = self._read(range(first, min(first + step, rows)))
            if not interleave(slab, self._quant, panels[first // PANEL :][: step // PANEL]):
                raise self.file.failure(errno.EDOM)
        self.file.check()
