"""The cluster-compute interface: all that a backend implements."""

from dataclasses import dataclass
from typing import Literal, Protocol, get_args, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.records import Layout, Record
from pinfer_tune.model.spec import Activation
from pinfer_tune.model.weight_types import WEIGHT_TYPES, Bytes, Floats, Quant

# A row for each cluster: (handle, byte offset, first neuron in the layer, neurons).
Clusters = NDArray[np.int64]

SLOTS = 0  # the handle that stands for Task.slots; `pin` returns others


@dataclass(eq=False)
class Task:
    """One layer's work. The engine keeps the task and its arrays, and refills them for each call.

    For each of the first `tokens` rows, and each neuron of the submitted clusters, with `scale`
    that of its expert:

        a = activation(gate . input + bias), with up in place of the gate where there is none
        a = 0 if the mask drops the neuron, if |a| <= threshold, or if |scale * a| <= floors[0]
        u = up . input + up_bias; under drelu, max(u, 0); under clamped_swiglu, clip(u, -7, 7) + 1
        a = a * u, where there is a gate
        a = 0 if |scale * a| <= floors[1]
        output += scale * a * down
    """

    inputs: Floats  # [max_tokens, hidden]
    scales: Floats  # [max_tokens, experts]
    outputs: NDArray[np.float64]  # [max_tokens, hidden]
    slots: Bytes  # the cache, whose submitted parts stay as they are until `wait`
    mask: NDArray[np.bool_] | None = None  # [max_tokens, neurons]
    # [max_tokens, neurons]: receives each `a` that is not 0. An accelerator is never given it.
    activations: Floats | None = None
    threshold: float = 0.0
    tokens: int = 1
    biases: Floats | None = None  # [neurons]
    floors: Floats | None = None  # [2, neurons]
    up_biases: Floats | None = None  # [neurons]; only under clamped_swiglu


class ClusterCompute(Protocol):
    def pin(self, records: Bytes) -> int:
        """Takes hot clusters for good, and returns a handle over 0. The caller drops its copy."""

    def submit(self, task: Task, clusters: Clusters) -> None:
        """Starts on some clusters. The task stays as it is until `wait`; `clusters` may not."""

    def wait(self) -> None:
        """Returns when all that was submitted has been added to the task's outputs."""


@dataclass(frozen=True)
class Capabilities:
    quants: tuple[Quant, ...] = ("f16", "q8_0", "q4_0")
    records: tuple[Record, ...] = ("tile", "neuron")
    masks: bool = True
    pinned_only: bool = False
    host: str = "native"  # the name of the Host that runs the mixers, norms, router and head
    activations: tuple[Activation, ...] = ("silu", "relu")
    biases: bool = False
    floors: bool = False
    mixed_types: bool = False  # tiles whose down has a type of its own, as in many GGUF files
    work_group_sizes: tuple[int, ...] = ()  # an accelerator's, if it has such a knob
    mixed_gate: bool = False  # tiles whose gate has a type of its own


EVERYTHING = Capabilities(
    quants=tuple(name for name, kind in WEIGHT_TYPES.items() if kind.records),
    activations=get_args(Activation),
    biases=True,
    floors=True,
    mixed_types=True,
    mixed_gate=True,
)


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def capabilities(self) -> Capabilities: ...

    def unavailable(self) -> str | None:
        """Why it cannot run on this device and how to change that, or None."""

    def describe(self) -> str:
        """What it runs on, in a few words."""

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        """The most host memory that it uses beside the pinned clusters."""

    def open(self, layout: Layout, max_tokens: int, threads: int) -> ClusterCompute: ...


@dataclass(frozen=True)
class Processor:
    """What an accelerator backend really runs on."""

    kind: Literal["gpu", "npu", "cpu", "unknown"]  # a CPU that emulates an accelerator is "cpu"
    name: str
    memory_bytes: int | None = None  # the most that it can hold, if that is known
    shares_memory: bool = True  # what it holds counts against the host's budget too

    def __str__(self) -> str:
        kinds = {"cpu": "CPU (emulating an accelerator)", "unknown": "unverified processor"}
        return f"{kinds.get(self.kind, self.kind.upper())}, {self.name}"


@runtime_checkable
class Accelerator(Backend, Protocol):
    """A backend that takes hot clusters, and works beside the CPU's.

    Its `threads` is a work-group size, or 0. Its `scratch_bytes` bounds what it uses on the device
    as well. It raises MemoryError when the device is full.
    """

    def processor(self) -> Processor: ...

    def neuron_bytes(self, layout: Layout) -> float:
        """The device memory that a pinned neuron takes."""
