"""A model packed on disk for reading by cluster."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pinfer_tune import native
from pinfer_tune.errors import InputError
from pinfer_tune.files import check_version, read_json, validate
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import Bytes, Floats, Matrix, Quant
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.direct import DirectReader
from pinfer_tune.model.records import Layout, Record
from pinfer_tune.model.tensors import Tensor, tensor_table
from pinfer_tune.units import round_up

SCHEMA_VERSION = 1
MANIFEST, RECORDS, TENSORS, TOKENIZER = "store.json", "records.bin", "tensors.bin", "tokenizer.json"


@dataclass(frozen=True)
class Manifest:
    schema_version: int
    model: str
    weights: str  # the checkpoint's identity
    quant: Quant
    record: Record
    architecture: Architecture
    text: TextConfig
    tensors: dict[str, Tensor]

    @property
    def layout(self) -> Layout:
        return Layout.of(self.architecture, self.quant, self.record)

    @property
    def file_bytes(self) -> dict[str, int]:
        return {
            RECORDS: round_up(self.architecture.layers * self.layout.layer_bytes, native.PAGE),
            TENSORS: sum(tensor.paged_bytes for tensor in self.tensors.values()),
        }


def store_name(weights: str, quant: Quant, record: Record) -> str:
    return f"{weights}-{quant}-{record}"


class Loaded:
    """Tensors in memory."""

    def __init__(self, file: DirectReader, tensors: dict[str, Tensor]) -> None:
        free = native.allocate(np.uint8, sum(tensor.paged_bytes for tensor in tensors.values()))
        self._tensors = tensors
        self._data: dict[str, Bytes] = {}
        for name, tensor in tensors.items():
            self._data[name] = file.read(tensor.offset, tensor.size_bytes, free)
            free = free[tensor.paged_bytes :]

    def matrix(self, name: str) -> Matrix:
        tensor = self._tensors[name]
        assert tensor.kind != "floats"
        assert tensor.kind != "halves"
        return Matrix(self._data[name], tensor.kind, tensor.rows, tensor.cols)

    def vector(self, name: str) -> Floats:
        return self._data[name].view(np.float32)

    def halves(self, name: str) -> NDArray[Any]:
        return self._data[name].view(np.float16)


@dataclass(frozen=True)
class Store:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        content = read_json(path)
        check_version(content.get("schema_version"), SCHEMA_VERSION, path)
        store = cls(folder, validate(Manifest, content, path))
        if damage := store._damage():
            command = [
                "pinfer-tune",
                "cache",
                "--store-dir",
                str(folder.parent),
                "--delete",
                folder.name,
            ]
            raise InputError(
                f"the store {folder} is damaged ({damage}); remove it with "
                f"`{shlex.join(command)}`, and it will be packed again"
            )
        return store

    def _damage(self) -> str | None:
        # The kernels trust these shapes, so they must be the ones that the architecture implies.
        if self.manifest.tensors != tensor_table(self.architecture, self.layout):
            return "its tensors do not fit its architecture"
        for name, size in self.manifest.file_bytes.items():
            path = self.folder / name
            if not path.is_file() or path.stat().st_size != size:
                return f"{name} is not {size} bytes long"
        return None

    @property
    def architecture(self) -> Architecture:
        return self.manifest.architecture

    @property
    def layout(self) -> Layout:
        return self.manifest.layout

    @property
    def tokenizer(self) -> Path | None:
        return self.folder / TOKENIZER if self.architecture.transformer else None

    def file(self, name: str) -> DirectReader:
        return DirectReader(self.folder / name)

    def load(self, tensors: dict[str, Tensor]) -> Loaded:
        return Loaded(self.file(TENSORS), tensors)
