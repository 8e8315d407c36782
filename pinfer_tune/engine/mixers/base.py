"""What the code of every kind of mixer has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.native_structs import c_norm
from pinfer_tune.engine.numpy_blocks import Blocks
from pinfer_tune.hooks.host import Norm, ResidentWeights
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.system import native
from pinfer_tune.system.native import ffi, lib, pointer

# A state, its position, and the rows of a step that continue it.
Text = tuple[NDArray[Any], int, slice]


class StatefulMixer(ABC):
    @abstractmethod
    def state_in(self, memory: Bytes) -> NDArray[Any]:
        """One layer's state, laid out in the bytes that its description asks for."""

    @abstractmethod
    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        """Views of all that the state holds after so many tokens. At position 0, they are zeros.

        The first starts where the state does.
        """


class NativeMixer(StatefulMixer):
    """Calls the functions pt_KIND_*. One serves all the layers that have the same description."""

    def __init__(self, kind: str, shape: dict[str, Any]) -> None:
        self._kind, self._handle = kind, ffi.NULL
        self._shape = ffi.new(f"pt_{kind}_shape *", shape)

    def _function(self, name: str) -> Any:
        return getattr(lib, f"pt_{self._kind}_{name}")

    def _rotary(self, frequencies: Sequence[float], scale: float) -> dict[str, Any]:
        self._frequencies = np.array(frequencies, np.float32)  # C points into it
        return {
            "pairs": len(frequencies),
            "frequencies": pointer(self._frequencies),
            "scale": scale,
        }

    def scratch_bytes(self, threads: int) -> int:
        return int(self._function("bytes")(self._shape, threads))

    def open(self, decoder: Any) -> None:
        created = self._function("create")(decoder, self._shape)
        self._handle = native.own(created, self._function("destroy"), decoder)

    def bind(self, weights: ResidentWeights, layer: int) -> Callable[[int, Any, int], None]:
        """A function of a first row, some pt_segments, and their count."""
        fields = self._weights(weights, f"{layer}.")
        fields["norm"] = c_norm(Norm.of(weights, f"{layer}.attention_norm"))
        bound = ffi.new(f"pt_{self._kind}_weights *", fields)
        return partial(self._function("run"), self._handle, bound)

    @abstractmethod
    def _weights(self, weights: ResidentWeights, prefix: str) -> dict[str, Any]:
        """The fields of pt_KIND_weights, apart from the norm of the input."""


class NumpyMixer(StatefulMixer):
    scratch_bytes: int

    @abstractmethod
    def new_exact_state(self) -> Floats:
        """In float32, where an engine's may be rounded to f16."""

    @abstractmethod
    def run(self, blocks: Blocks, x: Floats, texts: Sequence[Text]) -> Floats:
        """[tokens, hidden], from the same."""
