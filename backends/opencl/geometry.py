"""The kernels' compile-time sizes and their buffer sizes. ffn.cl defines the terms."""

from dataclasses import dataclass
from functools import cached_property

from pinfer_tune.model.blocks import PANEL, panel_bytes, row_bytes
from pinfer_tune.model.weight_types import BLOCK
from pinfer_tune.plugin import Layout
from pinfer_tune.system.units import round_up

WORK_GROUP_SIZES = (64, 128, 256)  # the first is a whole number of warps or waves on any GPU
UNIT = 16  # offsets into the records count in this many bytes
BATCH = 4  # tokens of a prompt that share a read of the weights
SLICE_ROWS = 128  # to fill a large GPU, down is sliced until slices x tokens reaches this

_COLS = {"f16": 2, "q8_0": 4, "q4_0": 8}


@dataclass(frozen=True)
class Geometry:
    layout: Layout
    max_tokens: int

    @cached_property
    def tiled(self) -> bool:
        return self.layout.record == "tile"

    @cached_property
    def interleaved(self) -> bool:
        """A quantised row has each 256 columns as [32 columns][8 blocks]."""
        return not self.tiled and self.layout.quant != "f16"

    @cached_property
    def width(self) -> int:
        return round_up(self.layout.hidden, PANEL * BLOCK if self.interleaved else BLOCK)

    @cached_property
    def row_pieces(self) -> int:
        return self.width // _COLS[self.layout.quant] // (1 if self.tiled else PANEL)

    @cached_property
    def down_pieces(self) -> int:
        return self.row_pieces * (BLOCK // PANEL if self.tiled else 1)

    def defines(self, group: int, batch: int) -> list[str]:
        layout = self.layout
        row = (panel_bytes if self.tiled else row_bytes)(layout.quant, layout.hidden) // UNIT
        values = {
            layout.quant.upper(): 1,
            layout.activation.upper(): 1,
            "TILE": int(self.tiled),
            "GATED": int(layout.gated),
            "GROUP": group,
            "BATCH": batch,
            "NEURONS": layout.neurons,
            "EXPERT_NEURONS": layout.expert_neurons,
            "WIDTH": self.width,
            "PANELS": round_up(layout.hidden, PANEL) // PANEL,
            "ROW_PIECES": self.row_pieces,
            "ROW": row,
            "PART": row * (BLOCK // PANEL if self.tiled else 1),
        }
        return [f"-D{name}={value}" for name, value in values.items()]

    @property
    def argument_floats(self) -> int:
        """Inputs, scales and mask; the list, biases and floors; and the padding after each."""
        layout = self.layout
        by_token = self.width + layout.experts + layout.neurons // 4 + 1
        return self.max_tokens * by_token + 5 * layout.neurons + 12

    @property
    def factor_floats(self) -> int:
        return self.max_tokens * self.layout.neurons

    @property
    def partial_floats(self) -> int:
        return max(SLICE_ROWS, self.max_tokens) * self.width

    @property
    def scratch_bytes(self) -> int:
        """The host's and the device's buffers together, since they may share one memory."""
        on_host = self.argument_floats + 2 * self.max_tokens * self.width
        return 4 * (on_host + self.argument_floats + self.factor_floats + self.partial_floats)
