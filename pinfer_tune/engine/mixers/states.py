"""The mixers' states for one sequence, in one block of the host's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.mixers.base import StatefulMixer
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.system import native


class ArrayStates:
    def __init__(self, mixers: Sequence[StatefulMixer], model: ModelSpec, context: int) -> None:
        sizes, saved = model.layer_state_bytes(context), model.checkpointed_layers(context)
        sizes += [sizes[layer] for layer in saved]
        self._whole = native.reserve(sum(sizes))  # in one piece, to get huge pages
        parts = np.split(self._whole, np.cumsum(sizes[:-1], dtype=int))
        self._mixers, self._memory = mixers, parts[: len(mixers)]
        self._specs, self._context, self._positions = model.mixers, context, 0
        for part, grown in zip(parts, self._grown_bytes(context) + [0] * len(saved), strict=False):
            native.commit(part[grown:])
        ends = [spec.state_bytes(context) for spec in model.mixers]
        self.layers = [mixer.state_in(parts[i][: ends[i]]) for i, mixer in enumerate(mixers)]
        # The last inputs of the n-grams' convolution, in the layers that have one.
        self.histories = {i: parts[i][ends[i] :].view(np.float32) for i in model.ngrams}
        self.pointers = [native.ffi.cast("void *", state.ctypes.data) for state in self.layers]
        self._checkpoint = dict(zip(saved, parts[len(mixers) :], strict=False))

    def _grown_bytes(self, positions: int) -> list[int]:
        return [spec.grown_bytes(self._context, positions) for spec in self._specs]

    def commit(self, positions: int) -> None:
        had, wanted = self._grown_bytes(self._positions), self._grown_bytes(positions)
        for memory, start, end in zip(self._memory, had, wanted, strict=True):
            native.commit(memory[start:end])
        self._positions = max(positions, self._positions)

    def release(self, positions: int) -> None:
        self._positions = min(positions, self._positions)
        kept, most = self._grown_bytes(positions), self._grown_bytes(self._context)
        for layer, (mixer, state) in enumerate(zip(self._mixers, self.layers, strict=True)):
            # A twin's rows may be longer than the C code's, since they hold an indexer's keys too.
            start = max(kept[layer], mixer.filled(state, positions)[0].nbytes)
            native.release(self._memory[layer][start : most[layer]])

    def _filled(self, position: int) -> list[NDArray[Any]]:
        pairs = zip(self._mixers, self.layers, strict=True)
        views = [view for mixer, state in pairs for view in mixer.filled(state, position)]
        return [*views, *self.histories.values()]

    def reset(self) -> None:
        for view in self._filled(0):
            view[...] = 0

    def close(self) -> None:
        native.release(self._whole)

    def contents(self, position: int, *, checkpoint: bool, to_fill: bool = False) -> list[Bytes]:
        views = [view.reshape(-1).view(np.uint8) for view in self._filled(position)]
        return [*views, *self._checkpoint.values()] if checkpoint else views

    def content_bytes(self, position: int, *, checkpoint: bool) -> int:
        return sum(map(len, self.contents(position, checkpoint=checkpoint)))

    def save_checkpoint(self, layer: int) -> None:
        if layer in self._checkpoint:
            self._checkpoint[layer][...] = self._memory[layer]

    def restore_checkpoint(self) -> None:
        for layer, saved in self._checkpoint.items():
            self._memory[layer][...] = saved
