"""Reads parts of the tensors in a safetensors file.

The format's own library maps the file, which counts against the process's memory, and it cannot
give bfloat16 to NumPy.
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from pinfer_tune.errors import InputError
from pinfer_tune.files import validate
from pinfer_tune.model.blocks import Floats

_MAX_HEADER_BYTES = 100_000_000  # the format's limit
_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size_bytes: int

    def check(self, shape: tuple[int, ...]) -> None:
        where = f"{self.path}: {self.name}"
        if self.shape != shape:
            raise InputError(
                f"{where} has shape {list(self.shape)}, but config.json implies {list(shape)}"
            )
        if self.dtype not in _DTYPES:
            raise InputError(f"{where} is {self.dtype}; only {', '.join(_DTYPES)} are supported")
        if self.size_bytes != math.prod(shape) * _DTYPES[self.dtype].itemsize:
            raise InputError(f"{where} has {self.size_bytes} bytes, which does not fit its shape")

    def read(self, rows: range, cols: range) -> Floats:
        """Part of the tensor, seen as a matrix whose columns are its last dimension."""
        values = np.empty((len(rows), len(cols)), _DTYPES[self.dtype])
        stride = self.shape[-1] * values.itemsize
        start = self.offset + rows.start * stride + cols.start * values.itemsize
        pieces = values.reshape(1, -1) if len(cols) == self.shape[-1] else values
        try:
            with self.path.open("rb", buffering=0) as file:
                for index, piece in enumerate(pieces):
                    if (
                        os.preadv(file.fileno(), [piece.data], start + index * stride)
                        != piece.nbytes
                    ):
                        raise InputError(f"{self.path} is truncated")
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error
        if self.dtype == "BF16":  # the upper half of a float32
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        file_bytes, opening = os.fstat(file.fileno()).st_size, file.read(8)
        if opening == b"version ":
            raise InputError(f"{path} is a Git LFS pointer; fetch the weights with `git lfs pull`")
        length = int.from_bytes(opening, "little")
        if length > min(_MAX_HEADER_BYTES, file_bytes - 8):
            raise InputError(f"{path} is truncated, or not a safetensors file")
        try:
            header = dict(json.loads(file.read(length)))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path} has a damaged safetensors header") from error
    header.pop("__metadata__", None)

    tensors, end = {}, 0
    entries = validate(dict[str, _Entry], header, path)
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.data_offsets[0] < end:
            raise InputError(f"{path} is inconsistent: {name} overlaps another tensor")
        start, end = entry.data_offsets
        tensors[name] = StoredTensor(
            path, name, entry.dtype, entry.shape, 8 + length + start, end - start
        )
    if 8 + length + end > file_bytes:
        raise InputError(f"{path} is truncated: it has {file_bytes} of {8 + length + end} bytes")
    return tensors
