"""Reads parts of the tensors in a checkpoint's files, which are never mapped or loaded whole."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pinfer_tune.model.weight_types import Blocks, Bytes, Floats, Quant
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import remembered
from pinfer_tune.system.native import lib, pointer

_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_COMPARED_VALUES = 1 << 19  # at a time


def read_rows(descriptor: int, offset: int, stride: int, data: Bytes) -> None:
    """Fills each row of `data` from its own place in a file. Raises EOFError or OSError."""
    rows, size = data.shape
    if size > stride:
        raise ValueError("the rows overlap")
    if data.size and (
        error := lib.pt_read_rows(descriptor, offset, stride, rows, size, pointer(data))
    ):
        raise EOFError if error < 0 else OSError(error, os.strerror(error))


def read_window(path: Path, offset: int, row_bytes: int, rows: range, part: range) -> Bytes:
    """The same part, in bytes, of each of a matrix's rows."""
    data = np.empty((len(rows), len(part)), np.uint8)
    try:
        with path.open("rb", buffering=0) as file:
            read_rows(file.fileno(), offset + rows.start * row_bytes + part.start, row_bytes, data)
    except EOFError:
        raise InputError(f"{path} is truncated") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return data


def refuse_pointer(path: Path, opening: bytes) -> None:
    if opening.startswith(b"version "[: max(len(opening), 4)]):
        raise InputError(f"{path} is a Git LFS pointer; fetch the weights with `git lfs pull`")


def check_shape(
    where: str, found: tuple[int, ...], wanted: tuple[int, ...], implied_by: str
) -> None:
    if found != wanted:
        raise InputError(
            f"{where} has shape {list(found)}, but {implied_by} implies {list(wanted)}"
        )


@dataclass(frozen=True)
class StoredTensor:
    """Values in row-major order: floats, or the bytes of a quantised tensor."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size_bytes: int

    @property
    def where(self) -> str:
        return f"{self.path}: {self.name}"

    @property
    def quant(self) -> Quant | None:
        return None

    @property
    def _item_bytes(self) -> int:
        return np.dtype(_FLOATS.get(self.dtype, np.uint8)).itemsize

    def check(self, shape: tuple[int, ...], implied_by: str) -> None:
        self.check_bytes(shape, implied_by, _FLOATS)

    def check_bytes(self, shape: tuple[int, ...], implied_by: str, dtypes: Collection[str]) -> None:
        """Each of the dtypes is one of the floats, or a single byte."""
        check_shape(self.where, self.shape, shape, implied_by)
        if self.dtype not in dtypes:
            raise InputError(
                f"{self.where} is {self.dtype}; only {', '.join(dtypes)} are supported"
            )
        if self.size_bytes != math.prod(shape) * self._item_bytes:
            raise InputError(
                f"{self.where} has {self.size_bytes} bytes, which does not fit its shape"
            )

    def blocks(self, rows: range, cols: range) -> Blocks:
        raise TypeError(f"{self.name} is read as floats")

    def read_bytes(self, rows: range, cols: range) -> Bytes:
        """Part of the tensor, seen as a matrix whose columns are its last dimension."""
        size = self._item_bytes
        part = range(cols.start * size, cols.stop * size)
        return self.window(self.shape[-1] * size, rows, part)

    def window(self, row_bytes: int, rows: range, part: range) -> Bytes:
        """Every read comes here, so that a subclass can take the bytes from elsewhere."""
        return read_window(self.path, self.offset, row_bytes, rows, part)

    def read(self, rows: range, cols: range) -> Floats:
        values = self.read_bytes(rows, cols).view(_FLOATS[self.dtype])
        if self.dtype == "BF16":  # the upper half of a float32
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)


def equal_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two matrices are equal."""
    if first.shape != second.shape or len(first.shape) != 2 or 0 in first.shape:
        return False
    for tensor in (first, second):
        tensor.check(first.shape, first.name)
    rows, cols = first.shape
    step = max(_COMPARED_VALUES // cols, 1)
    windows = ((range(at, min(at + step, rows)), range(cols)) for at in range(0, rows, step))
    return all(np.array_equal(first.read(*window), second.read(*window)) for window in windows)


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """As `equal_values`, but they are read once for each state of their files."""
    key: list[object] = ["same values"]
    for tensor in (first, second):
        state = tensor.path.stat()
        key += [str(tensor.path), tensor.name, state.st_size, state.st_mtime_ns, state.st_ctime_ns]
    return remembered(key, lambda: "same" if equal_values(first, second) else "different") == "same"
