"""A host on an accelerator: it keeps a token's activations there, from embedding to logits.

An accelerator names its own in `capabilities.host`. The engine decides which clusters lie in the
device's slots, and has the CPU compute any others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.hooks.host import Buffers, MixerStates
from pinfer_tune.model.blocks import Matrix
from pinfer_tune.model.records import Layout
from pinfer_tune.model.spec import Mixer, ModelSpec
from pinfer_tune.model.weight_types import Bytes, Floats, Quant

# One of the experts that a token uses. A dense layer has one, whose weight is 1.
CHOICE = np.dtype([("expert", np.int32), ("weight", np.float32)])
Choices = NDArray[np.void]  # [tokens, top_k]
Slots = NDArray[np.int64]  # for each of a layer's clusters; -1 where it is left out


@dataclass(frozen=True)
class DeviceJob:
    model: ModelSpec
    layouts: tuple[Layout, ...]  # of tile records
    quants: Mapping[str, Quant]  # of each matrix outside the records, by names such as `3.query`
    cpu_mixers: frozenset[int]  # the layers whose mixer, with its state, stays on the CPU
    cluster_neurons: int
    context: int
    max_tokens: int


@dataclass(frozen=True)
class DeviceNeeds:
    """The memory that a decoder takes beside its slots."""

    weights_bytes: int
    scratch_bytes: int
    state_bytes: Callable[[int], int]  # of one sequence, with room for so many positions
    host_bytes: int  # beside the buffers


class WeightReader(Protocol):
    """A matrix is read when it is asked for, so that the host need never hold them all."""

    def matrix(self, name: str) -> Matrix: ...

    def optional(self, name: str) -> Floats | None:
        """A vector. The experts' `gate_bias` and `up_bias` are as in Task."""


class Part(NamedTuple):
    """Up to 256 rows of a step that continue one sequence, the first of them at `position`."""

    states: Any
    position: int
    rows: range
    saves_checkpoint: bool  # after its last row


class Copied(Protocol):
    def wait(self) -> None: ...


class DeviceSlots(Protocol):
    """Device memory for clusters. Copies to it run beside the decoder's work."""

    @property
    def count(self) -> int: ...

    def resize(self, count: int) -> int:
        """Between steps. It takes fewer if the device is full. Returns how many kept their data."""

    def lock(self, memory: Bytes) -> object:
        """Speeds up copies from page-aligned host memory, for as long as the result is kept."""

    def upload(self, slot: int, records: Bytes) -> None:
        """Starts a copy. The caller leaves the records alone until it is done."""

    def mark(self) -> Copied:
        """The end of the copies so far."""

    def hold_until(self, computed: Copied) -> None:
        """Makes later copies wait for some of the decoder's work."""


class DeviceDecoder(Protocol):
    """A call may return before its work has run, unless it gives a result."""

    @property
    def buffers(self) -> Buffers:
        """On the host. The decoder fills them only where a method says so."""

    def open_slots(self, slot_bytes: int, fixed: int, most: int) -> DeviceSlots:
        """There are none at first. Resizing above the first `fixed` never disturbs those."""

    def new_states(self) -> MixerStates:
        """For the layers whose mixer is on the device. `begin` says when to save a checkpoint."""

    def place(self, layer: int, slots: Slots) -> None:
        """Says which clusters `start_experts` computes."""

    def begin(self, parts: Sequence[Part]) -> None:
        """Starts a step, from the embeddings in `buffers.residual`."""

    def mix(self, layer: int) -> None:
        """Runs the mixer, and adds its output to the residual."""

    def read_residual(self) -> None:
        """Fills `buffers.residual`, for a mixer on the CPU."""

    def write_residual(self, layer: int) -> None:
        """Takes it back, in place of `mix`."""

    def start_experts(self, layer: int, *, report: bool, guess: bool = False) -> None:
        """Routes, and starts on the placed clusters and any shared expert.

        With `guess`, in a step of one token, it also routes the next layer on this one's input.
        """

    def guesses(self) -> list[int]:
        """For the layer that was last started, the likeliest first."""

    def choices(self) -> Choices:
        """The report: it waits for the router."""

    def read_normed(self) -> None:
        """After a report: fills `buffers.normed` for the FFN, without its norm's weights."""

    def add_experts(self, layer: int, slots: Mapping[int, int], copied: Copied) -> Copied:
        """After a report: starts on more clusters, once copied. Returns the end of that."""

    def add_last_experts(self, layer: int, slots: Mapping[int, int], copied: Copied) -> None:
        """The same, for the layer's last. They are done by the next report."""

    def add_ffn(self, layer: int, *, with_cpu: bool) -> None:
        """Adds all that to the residual. `with_cpu` adds `buffers.ffn_outputs`, and zeroes them."""

    def finish(self) -> None:
        """Waits for the step."""

    def logits(self, rows: range, out: Floats) -> None:
        """As HostDecoder.logits."""


@runtime_checkable
class DeviceHost(Protocol):
    @property
    def name(self) -> str: ...

    def has_mixer(self, mixer: Mixer) -> bool:
        """This and `needs` load no driver."""

    def needs(self, job: DeviceJob) -> DeviceNeeds: ...

    def free_bytes(self) -> int | None:
        """The device memory that nobody holds now, if the driver says."""

    def copy_byte_s(self) -> float:
        """Measures the seconds that a byte takes to reach the device."""

    def device_decoder(self, job: DeviceJob, weights: WeightReader, group: int) -> DeviceDecoder:
        """`group` is a work-group size, or 0. It raises MemoryError when the device is full."""
