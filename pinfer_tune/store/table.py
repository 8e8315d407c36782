"""A table of embeddings that stays on disk, and whose rows are read as they are needed.

It is stored row after row, and not in panels, so nearly every row lies within one page.
"""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.blocks import PANEL, panel_bytes
from pinfer_tune.model.weight_types import Floats, Quant, dequantise
from pinfer_tune.store.checksums import CheckedReader
from pinfer_tune.store.layout import Tensor
from pinfer_tune.store.model_files import ModelFile
from pinfer_tune.system import native
from pinfer_tune.system.native import lib, pointer

_BYTES_PER_VALUE = 12  # the floats of two steps, and the temporaries that decode them


def row_bytes(tensor: Tensor) -> int:
    return panel_bytes(cast(Quant, tensor.kind), tensor.cols) // PANEL


class Table:
    """Reads run on PT_TABLE_READERS threads of their own, between `request` and `collect`."""

    def __init__(self, file: CheckedReader | ModelFile, tensor: Tensor, max_rows: int) -> None:
        self._file, self._tensor, self._row_bytes = file, tensor, row_bytes(tensor)
        self._rows = native.allocate(np.uint8, max_rows, self._row_bytes)
        self._offsets = np.zeros(0, np.int64)
        created = lib.pt_table_create(file.fd, file.direct, file.checksums, self._row_bytes)
        self._table = native.own(created, lib.pt_table_destroy, file)

    @staticmethod
    def size_bytes(tensor: Tensor, max_rows: int) -> int:
        """Its memory, apart from its threads' stacks."""
        per_row = row_bytes(tensor) + _BYTES_PER_VALUE * tensor.cols
        return int(lib.pt_table_bytes(row_bytes(tensor))) + max_rows * per_row

    @property
    def read_bytes(self) -> int:
        return int(lib.pt_table_read_bytes(self._table))

    def request(self, rows: NDArray[np.int64]) -> None:
        if rows.size > len(self._rows) or not 0 <= rows.min() <= rows.max() < self._tensor.rows:
            raise ValueError("too many rows, or one outside the table")
        self._offsets = self._tensor.offset + rows.ravel() * self._row_bytes
        self._start()

    def _start(self) -> None:
        lib.pt_table_request(self._table, pointer(self._offsets), len(self._offsets))

    def collect(self) -> Floats:
        """[requested rows, cols]. A read that meets damage has the store repaired."""
        if error := lib.pt_table_collect(self._table, pointer(self._rows)):
            self._file.recover(self._file.failure(error))
            self._start()
            if error := lib.pt_table_collect(self._table, pointer(self._rows)):
                raise self._file.failure(error)
        values = dequantise(self._rows[: len(self._offsets)], cast(Quant, self._tensor.kind))
        return np.ascontiguousarray(values[:, : self._tensor.cols])
