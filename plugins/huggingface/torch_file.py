"""Finds the tensors in a file from `torch.save`, without torch.

Its index is a pickle, which could name any function. Only the few names that describe tensors
are accepted, and each stands for inert code here.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pinfer_tune.model.tensor_files import StoredTensor, refuse_pointer
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import MIB

_MAX_INDEX_BYTES = 16 * MIB
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Float": ("F32", 4), "Half": ("F16", 2), "BFloat16": ("BF16", 2), "Double": ("F64", 8),
    "Long": ("I64", 8), "Int": ("I32", 4), "Char": ("I8", 1), "Byte": ("U8", 1),
    "Bool": ("BOOL", 1),
}  # fmt: skip


class _Storage(NamedTuple):
    dtype: str
    item_bytes: int
    key: str
    items: int


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *parts: _View(*parts[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module == "torch" and (kind := _STORAGES.get(name.removesuffix("Storage"))):
            return kind
        raise InputError(
            f"{self._path} asks to run {module}.{name}, and only plain tensors are read from it"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, (dtype, item_bytes), key, _, items, *_ = saved
        return self.storages.setdefault(key, _Storage(dtype, item_bytes, key, items))


def _zipped(file: BinaryIO, path: Path) -> tuple[Any, dict[str, int]]:
    """The saved object, and where each storage starts."""
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        with archive.open(members["data.pkl"]) as member:
            unpickler = _Unpickler(io.BytesIO(member.read(_MAX_INDEX_BYTES)), path)
    saved, starts = unpickler.load(), {}
    for key, storage in unpickler.storages.items():
        info = members[f"data/{key}"]
        if info.compress_type or info.file_size < storage.items * storage.item_bytes:
            raise InputError(f"{path} holds a tensor that is compressed or cut short")
        file.seek(info.header_offset + 26)  # the lengths of its name and its extra field
        starts[key] = info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return saved, starts


def _sequential(file: BinaryIO, path: Path) -> tuple[Any, dict[str, int]]:
    """Before torch 1.6: five pickles, then each storage after its length."""
    opening = io.BytesIO(file.read(_MAX_INDEX_BYTES))
    if _Unpickler(opening, path).load() != _OLD_MAGIC:
        raise ValueError("no magic number")
    unpicklers = [_Unpickler(opening, path) for _ in range(4)]
    *_, saved, keys = (unpickler.load() for unpickler in unpicklers)
    at, starts = opening.tell(), {}
    for storage in (unpicklers[2].storages[key] for key in keys):
        starts[storage.key] = at + 8
        at += 8 + storage.items * storage.item_bytes
    if at > path.stat().st_size:
        raise ValueError("truncated")
    return saved, starts


def _tensor(path: Path, name: str, view: _View, storage_start: int) -> StoredTensor:
    storage, shape, items = view.storage, tuple(map(int, view.shape)), math.prod(view.shape)
    for axis, stride in enumerate(view.strides):
        if shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]):
            raise InputError(f"{path}: {name} is not contiguous; save the model as safetensors")
    if not 0 <= view.start <= storage.items - items:
        raise ValueError("a tensor lies outside its storage")
    offset = storage_start + view.start * storage.item_bytes
    return StoredTensor(path, name, storage.dtype, shape, offset, items * storage.item_bytes)


def read_index(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        refuse_pointer(path, opening := file.read(8))
        file.seek(0)
        try:
            saved, starts = (_zipped if opening.startswith(b"PK") else _sequential)(file, path)
            return {
                str(name): _tensor(path, str(name), view, starts[view.storage.key])
                for name, view in saved.items()
            }
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise InputError(f"{path} is truncated, or not a file of torch tensors") from error
