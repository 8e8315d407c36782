"""Cluster compute in NumPy: the answer that every other backend is checked against."""

import numpy as np

from pinfer_tune.model.blocks import Bytes
from pinfer_tune.plugin import SLOTS, Capabilities, Clusters, Layout, Task, hookimpl
from pinfer_tune.units import MIB

_STEP = 64  # neurons unpacked at once, which bounds the memory


class _Compute:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pinned: dict[int, Bytes] = {}

    def pin(self, records: Bytes) -> int:
        handle = len(self._pinned) + 1
        self._pinned[handle] = records
        return handle

    def submit(self, task: Task, clusters: Clusters) -> None:
        bytes_of = self._layout.bytes_of
        for handle, offset, first, neurons in clusters.tolist():
            memory = task.slots if handle == SLOTS else self._pinned[handle]
            records = memory[offset : offset + bytes_of(neurons)]
            for done in range(0, neurons, _STEP):
                self._add(task, records[bytes_of(done) : bytes_of(done + _STEP)], first + done)

    def _add(self, task: Task, records: Bytes, first: int) -> None:
        weights = self._layout.unpack(records)
        scales = task.scales[: task.tokens, first // self._layout.expert_neurons]
        tokens, neurons = np.flatnonzero(scales), slice(first, first + len(weights.up))
        x = task.inputs[tokens]

        a = x @ (weights.up if weights.gate is None else weights.gate).T
        a = np.maximum(a, 0) if self._layout.activation == "relu" else a * (1 + np.tanh(a / 2)) / 2
        a[np.abs(a) <= task.threshold] = 0
        if task.mask is not None:
            a *= task.mask[tokens, neurons]
        if weights.gate is not None:
            a *= x @ weights.up.T
        if task.activations is not None:
            task.activations[tokens, neurons] = a
        task.outputs[tokens] += scales[tokens, None] * a @ weights.down

    def wait(self) -> None:
        pass  # submit has done the work


class ReferenceBackend:
    name = "reference"
    capabilities = Capabilities(host="numpy")

    def unavailable(self) -> None:
        return None

    def describe(self) -> str:
        return f"CPU, NumPy {np.__version__}"

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        return 16 * MIB + 32 * layout.hidden * (_STEP + max_tokens)

    def open(self, layout: Layout, max_tokens: int, threads: int) -> _Compute:
        return _Compute(layout)


@hookimpl
def pinfer_tune_backends() -> list[ReferenceBackend]:
    return [ReferenceBackend()]
