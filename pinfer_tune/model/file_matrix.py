"""Where a matrix's rows of blocks lie in a model's own files."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def stored_rows(rows: range, run: int, stride: int, paired_head: int) -> NDArray[np.intp]:
    """Where a file has some of the engine's rows. `Place` describes the other arguments."""
    ids = np.arange(rows.start, rows.stop)
    if size := paired_head:  # in the engine, those rows are half a head apart
        half, pair = np.divmod(ids % size, size // 2)
        ids = ids // size * size + 2 * pair + half
    return ids // run * stride + ids % run if run else ids


@dataclass(frozen=True)
class FileMatrix:
    file: int  # which of the model's files
    offset: int  # bytes, to the first row
    row_bytes: int
    run: int = 0  # these three are as in Place
    stride: int = 0
    paired_head: int = 0
    expert_stride: int = 0  # bytes from one expert's matrix to the next one's

    @property
    def is_in_order(self) -> bool:
        return not (self.run or self.paired_head)

    def row_offsets(self, rows: range) -> NDArray[np.intp]:
        ids = stored_rows(rows, self.run, self.stride, self.paired_head)
        return self.offset + ids * self.row_bytes
