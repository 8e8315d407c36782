"""The store's fixed-size records, each holding a few neurons' gate, up and down weights."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from pinfer_tune.model import blocks
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import (
    BLOCK,
    WEIGHT_TYPES,
    Blocks,
    Bytes,
    Floats,
    Quant,
    pad,
    quantise,
)

Record = Literal["tile", "neuron"]


@dataclass(frozen=True)
class Neurons:
    """The weights of some neurons, each [neurons, hidden]: down is transposed."""

    gate: Floats | None
    up: Floats
    down: Floats


@dataclass(frozen=True)
class Layout:
    """The records of one layer, expert after expert."""

    quant: Quant
    record: Record
    activation: Activation
    gated: bool
    hidden: int
    experts: int
    expert_neurons: int  # padded with zero neurons to whole records
    other_down: Quant | None = None  # in tiles, down may have a type of its own
    tile_neurons: int = BLOCK  # 256 where any layer's down is a K-quant

    @property
    def down_quant(self) -> Quant:
        return self.other_down or self.quant

    @property
    def neurons(self) -> int:
        return self.experts * self.expert_neurons

    @property
    def record_neurons(self) -> int:
        return self.tile_neurons if self.record == "tile" else 1

    @property
    def record_bytes(self) -> int:
        if self.record == "tile":
            down = blocks.matrix_bytes(self.down_quant, self.hidden, self.tile_neurons)
        else:
            down = self._up_bytes
        return self.inward_bytes + down

    @property
    def inward_bytes(self) -> int:
        """Those of any gate and of up, which come first in a record."""
        return (1 + self.gated) * self._up_bytes

    @property
    def layer_bytes(self) -> int:
        return self.bytes_of(self.neurons)

    @property
    def _up_bytes(self) -> int:
        if self.record == "tile":
            return blocks.matrix_bytes(self.quant, self.tile_neurons, self.hidden)
        return blocks.row_bytes(self.quant, self.hidden)

    def bytes_of(self, neurons: int) -> int:
        return neurons // self.record_neurons * self.record_bytes

    def join(self, inward: list[Blocks], down: Blocks) -> Bytes:
        """[records, record_bytes], from the rows of any gate and of up, and those of down.

        Down has a row for each neuron in neuron records, and for each output in tiles.
        """
        if self.record == "neuron":
            return np.hstack([blocks.to_rows(part, self.quant) for part in (*inward, down)])
        across = self.tile_neurons // WEIGHT_TYPES[self.down_quant].block_cols
        down = pad(down, PANEL, across)
        tiles = down.reshape(len(down), -1, across, down.shape[2]).transpose(1, 0, 2, 3)
        parts = [blocks.to_panels(pad(part, self.tile_neurons), self.quant) for part in inward]
        parts.append(blocks.to_panels(tiles.reshape(-1, *tiles.shape[2:]), self.down_quant))
        return np.hstack([part.reshape(len(tiles), -1) for part in parts])

    def pack(self, neurons: Neurons) -> Bytes:
        """[records, record_bytes]"""
        inward = [part for part in (neurons.gate, neurons.up) if part is not None]
        down = neurons.down if self.record == "neuron" else neurons.down.T
        return self.join(
            [quantise(part, self.quant) for part in inward], quantise(down, self.down_quant)
        )

    def unpack(self, data: Bytes) -> Neurons:
        records = data.reshape(-1, self.record_bytes)
        cuts = [self._up_bytes, 2 * self._up_bytes][: 1 + self.gated]
        *rows, down_bytes = np.split(records, cuts, axis=1)
        unpack = blocks.unpack_rows if self.record == "neuron" else blocks.unpack_panels
        *gate, up = (unpack(part, self.quant, self.hidden) for part in rows)
        if self.record == "neuron":
            down = unpack(down_bytes, self.quant, self.hidden)
        else:
            tiles = unpack(down_bytes, self.down_quant, self.tile_neurons)
            tiles = tiles.reshape(len(records), -1, self.tile_neurons)
            down = tiles.transpose(0, 2, 1).reshape(len(up), -1)[:, : self.hidden]
        return Neurons(gate[0] if gate else None, up, down)
