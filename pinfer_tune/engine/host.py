"""Host operations: attention, norms, the scores that selectors use, and the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pinfer_tune.model.blocks import Matrix
from pinfer_tune.model.spec import Activation, ModelSpec
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Loaded
from pinfer_tune.system import native


@dataclass(frozen=True)
class Buffers:
    """Activations, each [max_tokens, hidden]."""

    state: Floats  # the residual stream
    normed: Floats  # the state, normalised, before any layer's norm weights
    ffn_inputs: Floats
    ffn_outputs: NDArray[np.float64]

    BYTES_PER_VALUE = 20

    @classmethod
    def allocate(cls, max_tokens: int, hidden: int) -> Self:
        state, normed, ffn_inputs = native.allocate(np.float32, 3, max_tokens, hidden)
        return cls(state, normed, ffn_inputs, native.allocate(np.float64, max_tokens, hidden))


class Selection:
    """The units of a layer that some tokens need. A unit is `width` neurons: an expert, or one."""

    def __init__(self, max_tokens: int, units: int, width: int, *, masked: bool = False) -> None:
        self.width = width
        self.scores = native.allocate(np.float32, max_tokens, units)  # 0 where not needed
        self.mask = native.allocate(np.bool_, max_tokens, units) if masked else None
        self._ids = np.zeros(units, np.int32)
        self.units = native.ffi.new("pt_units *", [native.pointer(self._ids), 0, width])

    @property
    def ids(self) -> NDArray[np.int32]:
        """The units that any of the tokens needs."""
        return self._ids[: self.units.count]

    def list_units(self, ids: ArrayLike) -> None:
        ids = np.asarray(ids, np.int32)
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(self._ids):
            raise ValueError("a unit lies outside the layer")
        self._ids[: len(ids)] = ids
        self.units.count = len(ids)


@dataclass(frozen=True)
class Norm:
    """What follows a normalisation: x * weights + bias. A replay has neither."""

    weights: Floats | None = None
    bias: Floats | None = None

    @classmethod
    def of(cls, weights: Loaded, name: str) -> Self:
        return cls(weights.optional(name), weights.optional(f"{name}_bias"))


@dataclass(frozen=True)
class Routing:
    """One layer's router. pt_router, in csrc/pinfer.h, gives the rule."""

    matrix: Matrix
    norm: Norm
    top_k: int
    renormalise: bool
    slack: float
    resident: Floats  # [experts]

    @property
    def assured(self) -> int:
        """The best experts carry most of the output, so they are never left out."""
        return max(self.top_k // 4, 1)


@dataclass(frozen=True)
class Prediction:
    """One layer's predictor. pt_predictor, in csrc/pinfer.h, gives the rule."""

    stages: Sequence[Matrix]  # one or two; in each, every expert starts a new panel
    norm: Norm
    activation: Activation
    biases: Floats  # [neurons], by original id, as the floors are
    floors: Floats | None = None
    order: NDArray[np.int32] | None = None

    def stage_rows(self, experts: int) -> list[int]:
        """The rows that one expert has in each stage."""
        return [*(stage.cols for stage in self.stages[1:]), len(self.biases) // experts]


class Picker(Protocol):
    """Makes functions that fill one selection from the normed state, given the number of tokens."""

    def route(self, routing: Routing) -> Callable[[int], None]: ...

    def predict(self, prediction: Prediction, scales: Floats) -> Callable[[int], None]: ...


class DecoderOps(Protocol):
    """Owns the KV cache. Each call works on the first `tokens` rows of the buffers."""

    def attend(self, layer: int, position: int, tokens: int) -> None:
        """Adds attention to the state, then fills normed and ffn_inputs."""

    def merge(self, tokens: int) -> None:
        """Adds ffn_outputs to the state, and zeroes them."""

    def logits(self, token: int) -> Floats:
        """[vocab]. The next call may overwrite it."""


class Host(Protocol):
    def decoder(
        self, model: ModelSpec, weights: Loaded, buffers: Buffers, context: int
    ) -> DecoderOps: ...

    def picker(self, normed: Floats, selection: Selection, *, ranked: bool) -> Picker:
        """`ranked` lists the best units first."""

    def kv_bytes(self, model: ModelSpec, context: int) -> int: ...

    def scratch_bytes(self, model: ModelSpec, context: int, max_tokens: int) -> int:
        """The most that the decoder uses beside the KV cache."""

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int: ...
