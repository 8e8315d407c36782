"""A model made ready for reading by cluster: packed on disk, or mapped where it lies."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from pinfer_tune.model.attention import Attention
from pinfer_tune.model.blocks import Matrix, matrix_bytes
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.file_matrix import FileMatrix
from pinfer_tune.model.records import Layout, Record
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.model.weight_types import Bytes, Floats, Quant
from pinfer_tune.store.checksums import CheckedReader, Repair, table_bytes
from pinfer_tune.store.cluster_source import ClusterSource, InPlaceSource, PackedSource
from pinfer_tune.store.in_place_tensors import RowReader
from pinfer_tune.store.layout import PLAIN_TYPES, Order, Packing, StoreQuant, Tensor, end_to_end
from pinfer_tune.store.model_files import ModelFile
from pinfer_tune.store.neuron_order import NeuronOrder
from pinfer_tune.system import native
from pinfer_tune.system.errors import DamagedStoreError, InputError, ModelFileError
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.files import check_version, read_json, validate
from pinfer_tune.system.memo import cache_folder, digest
from pinfer_tune.system.units import round_up

SCHEMA_VERSION = 4
MANIFEST, RECORDS, TENSORS, TOKENIZER = "store.json", "records.bin", "tensors.bin", "tokenizer.json"
CHECKSUMS = "checksums.bin"
_MOST_LAYERS = 4096
_IN_PLACE_ENDING = "-own-tile-in_place"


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
class Integrity:
    tokenizer_sha256: str | None
    # False where a version 1 store got its checksums from its own bytes, without its model.
    from_model: bool


@dataclass(frozen=True)
class InPlace:
    """Where the model's own files have what the store does not hold."""

    files: tuple[FileState, ...]
    matrices: dict[str, FileMatrix]  # by a reader's names; L.gate, L.up and L.down are the experts


def _upgrade_architecture(model: Any) -> Any:
    """Before version 3, a manifest had a count of layers, and the settings that all of them had."""
    if not isinstance(model, dict) or model.get("layers") not in range(1, _MOST_LAYERS + 1):
        return model

    def settings(kind: type, source: dict[str, Any]) -> dict[str, Any]:
        return {one.name: source[one.name] for one in fields(kind) if one.name in source}

    mixer = outer = model.get("transformer")
    if isinstance(outer, dict):
        mixer = settings(Attention, outer)
        outer = outer | {"context_limit": outer.get("sliding_window")}
    layer = {"mixer": mixer, "ffn": settings(Ffn, model)}
    return model | {"transformer": outer, "layers": [layer] * int(model["layers"])}


@dataclass(frozen=True)
class Manifest:
    schema_version: int
    model: str
    weights: str  # the checkpoint's identity
    quant: StoreQuant
    record: Record
    architecture: ModelSpec
    text: TextConfig
    tensors: dict[str, Tensor]
    order: Order = "original"
    own_quants: dict[str, Quant] = field(default_factory=dict)
    conversion: Conversion | None = None
    integrity: Integrity | None = None  # None in version 1, which has no checksums
    in_place: InPlace | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        try:
            content = read_json(path)
        except InputError as error:
            raise DamagedStoreError(folder, str(error)) from error
        version, checksum = content.get("schema_version"), content.pop("checksum", None)
        known = range(2, SCHEMA_VERSION + 1)
        written_by_us = checksum in [digest(content | {"schema_version": one}) for one in known]
        if isinstance(version, int) and version > 0 and not written_by_us:
            check_version(version, SCHEMA_VERSION, path)  # a newer store is not a damaged one
        try:
            model = _upgrade_architecture(content.get("architecture"))
            manifest = validate(cls, content | {"architecture": model}, MANIFEST)
        except InputError as error:
            raise DamagedStoreError(folder, str(error)) from error
        if (version != 1 or checksum) and checksum != digest(content):
            raise DamagedStoreError(folder, f"{MANIFEST} does not match its checksum")
        # The kernels trust these shapes, so they must be the ones that the architecture implies.
        if manifest.tensors != manifest.packing.tensors:
            raise DamagedStoreError(folder, "its tensors do not fit its architecture")
        return manifest

    def to_json(self) -> bytes:
        """With a checksum of its own values, so that the two are replaced in one step."""
        content = TypeAdapter(Manifest).dump_python(self, mode="json")
        return json.dumps(content | {"checksum": digest(content)}, indent=1).encode()

    @cached_property
    def packing(self) -> Packing:
        own = self.own_quants, self.in_place is not None
        return Packing(self.architecture, self.quant, self.record, self.order, *own)

    @cached_property
    def stored_tensors(self) -> dict[str, Tensor]:
        """Those in the store's own file."""
        mapped = self.in_place.matrices.keys() if self.in_place else set()
        kept = (name for name in self.tensors if not self.packing.sources(name).keys() <= mapped)
        return end_to_end({name: self.tensors[name] for name in kept})

    @property
    def file_bytes(self) -> dict[str, int]:
        tensors = {TENSORS: sum(tensor.paged_bytes for tensor in self.stored_tensors.values())}
        if self.in_place:
            return tensors
        return {RECORDS: round_up(self.packing.record_bytes, native.PAGE), **tensors}

    @property
    def checksum_bytes(self) -> int:
        return table_bytes(sum(self.file_bytes.values()))


def sha256(path: Path | None) -> str | None:
    """Never cached, since a file can be damaged without a change in its times."""
    if path is None:
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def store_name(weights: str, quant: StoreQuant, record: Record, order: Order = "original") -> str:
    return f"{weights}-{quant}-{record}" + ("" if order == "original" else f"-{order}")


def in_place_name(model: str, fingerprint: str) -> str:
    """Two files never share one, since a fingerprint does not cover every byte."""
    return f"{digest(model, fingerprint)}{_IN_PLACE_ENDING}"


def is_in_place(folder: Path) -> bool:
    return folder.name.endswith(_IN_PLACE_ENDING)


def is_packed_store(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST) and not is_in_place(folder)  # noqa: PTH113 (Path's raises for long names)


def name_parts(folder: Path) -> dict[str, str]:
    """What `store_name` was given, which tells how to pack a store whose manifest is lost."""
    parts = re.fullmatch(
        r"(?P<weights>.+)-(?P<quant>\w+)-(?P<record>tile|neuron)(-(?P<order>frequency))?",
        folder.name,
    )
    if not parts:
        raise InputError(f"{folder.name} is not the name that a store is given")
    return parts.groupdict("original")


def is_writable(folder: Path) -> bool:
    return all(os.access(path, os.W_OK) for path in (folder, *folder.glob("*.bin")))


def overlay_of(folder: Path) -> Path:
    """A place in the user's cache for newer small files of a store that cannot be written."""
    paths = [folder / name for name in (MANIFEST, RECORDS, TENSORS)]
    written = [path.stat().st_mtime_ns for path in paths if path.exists()]
    return cache_folder() / "overlays" / digest(str(folder.resolve()), written)


def small_files_folder(folder: Path) -> Path:
    """Where a store's small files are written: in the store if possible, or else in its overlay."""
    return folder if is_writable(folder) else overlay_of(folder)


class Loaded:
    """Tensors in memory. A matrix inside a fused tensor is found under its own name too."""

    def __init__(
        self, fill: Callable[[str, Bytes], None], tensors: dict[str, Tensor], packing: Packing
    ) -> None:
        """`fill` reads a tensor into whole pages of zeros."""
        free = native.allocate(np.uint8, sum(tensor.paged_bytes for tensor in tensors.values()))
        self._tensors, self._fused_parts = tensors, packing.fused_parts
        self._data: dict[str, Bytes] = {}
        for name, tensor in tensors.items():
            fill(name, free)
            self._data[name], free = free[: tensor.size_bytes], free[tensor.paged_bytes :]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str) -> Matrix:
        if name in self._fused_parts:
            whole, first_row, rows = self._fused_parts[name]
            return self.matrix(whole).part(first_row, rows)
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
    overlay: Path | None = None  # holds the small files in use, where `folder` cannot be written
    repair: Repair | None = field(default=None, compare=False)  # for damage that a read meets

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Checks the small files, and the sizes of the large ones. It repairs nothing."""
        if folder.is_dir() and not is_writable(folder):
            overlay = overlay_of(folder)
            with suppress(DamagedStoreError):  # there is none yet, or it will be made again
                if not (store := cls(folder, Manifest.read(overlay), overlay))._find_damage():
                    return store
        store = cls(folder, Manifest.read(folder))
        if damage := store._find_damage():
            raise DamagedStoreError(folder, damage)
        return store

    def _find_damage(self) -> str | None:
        sizes, integrity = self.manifest.file_bytes, self.manifest.integrity
        if integrity:
            sizes[CHECKSUMS] = self.manifest.checksum_bytes
        for name, size in sizes.items():
            path = self.checksums if name == CHECKSUMS else self.folder / name
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != size:
                return f"{name} is not {size} bytes long"
        if self.tokenizer and not self.tokenizer.is_file():
            return f"{TOKENIZER} is missing"
        if integrity and sha256(self.tokenizer) != integrity.tokenizer_sha256:
            return f"{TOKENIZER} does not match its checksum"
        return None

    def is_current(self) -> bool:
        """Whether any files that it reads in place are just as they were when it was made."""
        with suppress(ModelFileError):
            states = self.manifest.in_place.files if self.manifest.in_place else ()
            return all(FileState.of(state.path) == state for state in states)
        return False

    @property
    def streamed_from(self) -> Path:
        """A folder on the disk that the records are read from."""
        in_place = self.manifest.in_place
        return Path(in_place.files[0].path).resolve().parent if in_place else self.folder

    @property
    def checksums(self) -> Path:
        return (self.overlay or self.folder) / CHECKSUMS

    @property
    def architecture(self) -> ModelSpec:
        return self.manifest.architecture

    @property
    def packing(self) -> Packing:
        return self.manifest.packing

    @property
    def layout(self) -> Layout:
        return self.packing.layout

    @property
    def tokenizer(self) -> Path | None:
        return (self.overlay or self.folder) / TOKENIZER if self.architecture.transformer else None

    def load_tokenizer(self) -> Tokenizer:
        if not (self.architecture.transformer and self.tokenizer):
            raise InputError("a replay has FFN layers only, so it cannot read or write text")
        return Tokenizer(self.tokenizer, self.manifest.text, self.architecture.transformer.vocab)

    def file(self, name: str) -> CheckedReader:
        before = self.manifest.file_bytes.get(RECORDS, 0) if name == TENSORS else 0
        table = self.checksums if self.manifest.integrity else None
        return CheckedReader(self.folder / name, table, table_bytes(before), self.repair)

    def clusters(self) -> ClusterSource:
        if not (in_place := self.manifest.in_place):
            return PackedSource(self.packing.layouts, self.file(RECORDS))
        return InPlaceSource(self.packing, [*map(ModelFile, in_place.files)], in_place.matrices)

    def in_model_file(self, name: str) -> tuple[ModelFile, FileMatrix] | None:
        """Where one of the reader's matrices is, if it is read in place."""
        in_place = self.manifest.in_place
        if not (in_place and (matrix := in_place.matrices.get(name))):
            return None
        return ModelFile(in_place.files[matrix.file]), matrix

    def _fill(self, file: CheckedReader, name: str, pages: Bytes) -> None:
        if stored := self.manifest.stored_tensors.get(name):
            file.read(stored.offset, stored.size_bytes, pages)
            return
        quant, cols = (
            cast(Quant, self.manifest.tensors[name].kind),
            self.manifest.tensors[name].cols,
        )
        for source, rows in self.packing.sources(name).items():
            found, size = self.in_model_file(source), matrix_bytes(quant, rows, cols)
            assert found
            RowReader(*found, quant).fill(rows, cols, pages[:size])
            pages = pages[size:]

    def load(self, tensors: dict[str, Tensor]) -> Loaded:
        return Loaded(partial(self._fill, self.file(TENSORS)), tensors, self.packing)

    def read(self, name: str) -> NDArray[Any]:
        """One plain tensor."""
        return self.load({name: self.manifest.tensors[name]}).array(name)

    def neuron_order(self) -> NeuronOrder:
        if self.manifest.order == "original":
            return NeuronOrder(self.packing.layouts)
        order = NeuronOrder.stored(self.packing.layouts, self.read("order"))
        if not order.is_permutation():  # C indexes with these
            raise DamagedStoreError(self.folder, "its neuron order repeats or misses a neuron")
        return order
