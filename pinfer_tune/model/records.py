"""The store's fixed-size records, each holding a few neurons' gate, up and down weights."""

from dataclasses import dataclass
from functools import cached_property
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
    tile_neurons: int = BLOCK  # 256 where any layer's down has longer blocks
    other_gate: Quant | None = None  # in tiles, the gate may too. `quant` is always up's

    @property
    def gate_quant(self) -> Quant:
        """Up's, where there is no gate."""
        return self.other_gate or self.quant

    @property
    def down_quant(self) -> Quant:
        return self.other_down or self.quant

    @property
    def inward_quants(self) -> tuple[Quant, ...]:
        """The types of any gate and of up, which come first in a record."""
        return (self.gate_quant, self.quant) if self.gated else (self.quant,)

    @property
    def quants(self) -> tuple[Quant, ...]:
        """The type of each part of a record, in order."""
        return *self.inward_quants, self.down_quant

    @cached_property
    def part_bytes(self) -> tuple[int, ...]:
        """The bytes of each part of a record, in order."""
        if self.record == "neuron":
            return tuple(blocks.row_bytes(quant, self.hidden) for quant in self.quants)
        tile, hidden = self.tile_neurons, self.hidden
        inward = (blocks.matrix_bytes(quant, tile, hidden) for quant in self.inward_quants)
        return *inward, blocks.matrix_bytes(self.down_quant, hidden, tile)

    @property
    def neurons(self) -> int:
        return self.experts * self.expert_neurons

    @property
    def record_neurons(self) -> int:
        return self.tile_neurons if self.record == "tile" else 1

    @property
    def record_bytes(self) -> int:
        return sum(self.part_bytes)

    @property
    def layer_bytes(self) -> int:
        return self.bytes_of(self.neurons)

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
        typed = zip(inward, self.inward_quants, strict=True)
        parts = [blocks.to_panels(pad(part, self.tile_neurons), quant) for part, quant in typed]
        parts.append(blocks.to_panels(tiles.reshape(-1, *tiles.shape[2:]), self.down_quant))
        return np.hstack([part.reshape(len(tiles), -1) for part in parts])

    def pack(self, neurons: Neurons) -> Bytes:
        """[records, record_bytes]"""
        inward = [part for part in (neurons.gate, neurons.up) if part is not None]
        down = neurons.down if self.record == "neuron" else neurons.down.T
        return self.join(
            list(map(quantise, inward, self.inward_quants)), quantise(down, self.down_quant)
        )

    def unpack(self, data: Bytes) -> Neurons:
        records = data.reshape(-1, self.record_bytes)
        *rows, down_bytes = np.split(records, np.cumsum(self.part_bytes[:-1]), axis=1)
        unpack = blocks.unpack_rows if self.record == "neuron" else blocks.unpack_panels
        typed = zip(rows, self.inward_quants, strict=True)
        *gate, up = (unpack(part, quant, self.hidden) for part, quant in typed)
        if self.record == "neuron":
            down = unpack(down_bytes, self.quant, self.hidden)
        else:
            tiles = unpack(down_bytes, self.down_quant, self.tile_neurons)
            tiles = tiles.reshape(len(records), -1, self.tile_neurons)
            down = tiles.transpose(0, 2, 1).reshape(len(up), -1)[:, : self.hidden]
        return Neurons(gate[0] if gate else None, up, down)
