"""Writes a store from a checkpoint, a slab at a time, so that memory stays flat."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from pinfer_tune.errors import InputError
from pinfer_tune.model import catalog
from pinfer_tune.model.blocks import BLOCK, PANEL, Floats, pack_panels, pad
from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.model.direct import DrainingWriter
from pinfer_tune.model.records import Layout, Neurons
from pinfer_tune.model.store import (
    MANIFEST,
    RECORDS,
    SCHEMA_VERSION,
    TENSORS,
    TOKENIZER,
    Manifest,
    Store,
    store_name,
)
from pinfer_tune.model.tensors import Tensor, qkv_rows, tensor_table
from pinfer_tune.progress import Reporter
from pinfer_tune.units import format_size

_SLAB_VALUES = 1 << 19
_F16_MAX = 65504


def ensure_store(
    root: Path, description: Description, weights: Weights, layout: Layout, reporter: Reporter
) -> Store:
    """Opens the store for these weights under `root`, packing it first if it is not there."""
    folder = root / store_name(weights.identity, layout.quant, layout.record)
    if folder.exists():
        return Store.open(folder)
    model = description.architecture
    manifest = Manifest(
        SCHEMA_VERSION, description.name, weights.identity, layout.quant, layout.record,
        model, description.text, tensor_table(model, layout),
    )  # fmt: skip
    try:
        with catalog.staging(root) as partial:
            if not folder.exists():  # another process may have packed it while we waited
                _check_space(root, manifest)
                with reporter.task(f"Packing at {layout.quant}") as update:
                    _write(partial, manifest, _Packer(manifest, weights), update)
                if description.tokenizer:
                    _write_small(partial / TOKENIZER, description.tokenizer.read_bytes())
                _write_small(
                    partial / MANIFEST, TypeAdapter(Manifest).dump_json(manifest, indent=1)
                )
                partial.rename(folder)
    except OSError as error:
        raise InputError(
            f"cannot write the store in {root}: {error.strerror}; choose another with --store-dir"
        ) from error
    return Store.open(folder)


def _check_space(root: Path, manifest: Manifest) -> None:
    needed, free = sum(manifest.file_bytes.values()), shutil.disk_usage(root).free
    if needed > free:
        raise InputError(
            f"not enough disk space in {root}: the store needs {format_size(needed)}, and "
            f"{format_size(free)} is free; make room, or choose another disk with --store-dir"
        )


def _write_small(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _write(
    folder: Path, manifest: Manifest, packer: "_Packer", update: Callable[[float], None]
) -> None:
    total, written = sum(manifest.file_bytes.values()), 0
    # Records come first, because packing them yields the norms of down's columns.
    contents = {
        RECORDS: [packer.records()],
        TENSORS: [packer.tensor(name, tensor) for name, tensor in manifest.tensors.items()],
    }
    for name, sections in contents.items():
        with (folder / name).open("wb") as file:
            writer = DrainingWriter(file)
            for section in sections:
                for slab in section:
                    writer.write(slab)
                    written += len(slab)
                    update(written / total)
                writer.end_page()
            writer.drain()


def _slabs(rows: int, cols: int) -> Iterator[range]:
    step = max(1, _SLAB_VALUES // cols // BLOCK) * BLOCK
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


class _Packer:
    def __init__(self, manifest: Manifest, weights: Weights) -> None:
        self._model = manifest.architecture
        self._layout = manifest.layout
        self._weights = weights
        shape = (self._model.layers, self._model.experts, self._layout.expert_neurons)
        self._down_norms = np.zeros(shape, np.float32)

    def _read(self, name: str, rows: range, cols: range) -> Floats:
        values = self._weights.read(name, rows, cols)
        if not (values.min() >= -_F16_MAX and values.max() <= _F16_MAX):  # a NaN fails both
            raise InputError(f"the weights {name} hold NaN, or values too large for f16")
        return values

    def records(self) -> Iterator[bytes]:
        model, across = self._model, range(self._model.hidden)
        for layer, expert in np.ndindex(model.layers, model.experts):
            for slab in _slabs(model.neurons, model.hidden):
                prefix = f"{layer}.{expert}"
                gate = self._read(f"{prefix}.gate", slab, across) if model.gated else None
                up = self._read(f"{prefix}.up", slab, across)
                down = self._read(f"{prefix}.down", across, slab).T
                self._down_norms[layer, expert, slab] = np.linalg.norm(down, axis=1)
                yield self._layout.pack(Neurons(gate, up, down)).tobytes()

    def tensor(self, name: str, tensor: Tensor) -> Iterator[bytes]:
        for values in self._rows(name, tensor):
            if tensor.kind == "floats" or tensor.kind == "halves":
                yield values.astype("<f4" if tensor.kind == "floats" else "<f2").tobytes()
            else:
                yield pack_panels(values, tensor.kind).tobytes()

    def _rows(self, name: str, tensor: Tensor) -> Iterator[Floats]:
        layer, _, part = name.rpartition(".")
        if part == "down_norms":
            yield self._down_norms[int(layer)]
            return
        sources, row_step = {name: tensor.rows}, 1
        if part == "qkv":
            sources = {f"{layer}.{kind}": rows for kind, rows in qkv_rows(self._model).items()}
            row_step = PANEL
        elif part == "gate_first":
            sources = {f"{layer}.0.{'gate' if self._model.gated else 'up'}": self._model.neurons}
            row_step = self._layout.record_neurons
        elif part == "head" and self._model.transformer and self._model.transformer.tied_head:
            sources = {"embedding": tensor.rows}
        for source, rows in sources.items():
            for slab in _slabs(rows, tensor.cols):
                yield pad(self._read(source, slab, range(tensor.cols)), row_step, 1)
