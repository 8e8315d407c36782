"""What a model reader provides."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pinfer_tune.model.file_matrix import FileMatrix
from pinfer_tune.model.sampling import Sampling
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Blocks, Quant
from pinfer_tune.system.file_state import FileState

REPLAY_FILE = "replay.json"  # marks a folder that `capture` wrote

# Limits on the sizes that a file claims. No real model exceeds them.
Size = Annotated[int, Field(gt=0, le=1 << 21)]
Count = Annotated[int, Field(gt=0, le=4096)]


@dataclass(frozen=True)
class TextConfig:
    """What generation needs beside the tokenizer."""

    stop_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # the template's variables
    sampling: Sampling = field(default_factory=Sampling)  # as the model's files recommend


class Weights(Protocol):
    """Tensors by these names, with L a layer and E an expert (0 in a dense layer):

    embedding, head                [vocab, hidden]; no head when it is tied
    norm, norm_bias                [1, hidden]; no bias without LayerNorm
    positions                      [trained_context, hidden], where they are learnt
    L.attention_norm, ...          [1, length], for each of ModelSpec.layer_vectors
    L.query, L.out, ...            [outputs, inputs], for each of ModelSpec.layer_matrices
    L.router                       [experts, hidden]
    L.E.gate, L.E.up               [neurons, hidden]; no gate unless the FFN is gated
    L.E.down                       [hidden, neurons]
    inputs                         [replay_tokens, layers * hidden], in a replay

    Two things are optional. With `thread_safe = True`, several threads may read at once. With
    `file_states`, as in `InPlaceWeights`, a change to a file while it is packed is noticed.
    """

    @property
    def identity(self) -> str:
        """A digest that changes whenever the weights or the tokenizer do."""

    def read(self, name: str, rows: range, cols: range) -> NDArray[np.float32]: ...


@runtime_checkable
class QuantisedWeights(Protocol):
    """Weights whose file may hold the very blocks that the store needs."""

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        """None unless the tensor is stored as `quant`. The columns are whole blocks."""


class InPlaceWeights(Weights, Protocol):
    """Weights that the engine can read where they lie. This is no part of the plugin interface."""

    def file_states(self) -> list[FileState]:
        """As they were before their headers were read."""

    def fingerprint(self) -> str:
        """Stands in for `identity`, and reads only the headers and a sample of each tensor."""

    def locate(self, name: str, quant: Quant) -> FileMatrix | None:
        """None unless the files hold this matrix as rows of such blocks."""


def lies_in_place(weights: Weights) -> TypeGuard[InPlaceWeights]:
    """`isinstance` would ask for `identity`, which reads the whole model."""
    return hasattr(weights, "locate") and hasattr(weights, "fingerprint")


def is_known_as(weights: Weights, identity: str) -> bool:
    """Whether a config or a profile that names `identity` is of these weights, in either layout."""
    return (
        lies_in_place(weights) and weights.fingerprint() == identity
    ) or weights.identity == identity


class StreamedWeights(Weights, Protocol):
    """Weights that are fetched as they are read, and not kept. `identity` fetches none."""

    download_bytes: int  # what is still missing of a whole download
    download_folder: Path  # where that would go

    @property
    def scratch_bytes(self) -> int:
        """The disk space that reading takes."""

    def check(self) -> None:
        """Checks the weights against the description, from their headers."""


@dataclass(frozen=True)
class Description:
    """All that is known of a model before its weights are fetched."""

    name: str  # what opens it again, from any working folder
    architecture: ModelSpec
    tokenizer: Path | None = None
    text: TextConfig = field(default_factory=TextConfig)
    # The type that keeps the file's values best, for embedding, head, a layer's matrices,
    # L.up (with the gate) and L.down. Without any, a model is packed at q8_0.
    own_quants: dict[str, Quant] = field(default_factory=dict)
    can_stay_in_place: bool = False  # its weights are InPlaceWeights, and locate every expert


class Reader(Protocol):
    @property
    def name(self) -> str: ...

    def accepts(self, model: str) -> bool: ...

    def local_files(self, model: str) -> list[Path]:
        """The files on this machine that the model is read from, found without the network.

        Empty unless its weights are among them.
        """

    def describe(self, model: str) -> Description:
        """Must be quick: a budget is checked against this before any large download."""

    def weights(self, description: Description) -> Weights:
        """Fetches the weights if need be, and checks them against the description."""


@runtime_checkable
class StreamingReader(Protocol):
    """A reader whose models can be packed without being downloaded whole."""

    def is_on_hub(self, model: str) -> bool:
        """Whether an earlier run fetched this model's small files. It uses no network."""

    def streamed(self, description: Description, scratch_folder: Path) -> StreamedWeights | None:
        """None if the weights are on this machine, or cannot be fetched in parts."""
