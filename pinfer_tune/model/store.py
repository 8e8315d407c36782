"""A model packed on disk for reading by cluster."""

import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from pinfer_tune import native
from pinfer_tune.errors import InputError
from pinfer_tune.files import check_version, read_json, validate
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import Matrix
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.direct import DirectReader
from pinfer_tune.model.packing import PLAIN_TYPES, Order, Packing, StoreQuant, Tensor
from pinfer_tune.model.quants import Bytes, Floats, Quant
from pinfer_tune.model.records import Layout, Record
from pinfer_tune.units import round_up

SCHEMA_VERSION = 1
MANIFEST, RECORDS, TENSORS, TOKENIZER = "store.json", "records.bin", "tensors.bin", "tokenizer.json"


@dataclass(frozen=True)
class Conversion:
    """What packing changed in the file's values."""

    share: float  # of the weights; the others kept their quantised values
    error: float  # their RMS change over their RMS, from a sample of each tensor

    @property
    def notable(self) -> bool:
        return self.error >= 1e-3

    @property
    def sentence(self) -> str:
        return (
            f"Packing converted {self.share:.0%} of the weights, with a relative error of "
            f"{self.error:.2%}. That loss is outside the quality budget."
        )


@dataclass(frozen=True)
class Manifest:
    schema_version: int
    model: str
    weights: str  # the checkpoint's identity
    quant: StoreQuant
    record: Record
    architecture: Architecture
    text: TextConfig
    tensors: dict[str, Tensor]
    order: Order = "original"
    own_quants: dict[str, Quant] = field(default_factory=dict)
    conversion: Conversion | None = None

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.architecture, self.quant, self.record, self.order, self.own_quants)

    @property
    def file_bytes(self) -> dict[str, int]:
        return {
            RECORDS: round_up(self.packing.record_bytes, native.PAGE),
            TENSORS: sum(tensor.paged_bytes for tensor in self.tensors.values()),
        }


def store_name(weights: str, quant: StoreQuant, record: Record, order: Order = "original") -> str:
    return f"{weights}-{quant}-{record}" + ("" if order == "original" else f"-{order}")


class Loaded:
    """Tensors in memory."""

    def __init__(self, file: DirectReader, tensors: dict[str, Tensor]) -> None:
        free = native.allocate(np.uint8, sum(tensor.paged_bytes for tensor in tensors.values()))
        self._tensors = tensors
        self._data: dict[str, Bytes] = {}
        for name, tensor in tensors.items():
            self._data[name] = file.read(tensor.offset, tensor.size_bytes, free)
            free = free[tensor.paged_bytes :]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str) -> Matrix:
        tensor = self._tensors[name]
        return Matrix(self._data[name], cast(Quant, tensor.kind), tensor.rows, tensor.cols)

    def array(self, name: str) -> NDArray[Any]:
        tensor = self._tensors[name]
        return self._data[name].view(PLAIN_TYPES[tensor.kind]).reshape(tensor.rows, tensor.cols)

    def vector(self, name: str) -> Floats:
        return self._data[name].view(np.float32)

    def optional(self, name: str) -> Floats | None:
        """A norm or a bias that only some models have."""
        return self.vector(name) if name in self else None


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
        if self.manifest.tensors != self.packing.tensors:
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
    def packing(self) -> Packing:
        return self.manifest.packing

    @property
    def layout(self) -> Layout:
        return self.packing.layout

    @property
    def tokenizer(self) -> Path | None:
        return self.folder / TOKENIZER if self.architecture.transformer else None

    def file(self, name: str) -> DirectReader:
        return DirectReader(self.folder / name)

    def load(self, tensors: dict[str, Tensor]) -> Loaded:
        return Loaded(self.file(TENSORS), tensors)

    def read(self, name: str) -> NDArray[Any]:
        """One plain tensor."""
        return self.load({name: self.manifest.tensors[name]}).array(name)

    def neuron_order(self) -> "NeuronOrder":
        if self.manifest.order == "original":
            return NeuronOrder(self.layout, None)
        ids, width = self.read("order"), self.layout.expert_neurons
        for layer in ids:  # C indexes with these
            if (np.sort(layer.reshape(-1, width)) != np.arange(width)).any():
                raise InputError(f"the store {self.folder} is damaged (its neuron order)")
        return NeuronOrder(self.layout, ids)


@dataclass(frozen=True)
class NeuronOrder:
    """Only the records are reordered. Everything else lists neurons by their original ids."""

    layout: Layout
    ids: NDArray[np.int32] | None  # [layers, neurons]: each stored neuron's id in its expert

    def originals(self, layer: int) -> NDArray[np.intp]:
        """[neurons]: each stored neuron's original place in the layer."""
        places = np.arange(self.layout.neurons)
        if self.ids is not None:
            places += self.ids[layer] - places % self.layout.expert_neurons
        return places

    def arrange(self, layer: int, values: NDArray[Any]) -> NDArray[Any]:
        """Puts the last axis, a layer's neurons, in the order of the records."""
        if self.ids is None:
            return values
        return np.ascontiguousarray(values[..., self.originals(layer)])
