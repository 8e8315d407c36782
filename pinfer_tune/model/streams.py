"""The description of a residual that has several streams."""

from dataclasses import dataclass

import numpy as np

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError

# The blocks that read the streams, and the name of each one's ordinary norm.
BLOCK_NORMS = {"attention": "attention_norm", "ffn": "ffn_norm", "head": "norm"}
LAYER_BLOCKS = ("attention", "ffn")
_SMALLEST_WEIGHT = 1e-6


@dataclass(frozen=True)
class Streams:
    """Hyper-connections. Every stream starts as the embedding.

    A block reads the mean of the streams, each after its own norm and a gate on each value. It
    adds its output to each stream with some strength. Gates and strengths come from all streams.
    """

    count: int
    rank: int  # of the two matrices that give the gates

    def check(self, hidden: int) -> None:
        if min(self.count, self.rank) < 1 or hidden % PANEL or self.rank % PANEL:
            raise InputError(
                f"a residual of {self.count} streams needs a hidden size and a rank in multiples "
                f"of {PANEL}, not {hidden} and {self.rank}"
            )

    def matrices(self, block: str, hidden: int) -> dict[str, tuple[int, int]]:
        width = self.count * hidden
        shapes = {"down": (self.rank, width), "up": (width, self.rank)}
        if block in LAYER_BLOCKS:  # the head adds nothing
            shapes["strength"] = (self.count, width)
        return {f"{block}_streams_{part}": shape for part, shape in shapes.items()}

    def vectors(self, block: str, hidden: int) -> dict[str, int]:
        return {f"{block}_streams_norm": self.count * hidden}

    def common_weights(self, weights: Floats) -> Floats:
        """[hidden]: the size that a block's norm weights have in all the streams.

        It serves as the block's ordinary norm, and the blend of the streams is divided by it. That
        changes no result, but lets a later layer's selector guess with its own weights.
        """
        sizes: Floats = np.sqrt((weights.reshape(self.count, -1) ** 2).mean(axis=0))
        return np.maximum(sizes, np.float32(_SMALLEST_WEIGHT))
