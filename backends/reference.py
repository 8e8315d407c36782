"""Cluster compute in NumPy: the answer that every other backend is checked against."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pinfer_tune.engine.numpy_host import NumpyHost
from pinfer_tune.hooks.backend import EVERYTHING
from pinfer_tune.model.activations import activate, activate_up
from pinfer_tune.model.pruned import Pruned
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.plugin import SLOTS, Clusters, Layout, Task, hookimpl
from pinfer_tune.system.units import MIB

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
        bytes_of, step = self._layout.bytes_of, max(_STEP, self._layout.record_neurons)
        for handle, offset, first, neurons in clusters.tolist():
            memory = task.slots if handle == SLOTS else self._pinned[handle]
            records = memory[offset : offset + bytes_of(neurons)]
            for done in range(0, neurons, step):
                self._add(task, records[bytes_of(done) : bytes_of(done + step)], first + done)

    def _add(self, task: Task, records: Bytes, first: int) -> None:
        weights = self._layout.unpack(records)
        scales = task.scales[: task.tokens, first // self._layout.expert_neurons]
        tokens, neurons = np.flatnonzero(scales), slice(first, first + len(weights.up))
        x, scale, activation = task.inputs[tokens], scales[tokens, None], self._layout.activation
        floors = (-1, -1) if task.floors is None else task.floors[:, neurons]

        a = x @ (weights.up if weights.gate is None else weights.gate).T
        a = activate(activation, a if task.biases is None else a + task.biases[neurons])
        a[(np.abs(a) <= task.threshold) | (np.abs(scale * a) <= floors[0])] = 0
        if task.mask is not None:
            a *= task.mask[tokens, neurons]
        if weights.gate is not None:
            up = x @ weights.up.T
            a *= activate_up(
                activation, up if task.up_biases is None else up + task.up_biases[neurons]
            )
        a[np.abs(scale * a) <= floors[1]] = 0
        if task.activations is not None:
            task.activations[tokens, neurons] = a
        task.outputs[tokens] += scale * a @ weights.down

    def wait(self) -> None:
        pass  # submit has done the work


class ReferenceBackend:
    name = "reference"
    capabilities = replace(EVERYTHING, host="numpy")

    def unavailable(self) -> None:
        return None

    def describe(self) -> str:
        return f"CPU, NumPy {np.__version__}"

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        return 16 * MIB + 32 * layout.hidden * (max(_STEP, layout.record_neurons) + max_tokens)

    def open(self, layout: Layout, max_tokens: int, threads: int) -> _Compute:
        return _Compute(layout)

    def pruned_product(self, matrix: Pruned, threads: int) -> Callable[[Floats], Floats]:
        def multiply(x: Floats) -> Floats:
            picked = x.reshape(-1, matrix.side)[matrix.columns]
            terms = np.einsum("erc,ec->er", matrix.values.astype(np.float32), picked)
            totals = np.cumsum(np.vstack([np.zeros(matrix.side), terms]), axis=0)
            return np.diff(totals[matrix.starts], axis=0).ravel().astype(np.float32)

        return multiply


@hookimpl
def pinfer_tune_backends() -> list[ReferenceBackend]:
    return [ReferenceBackend()]


@hookimpl
def pinfer_tune_hosts() -> list[NumpyHost]:
    return [NumpyHost()]
