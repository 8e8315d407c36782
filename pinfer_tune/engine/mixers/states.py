"""The mixers' states for one sequence, in one block of the host's memory."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.system import native


class StatefulMixer(Protocol):
    def state_in(self, memory: Bytes) -> NDArray[Any]:
        """One layer's state, laid out in the bytes that its description asks for."""

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        """Views of all that the state holds after so many tokens. At position 0, they are zeros."""


class ArrayStates:
    def __init__(self, mixers: Sequence[StatefulMixer], sizes: Sequence[int]) -> None:
        memory = native.allocate(np.uint8, sum(sizes))  # in one piece, to get huge pages
        parts = np.split(memory, np.cumsum(sizes[:-1], dtype=int))
        self._mixers = mixers
        self.layers = [mixer.state_in(part) for mixer, part in zip(mixers, parts, strict=False)]
        self.pointers = [native.ffi.cast("void *", state.ctypes.data) for state in self.layers]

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
