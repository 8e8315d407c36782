"""Turns a checkpoint into a store's bytes, a slab at a time, so that memory stays flat."""

import math
from collections.abc import Iterator

import numpy as np

from pinfer_tune.model.blocks import PANEL, to_panels
from pinfer_tune.model.checkpoint import QuantisedWeights, Weights
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.weight_types import BLOCK, Blocks, Floats, Quant, dequantise, pad, quantise
from pinfer_tune.store.layout import PLAIN_TYPES, Packing, Tensor
from pinfer_tune.store.store import Conversion
from pinfer_tune.system.errors import InputError

_SLAB_VALUES = 1 << 19
_SAMPLE_ROWS = 4  # of each slab, for the conversion's error
_F16_MAX = 65504


def _slabs(rows: int, cols: int, multiple: int = BLOCK) -> Iterator[range]:
    step = max(1, _SLAB_VALUES // cols // multiple) * multiple
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


class Packer:
    def __init__(self, packing: Packing, weights: Weights) -> None:
        self._packing, self._model, self._weights = packing, packing.model, weights
        self._down_norms = [
            np.zeros((layout.experts, layout.expert_neurons), np.float32)
            for layout in packing.layouts
        ]
        self._kept = self._converted = 0  # weights
        self._squared_error = self._squared_size = 0.0

    def conversion(self) -> Conversion:
        error = math.sqrt(self._squared_error / self._squared_size) if self._squared_size else 0
        return Conversion(self._converted / (self._converted + self._kept), error)

    def _read(self, name: str, rows: range, cols: range) -> Floats:
        values = self._weights.read(name, rows, cols)
        if not (values.min() >= -_F16_MAX and values.max() <= _F16_MAX):  # a NaN fails both
            raise InputError(f"the weights {name} hold NaN, or values too large for f16")
        return values

    def _convert(self, values: Floats, quant: Quant) -> Blocks:
        blocks, sample = quantise(values, quant), values[:_SAMPLE_ROWS].astype(np.float64)
        change = dequantise(blocks[:_SAMPLE_ROWS], quant)[:, : sample.shape[1]] - sample
        self._converted += values.size
        self._squared_error += float((change**2).mean()) * values.size
        self._squared_size += float((sample**2).mean()) * values.size
        return blocks

    def _blocks(self, name: str, rows: range, cols: range, quant: Quant) -> tuple[Blocks, Floats]:
        """Returns blocks and their values. A file's own blocks of this type are kept as is."""
        values = self._read(name, rows, cols)
        if isinstance(self._weights, QuantisedWeights):
            blocks = self._weights.blocks(name, rows, cols, quant)
            if blocks is not None:
                self._kept += values.size
                return blocks, values
        return self._convert(values, quant), values

    def records(self) -> Iterator[bytes]:
        for layer, ffn in enumerate(self._model.ffns):
            for expert in range(ffn.experts):
                yield from self.expert(layer, expert)

    def expert(self, layer: int, expert: int) -> Iterator[bytes]:
        """Whole records, with the neurons in their original order."""
        model, across = self._model, range(self._model.hidden)
        layout, prefix = self._packing.layouts[layer], f"{layer}.{expert}"
        for slab in _slabs(model.ffns[layer].neurons, model.hidden, layout.tile_neurons):
            inward = [
                self._blocks(f"{prefix}.{part}", slab, across, quant)[0]
                for part, quant in zip(
                    ("gate", "up")[not model.gated :], layout.inward_quants, strict=True
                )
            ]
            if layout.record == "tile":
                down, values = self._blocks(f"{prefix}.down", across, slab, layout.down_quant)
            else:
                values = self._read(f"{prefix}.down", across, slab)
                down = self._convert(values.T, layout.quant)
            self._down_norms[layer][expert, slab] = np.linalg.norm(values, axis=0)
            yield layout.join(inward, down).tobytes()

    def tensor(self, name: str, tensor: Tensor) -> Iterator[bytes]:
        """A layer's `down_norms` are known only once all of its experts have been packed."""
        layer, _, part = name.rpartition(".")
        if part == "down_norms":
            yield self._down_norms[int(layer)].tobytes()
            return
        sources, row_step, cols = {name: tensor.rows}, PANEL, range(tensor.cols)
        if name in self._packing.fused:
            sources = self._packing.fused[name]
        elif part == "gate_first":
            first = "gate" if self._model.gated else "up"
            sources = {f"{layer}.0.{first}": self._model.ffns[int(layer)].neurons}
            row_step = self._packing.layout.record_neurons
        elif part == "head" and self._model.transformer and self._model.transformer.tied_head:
            sources = {"embedding": tensor.rows}
        for source, rows in sources.items():
            for slab in _slabs(rows, tensor.cols, self._packing.layout.tile_neurons):
                if tensor.kind == "floats" or tensor.kind == "halves" or tensor.kind == "ints":
                    yield self._read(source, slab, cols).astype(PLAIN_TYPES[tensor.kind]).tobytes()
                else:
                    blocks = pad(self._blocks(source, slab, cols, tensor.kind)[0], row_step)
                    yield (blocks if part == TABLE else to_panels(blocks, tensor.kind)).tobytes()
