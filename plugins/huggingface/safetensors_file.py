"""Finds the tensors in a safetensors file.

The format's own library maps the file, which counts against the process's memory, and it cannot
give bfloat16 to NumPy.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from pinfer_tune.model.tensor_files import StoredTensor, refuse_pointer
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import validate

_MAX_HEADER_BYTES = 100_000_000  # the format's limit


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:

        def read(start: int, size: int) -> bytes:
            file.seek(start)
            return file.read(size)

        return parse_header(path, os.fstat(file.fileno()).st_size, read)


def parse_header(
    path: Path, file_bytes: int, read: Callable[[int, int], bytes]
) -> dict[str, StoredTensor]:
    """`read` takes an offset and a size."""
    refuse_pointer(path, opening := read(0, 8))
    length = int.from_bytes(opening, "little")
    if length > min(_MAX_HEADER_BYTES, file_bytes - 8):
        raise InputError(f"{path} is truncated, or not a safetensors file")
    try:
        header = dict(json.loads(read(8, length)))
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
