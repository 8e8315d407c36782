"""Pruned f16 matrices in compressed rows: of single weights (CSR), or of 4 x 4 blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.weight_types import Floats

Side = Literal[1, 4]
_CSR_STEP = 8  # entries that the kernel takes at once


@dataclass(frozen=True)
class Pruned:
    side: Side
    cols: int
    starts: NDArray[np.uint32]  # [rows / side + 1]
    columns: NDArray[np.uint16]  # [entries], in steps of `side`
    values: NDArray[np.float16]  # [entries, side, side]

    def __post_init__(self) -> None:
        lengths = self.starts[1:].astype(np.int64) - self.starts[:-1]
        if (
            self.starts[-1] != len(self.columns)
            or self.values.shape != (len(self.columns), self.side, self.side)
            or (lengths < 0).any()
            or (self.side == 1 and (lengths % _CSR_STEP).any())
            or self.columns.max(initial=0) >= self.cols // self.side
        ):
            raise ValueError("the parts of a pruned matrix do not fit together")

    @classmethod
    def of(cls, dense: Floats, side: Side) -> Self:
        """Keeps the entries that are not all zero. Both sizes are multiples of `side`."""
        rows, cols = dense.shape
        entries = dense.reshape(rows // side, side, cols // side, side).transpose(0, 2, 1, 3)
        row_ids, col_ids = np.nonzero(entries.any(axis=(2, 3)))
        counts = np.bincount(row_ids, minlength=len(entries))
        padding = -counts % (_CSR_STEP if side == 1 else 1)
        starts = np.cumsum([0, *(counts + padding)]).astype(np.uint32)
        places = np.arange(len(row_ids)) + (np.cumsum(padding) - padding)[row_ids]
        columns = np.zeros(starts[-1], np.uint16)
        values = np.zeros((starts[-1], side, side), np.float16)
        columns[places], values[places] = col_ids, entries[row_ids, col_ids]
        return cls(side, cols, starts, columns, values)

    @property
    def rows(self) -> int:
        return (len(self.starts) - 1) * self.side

    @property
    def size_bytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes + self.values.nbytes


@runtime_checkable
class PrunedBackend(Protocol):
    """A backend that `kernels` can time on pruned matrices."""

    def pruned_product(self, matrix: Pruned, threads: int) -> Callable[[Floats], Floats]:
        """A function from [cols] to [rows], whose next call may overwrite its result."""
