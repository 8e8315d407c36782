"""Turns a checkpoint into a store's bytes, a slab at a time, so that memory stays flat."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

import numpy as np

from pinfer_tune.model.blocks import PANEL, to_panels
from pinfer_tune.model.checkpoint import QuantisedWeights, Weights
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.weight_types import (
    BLOCK,
    WEIGHT_TYPES,
    Blocks,
    Floats,
    Quant,
    dequantise,
    pad,
    quantise,
)
from pinfer_tune.store.layout import PLAIN_TYPES, Kind, Packing, Tensor
from pinfer_tune.store.store import Conversion
from pinfer_tune.system.errors import InputError

_SLAB_VALUES = 1 << 19
_SAMPLE_ROWS = 4  # of each slab, for the conversion's error
_F16_MAX = 65504
# No type's weight is more than 4096 times its block's scale, so scales up to these are safe.
_SAFE_F16_BITS, _SAFE_EXPONENT = 0x4400, 129  # both stand for 4


class BadWeightsError(InputError):
    """Packing these weights again would fail again."""


@dataclass
class Slab:
    """The next bytes of a file, and what was learnt while they were made."""

    data: bytes = b""
    kept: int = 0  # weights
    # For each matrix that was converted: its weights, and their squared error and size.
    converted: list[tuple[int, float, float]] = field(default_factory=list)
    down_norms: bytes = b""  # of its neurons, if it holds records
    ends_section: bool = False  # zeros then fill the last page


Job = Callable[[], Slab]


@dataclass(frozen=True)
class Tally:
    """Sums over slabs. Their last bits depend on the order, so slabs are added in the file's."""

    kept: int = 0
    converted: int = 0
    squared_error: float = 0.0
    squared_size: float = 0.0

    def plus(self, slab: Slab) -> "Tally":
        converted, error, size = self.converted, self.squared_error, self.squared_size
        for weights, more_error, more_size in slab.converted:
            converted, error, size = converted + weights, error + more_error, size + more_size
        return Tally(self.kept + slab.kept, converted, error, size)

    def conversion(self) -> Conversion:
        error = math.sqrt(self.squared_error / self.squared_size) if self.squared_size else 0
        return Conversion(self.converted / (self.converted + self.kept), error)


def _slabs(rows: int, cols: int, multiple: int = BLOCK) -> Iterator[range]:
    step = max(1, _SLAB_VALUES // cols // multiple) * multiple
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def most_slab_values(packing: Packing) -> int:
    """The most weights of one matrix that a job holds."""
    matrices = (tensor for tensor in packing.tensors.values() if tensor.rows > 1)
    widest = max([packing.model.hidden, *(tensor.cols for tensor in matrices)])
    return max(_SLAB_VALUES, packing.layout.tile_neurons * widest)


def _surely_in_range(blocks: Blocks, quant: Quant) -> bool:
    """Whether the scales alone show that f16 can hold every weight. That saves decoding them."""
    kind = WEIGHT_TYPES[quant]
    if kind.exponent_bytes:
        return bool(blocks[..., : kind.exponent_bytes].max() <= _SAFE_EXPONENT)
    if not kind.f16_bytes:
        return False
    scales = blocks[..., -kind.f16_bytes :] if kind.f16_last else blocks[..., : kind.f16_bytes]
    if quant == "iq4_xs":  # its second field is no float
        scales = scales[..., :2]
    if scales.strides[-1] != 1:
        scales = np.ascontiguousarray(scales)
    return bool((scales.view(np.uint16) & 0x7FFF).max() <= _SAFE_F16_BITS)


def _convert(values: Floats, quant: Quant, slab: Slab) -> Blocks:
    blocks, sample = quantise(values, quant), values[:_SAMPLE_ROWS].astype(np.float64)
    change = dequantise(blocks[:_SAMPLE_ROWS], quant)[:, : sample.shape[1]] - sample
    error, size = (float((part**2).mean()) * values.size for part in (change, sample))
    slab.converted.append((values.size, error, size))
    return blocks


class Packer:
    """Jobs may run in any order and at the same time, except that `down_norms` need the records.

    `expert` and `tensor` run them one by one, and count them towards `conversion`.
    """

    def __init__(self, packing: Packing, weights: Weights) -> None:
        self._packing, self._model, self._weights = packing, packing.model, weights
        self._quantised = weights if isinstance(weights, QuantisedWeights) else None
        self._down_norms = [
            np.zeros((layout.experts, layout.expert_neurons), np.float32)
            for layout in packing.layouts
        ]
        self._tally = Tally()

    def conversion(self) -> Conversion:
        return self._tally.conversion()

    def expert(self, layer: int, expert: int) -> Iterator[bytes]:
        """Whole records, with the neurons in their original order."""
        return self._run(self._expert_jobs(layer, expert))

    def tensor(self, name: str, tensor: Tensor) -> Iterator[bytes]:
        """A layer's `down_norms` are known only once all of its experts have been packed."""
        return self._run(self.tensor_jobs(name, tensor))

    def _run(self, jobs: Iterator[Job]) -> Iterator[bytes]:
        for job in jobs:
            slab = job()
            self._tally = self._tally.plus(slab)
            yield slab.data

    def record_jobs(self) -> Iterator[Job]:
        for layer, ffn in enumerate(self._model.ffns):
            for expert in range(ffn.experts):
                yield from self._expert_jobs(layer, expert)

    def load_down_norms(self, file: BinaryIO) -> None:
        """Stands in for the first of `record_jobs`. The file has their slabs' norms, in order."""
        for norms, ffn in zip(self._down_norms, self._model.ffns, strict=True):
            known = np.frombuffer(file.read(4 * ffn.experts * ffn.neurons), np.float32)
            norms[:, : ffn.neurons].flat[: len(known)] = known

    def _expert_jobs(self, layer: int, expert: int) -> Iterator[Job]:
        tile = self._packing.layouts[layer].tile_neurons
        for neurons in _slabs(self._model.ffns[layer].neurons, self._model.hidden, tile):
            yield partial(self._records, layer, expert, neurons)

    def tensor_jobs(self, name: str, tensor: Tensor) -> Iterator[Job]:
        layer, _, part = name.rpartition(".")
        if part == "down_norms":
            yield lambda: Slab(self._down_norms[int(layer)].tobytes())
            return
        row_step = self._packing.layout.record_neurons if part == "gate_first" else PANEL
        cols = range(tensor.cols)
        for source, count in self._packing.sources(name).items():
            for rows in _slabs(count, tensor.cols, self._packing.layout.tile_neurons):
                yield partial(self._rows, source, rows, cols, tensor.kind, row_step, part == TABLE)

    def _records(self, layer: int, expert: int, neurons: range) -> Slab:
        model, across, slab = self._model, range(self._model.hidden), Slab()
        layout, prefix = self._packing.layouts[layer], f"{layer}.{expert}"
        parts = ("gate", "up") if model.gated else ("up",)
        inward = [
            self._blocks(f"{prefix}.{part}", neurons, across, quant, slab)
            for part, quant in zip(parts, layout.inward_quants, strict=True)
        ]
        values = self._read(name := f"{prefix}.down", across, neurons)
        if layout.record == "neuron":
            down = _convert(values.T, layout.quant, slab)
        else:
            own = self._own_blocks(name, across, neurons, layout.down_quant, slab)
            down = _convert(values, layout.down_quant, slab) if own is None else own
        norms = self._down_norms[layer][expert, neurons.start : neurons.stop]
        norms[:] = np.linalg.norm(values, axis=0)
        slab.data, slab.down_norms = layout.join(inward, down).tobytes(), norms.tobytes()
        return slab

    def _rows(
        self, name: str, rows: range, cols: range, kind: Kind, row_step: int, is_table: bool
    ) -> Slab:
        if kind == "floats" or kind == "halves" or kind == "ints":
            return Slab(self._read(name, rows, cols).astype(PLAIN_TYPES[kind]).tobytes())
        blocks = pad(self._blocks(name, rows, cols, kind, slab := Slab()), row_step)
        slab.data = (blocks if is_table else to_panels(blocks, kind)).tobytes()
        return slab

    def _blocks(self, name: str, rows: range, cols: range, quant: Quant, slab: Slab) -> Blocks:
        """A file's own blocks of this type are kept as they are."""
        blocks = self._own_blocks(name, rows, cols, quant, slab)
        if blocks is None:
            return _convert(self._read(name, rows, cols), quant, slab)
        if not _surely_in_range(blocks, quant):
            self._read(name, rows, cols)  # which refuses what is out of range
        return blocks

    def _own_blocks(
        self, name: str, rows: range, cols: range, quant: Quant, slab: Slab
    ) -> Blocks | None:
        if self._quantised is None:
            return None
        blocks = self._quantised.blocks(name, rows, cols, quant)
        slab.kept += 0 if blocks is None else len(rows) * len(cols)
        return blocks

    def _read(self, name: str, rows: range, cols: range) -> Floats:
        values = self._weights.read(name, rows, cols)
        if not (values.min() >= -_F16_MAX and values.max() <= _F16_MAX):  # a NaN fails both
            raise BadWeightsError(f"the weights {name} hold NaN, or values too large for f16")
        return values
