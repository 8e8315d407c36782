"""The mixers' states for one sequence, in one block of the host's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.mixers.base import StatefulMixer
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.system import native


class ArrayStates:
    def __init__(self, mixers: Sequence[StatefulMixer], model: ModelSpec, context: int) -> None:
        sizes = [spec.state_bytes(context) for spec in model.mixers]
        saved = model.checkpointed_layers(context)
        sizes += [sizes[layer] for layer in saved]
        memory = native.allocate(np.uint8, sum(sizes))  # in one piece, to get huge pages
        parts = np.split(memory, np.cumsum(sizes[:-1], dtype=int))
        self._mixers = mixers
        self.layers = [mixer.state_in(part) for mixer, part in zip(mixers, parts, strict=False)]
        self.pointers = [native.ffi.cast("void *", state.ctypes.data) for state in self.layers]
        self._checkpoint = {
            layer: mixers[layer].state_in(part)
            for layer, part in zip(saved, parts[len(mixers) :], strict=False)
        }

    def _filled(self, position: int) -> list[NDArray[Any]]:
        pairs = zip(self._mixers, self.layers, strict=True)
        return [view for mixer, state in pairs for view in mixer.filled(state, position)]

    def reset(self) -> None:
        for view in self._filled(0):
            view[...] = 0

    def snapshot(self, position: int) -> list[NDArray[Any]]:
        return [view.copy() for view in self._filled(position)]

    def restore(self, snapshot: list[NDArray[Any]], position: int) -> None:
        for view, saved in zip(self._filled(position), snapshot, strict=True):
            view[...] = saved

    def save_checkpoint(self, layer: int) -> None:
        if layer in self._checkpoint:
            self._checkpoint[layer][...] = self.layers[layer]

    def restore_checkpoint(self) -> None:
        for layer, saved in self._checkpoint.items():
            self.layers[layer][...] = saved
