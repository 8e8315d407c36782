"""The store's fixed-size records, each holding a few neurons' gate, up and down weights."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from pinfer_tune.model import blocks
from pinfer_tune.model.architecture import Activation, Architecture
from pinfer_tune.model.blocks import BLOCK, PANEL, Bytes, Floats, Quant
from pinfer_tune.units import round_up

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

    @classmethod
    def of(cls, model: Architecture, quant: Quant, record: Record) -> Self:
        neurons = round_up(model.neurons, BLOCK if record == "tile" else 1)
        return cls(
            quant, record, model.activation, model.gated, model.hidden, model.experts, neurons
        )

    @property
    def neurons(self) -> int:
        return self.experts * self.expert_neurons

    @property
    def record_neurons(self) -> int:
        return BLOCK if self.record == "tile" else 1

    @property
    def record_bytes(self) -> int:
        if self.record == "tile":
            down = blocks.matrix_bytes(self.quant, self.hidden, BLOCK)
        else:
            down = self._up_bytes
        return (1 + self.gated) * self._up_bytes + down

    @property
    def layer_bytes(self) -> int:
        return self.bytes_of(self.neurons)

    @property
    def _up_bytes(self) -> int:
        if self.record == "tile":
            return blocks.matrix_bytes(self.quant, BLOCK, self.hidden)
        return blocks.row_bytes(self.quant, self.hidden)

    def bytes_of(self, neurons: int) -> int:
        return neurons // self.record_neurons * self.record_bytes

    def pack(self, neurons: Neurons) -> Bytes:
        """[records, record_bytes]"""
        rows = [part for part in (neurons.gate, neurons.up) if part is not None]
        if self.record == "neuron":
            parts = [blocks.pack_rows(part, self.quant) for part in (*rows, neurons.down)]
            return np.concatenate(parts, axis=1)
        down = blocks.pad(neurons.down, BLOCK, PANEL)
        tiles = down.reshape(-1, BLOCK, down.shape[1]).transpose(0, 2, 1)
        matrices = [*(blocks.pad(part, BLOCK, 1) for part in rows), tiles.reshape(-1, BLOCK)]
        parts = [blocks.pack_panels(part, self.quant).reshape(len(tiles), -1) for part in matrices]
        return np.concatenate(parts, axis=1)

    def unpack(self, data: Bytes) -> Neurons:
        records = data.reshape(-1, self.record_bytes)
        cuts = [self._up_bytes, 2 * self._up_bytes][: 1 + self.gated]
        *rows, down_bytes = np.split(records, cuts, axis=1)
        unpack = blocks.unpack_rows if self.record == "neuron" else blocks.unpack_panels
        *gate, up = (unpack(part, self.quant, self.hidden) for part in rows)
        if self.record == "neuron":
            down = unpack(down_bytes, self.quant, self.hidden)
        else:
            tiles = unpack(down_bytes, self.quant, BLOCK).reshape(len(records), -1, BLOCK)
            down = tiles.transpose(0, 2, 1).reshape(len(up), -1)[:, : self.hidden]
        return Neurons(gate[0] if gate else None, up, down)
