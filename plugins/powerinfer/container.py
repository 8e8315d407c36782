"""PowerInfer's files: GGUF version 3, with a magic and type ids of its own."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.weight_types import BLOCK, WEIGHT_TYPES, Precision
from pinfer_tune.system.units import round_up

Kind = Precision | Literal["f32", "i32"]
Value = str | list[str] | np.generic | NDArray[Any]  # a number's NumPy type is its type in the file

_ALIGNMENT = 32
_TENSOR_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "i32": 18}  # today's GGUF has i32 as 26
_NUMBER_TYPES = {"uint32": 4, "int32": 5, "float32": 6, "uint64": 10}
_STRING, _ARRAY = 8, 9


def size_bytes(kind: Kind, values: int) -> int:
    if kind == "f32" or kind == "i32":
        return 4 * values
    return values * WEIGHT_TYPES[kind].block_bytes // BLOCK


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: Kind
    shape: tuple[int, ...]  # rows first
    parts: Callable[[], Iterable[NDArray[Any]]]  # called only when the tensor is written

    @property
    def size_bytes(self) -> int:
        return size_bytes(self.kind, math.prod(self.shape))


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    kind = _NUMBER_TYPES[value.dtype.name]
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY, kind, len(value)) + value.tobytes()
    return struct.pack("<I", kind) + value.tobytes()


def _header(values: Mapping[str, Value], tensors: Sequence[Tensor]) -> bytes:
    header, offset = bytearray(struct.pack("<4sIQQ", b"PWRI", 3, len(tensors), len(values))), 0
    for key, value in values.items():
        header += _string(key) + _value(value)
    for tensor in tensors:
        rank, kind = len(tensor.shape), _TENSOR_TYPES[tensor.kind]
        header += _string(tensor.name)
        header += struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), kind, offset)
        offset += round_up(tensor.size_bytes, _ALIGNMENT)
    return bytes(header) + bytes(-len(header) % _ALIGNMENT)


def file_pieces(values: Mapping[str, Value], tensors: Sequence[Tensor]) -> Iterator[bytes]:
    yield _header(values, tensors)
    for tensor in tensors:
        written = 0
        for part in tensor.parts():
            written += part.nbytes
            yield part.tobytes()
        assert written == tensor.size_bytes, tensor.name  # later offsets depend on it
        yield bytes(-written % _ALIGNMENT)
