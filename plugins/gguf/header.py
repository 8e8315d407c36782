"""Parses a GGUF's header, and checks each size that it claims before anything is allocated.

The format's own reader maps the file, believes its sizes, and takes seconds over a vocabulary.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType
from numpy.typing import DTypeLike
from pinfer_tune.plugins.gguf.paths import part_paths
from pinfer_tune.plugins.gguf.tensor import GgufTensor

from pinfer_tune.model.tensor_files import refuse_pointer
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import MIB

_MAX_HEADER_BYTES, _MAX_ITEMS, _MAX_ENTRIES, _MAX_DIMENSIONS = 128 * MIB, 1 << 22, 1 << 17, 4

Opener = Callable[[Path], tuple[BinaryIO, int]]  # gives a file to read in order, and its size


@dataclass(frozen=True)
class Gguf:
    paths: list[Path]
    values: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _Parser:
    def __init__(self, file: BinaryIO, path: Path, file_bytes: int) -> None:
        self._file, self._path, self.file_bytes = file, path, file_bytes
        _check_opening(path, opening := file.read(8))
        self.at = len(opening)

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} has a damaged header: {cause}")

    def _take(self, size: int) -> bytes:
        self.at += size
        if self.at > _MAX_HEADER_BYTES:
            raise self.damaged(f"it claims a value of {size} bytes")
        if self.at > self.file_bytes:
            raise InputError(f"{self._path} is truncated: it ends inside its header")
        return self._file.read(size)

    def numbers(self, dtype: DTypeLike, count: int = 1) -> list[Any]:
        return list(np.frombuffer(self._take(count * np.dtype(dtype).itemsize), dtype).tolist())

    def count(self, what: str, limit: int, dtype: DTypeLike = "<u8") -> int:
        found: int = self.numbers(dtype)[0]
        if found > limit:
            raise self.damaged(f"it claims {found} {what}")
        return found

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise self.damaged(f"a value has the type {kind}")
        return self.numbers(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)], count)

    def value(self) -> Any:
        if (kind := self.numbers("<u4")[0]) != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self.numbers("<u4")[0], self.count("items in a list", _MAX_ITEMS))

    def entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, its shape with the columns last, its type and its offset."""
        name, dimensions = self.string(), self.count("dimensions", _MAX_DIMENSIONS, "<u4")
        shape = tuple(reversed(self.numbers("<u8", dimensions)))
        return name, shape, self.numbers("<u4")[0], self.numbers("<u8")[0]


def _check_opening(path: Path, opening: bytes) -> None:
    refuse_pointer(path, opening)
    if opening.startswith(b"PWRI"):
        raise InputError(f"{path} is in PowerInfer's own format; give the model it was made from")
    if len(opening) < 8 or not opening.startswith(b"GGUF"):
        raise InputError(f"{path} is truncated, or not a GGUF file")
    if (version := int.from_bytes(opening[4:], "little")) not in (2, 3):
        found = "is big-endian" if version > 0xFFFF else f"has GGUF version {version}"
        raise InputError(f"{path} {found}; versions 2 and 3 are read, in little-endian")


def _open(path: Path) -> tuple[BinaryIO, int]:
    file = path.open("rb")
    return file, os.fstat(file.fileno()).st_size


def _read(path: Path, opener: Opener) -> Gguf:
    file, file_bytes = opener(path)
    with file:
        parser = _Parser(file, path, file_bytes)
        entry_count = parser.count("tensors", _MAX_ENTRIES)
        value_count = parser.count("keys", _MAX_ENTRIES)
        values: dict[str, Any] = {}
        for _ in range(value_count):
            if (key := parser.string()) in values:
                raise parser.damaged(f"it has the key {key!r} twice")
            values[key] = parser.value()
        entries = [parser.entry() for _ in range(entry_count)]
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise parser.damaged(f"its alignment is {alignment!r}")

    tensors, end = {}, parser.at + -parser.at % alignment
    first = end
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry[3]):
        if number not in GGML_QUANT_SIZES:
            raise InputError(f"{path}: {name} has the type {number}, which is not supported")
        tensor = GgufTensor(path, name, GGMLQuantizationType(number), shape, first + offset)
        if not shape or shape[-1] % tensor.block_cols or tensor.offset < end or name in tensors:
            raise parser.damaged(f"{name} is not whole blocks, or overlaps another tensor")
        if math.prod(shape) > 1 << 40:
            raise parser.damaged(f"it claims the shape {list(shape)} for {name}")
        tensors[name], end = tensor, tensor.offset + tensor.size_bytes
    if tensors and end > parser.file_bytes:
        raise InputError(f"{path} is truncated: it has {parser.file_bytes} of {end} bytes")
    return Gguf([path], values, tensors)


def read_parts(path: Path, opener: Opener = _open) -> Gguf:
    """The whole model, given any one of its parts."""
    try:
        given = _read(path, opener)
        if (count := given.values.get("split.count", 1)) in (0, 1):
            return given
        if len(paths := part_paths(path)) != count:
            raise InputError(
                f"{path} is one of {count} parts, whose names must end as in -00001-of-00002.gguf"
            )
        parts = [given if other == path else _read(other, opener) for other in paths]
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    tensors: dict[str, GgufTensor] = {}
    for number, part in enumerate(parts):
        if part.values.get("split.no", number) != number or tensors.keys() & part.tensors.keys():
            raise InputError(f"{part.paths[0]} is not part {number + 1} of this model")
        tensors |= part.tensors
    return Gguf(paths, parts[0].values, tensors)
