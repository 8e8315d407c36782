"""The host interface: all of a token but its streamed experts.

That is the mixers, the norms, the router and predictors, any shared experts, and the head.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pinfer_tune.model.blocks import Matrix
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.model.spec import Activation, ModelSpec
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.system import native


class ResidentWeights(Protocol):
    """The tensors that stay in memory, by names such as `head` and `3.query`."""

    def __contains__(self, name: str) -> bool: ...

    def matrix(self, name: str) -> Matrix: ...

    def vector(self, name: str) -> Floats: ...

    def optional(self, name: str) -> Floats | None:
        """A norm or a bias that only some models have."""


@dataclass(frozen=True)
class Buffers:
    """Activations, each [max_tokens, hidden]."""

    residual: Floats
    normed: Floats  # the residual stream, normalised, before any layer's norm weights
    ffn_inputs: Floats
    ffn_outputs: NDArray[np.float64]

    BYTES_PER_VALUE = 20

    @classmethod
    def allocate(cls, max_tokens: int, hidden: int) -> Self:
        residual, normed, ffn_inputs = native.allocate(np.float32, 3, max_tokens, hidden)
        return cls(residual, normed, ffn_inputs, native.allocate(np.float64, max_tokens, hidden))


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
    def of(cls, weights: ResidentWeights, name: str) -> Self:
        return cls(weights.optional(name), weights.optional(f"{name}_bias"))


@dataclass(frozen=True)
class RouterVectors:
    """Those that only some routers have, each [experts]."""

    biases: Floats | None
    selection_biases: Floats | None
    expert_scales: Floats | None

    @classmethod
    def of(cls, vector: Callable[[str], Floats | None]) -> Self:
        return cls(vector("router_bias"), vector("selection_bias"), vector("expert_scales"))


@dataclass(frozen=True)
class Routing:
    """One layer's router. pt_router, in csrc/pinfer.h, gives the rule."""

    matrix: Matrix
    norm: Norm
    ffn: Ffn
    vectors: RouterVectors
    slack: float
    resident: Floats  # [experts]

    @property
    def assured(self) -> int:
        """The best experts carry most of the output, so they are never left out."""
        return max(self.ffn.top_k // 4, 1)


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
    """Makes functions that fill one selection from `normed`, given the number of tokens."""

    def route(self, routing: Routing) -> Callable[[int], None]: ...

    def predict(self, prediction: Prediction, scales: Floats) -> Callable[[int], None]: ...


class MixerStates(Protocol):
    """What the mixers of all layers remember of one sequence, such as its KV cache."""

    def commit(self, positions: int) -> None:
        """Takes the memory for so many positions, if it has less."""

    def release(self, positions: int) -> None:
        """Gives back the memory for any more than these, and forgets what that held."""

    def reset(self) -> None: ...

    def close(self) -> None:
        """Gives back all its memory. It is not used again."""

    def contents(self, position: int, *, checkpoint: bool, to_fill: bool) -> Iterable[Bytes]:
        """All that it holds after so many tokens. Each part is read or filled before the next."""

    def content_bytes(self, position: int, *, checkpoint: bool) -> int: ...

    def save_checkpoint(self, layer: int) -> None:
        """Copies one layer's state, if it is among ModelSpec.checkpointed_layers."""

    def restore_checkpoint(self) -> None:
        """Puts back the last copy of each of those layers."""


class Segment(NamedTuple):
    """Rows of a step that continue one sequence, the first of them at `position`."""

    states: Any
    position: int
    rows: range


class HostDecoder(Protocol):
    """Each call works on the first `tokens` rows of the buffers."""

    def new_states(self) -> MixerStates: ...

    def begin(self, tokens: int) -> None:
        """Comes before the first layer, once the residual holds the tokens' embeddings."""

    def add_ngrams(self, layer: int, segment: Segment, embeddings: Floats) -> None:
        """Comes before `mix` in a layer with n-grams. `embeddings` has a row for every token."""

    def mix(self, layer: int, segments: Sequence[Segment]) -> None:
        """Runs the mixer on up to 256 rows, which follow each other."""

    def add_mixer(self, layer: int, tokens: int) -> None:
        """Adds the mixer's output to the residual, and then fills normed and ffn_inputs."""

    def run_shared(self, layer: int, tokens: int) -> None:
        """Computes the shared expert of a layer that has one, and keeps its output."""

    def add_ffn(self, layer: int, tokens: int) -> None:
        """Adds that output and ffn_outputs to the residual, and zeroes them."""

    def logits(self, rows: range, out: Floats) -> None:
        """After the last layer, for up to 8 rows. `out` is [rows, vocab padded to 8]."""


class Host(Protocol):
    @property
    def name(self) -> str: ...

    def decoder(
        self,
        model: ModelSpec,
        weights: ResidentWeights,
        buffers: Buffers,
        context: int,
        threads: int,
    ) -> HostDecoder: ...

    def decoder_bytes(self, model: ModelSpec, context: int, max_tokens: int, threads: int) -> int:
        """The most that a decoder uses beside the weights, the buffers and the mixers' states."""

    def picker(self, normed: Floats, selection: Selection, threads: int, *, ranked: bool) -> Picker:
        """`ranked` lists the best units first."""

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int: ...
