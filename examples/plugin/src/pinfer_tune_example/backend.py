"""A CPU backend in NumPy, which unpacks only the records that some token needs.

Products use `einsum` and not `@`, since BLAS has threads and buffers that no budget would count.
"""

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.plugin import SLOTS, Capabilities, Clusters, Layout, Task

_STEP = 32  # neurons unpacked at once: a tile, or as many neuron records


class ExampleCompute:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pinned: list[NDArray[np.uint8]] = []

    def pin(self, records: NDArray[np.uint8]) -> int:
        self._pinned.append(records)
        return len(self._pinned)  # from 1, since SLOTS is 0

    def submit(self, task: Task, clusters: Clusters) -> None:
        layout, width = self._layout, self._layout.record_neurons
        step = _STEP // width
        for handle, offset, first, count in clusters.tolist():
            memory = task.slots if handle == SLOTS else self._pinned[handle - 1]
            records = memory[offset : offset + layout.bytes_of(count)].reshape(count // width, -1)
            neurons = np.arange(first, first + count).reshape(-1, width)  # a row for each record
            scales = task.scales[: task.tokens, first // layout.expert_neurons]
            needed = np.arange(len(records))
            if task.mask is not None:
                kept = task.mask[: task.tokens, first : first + count].any(axis=0)
                needed = needed[kept.reshape(-1, width).any(axis=1)]
            for start in range(0, len(needed), step):
                some = needed[start : start + step]
                self._add(task, scales, records[some], neurons[some].ravel())

    def _add(
        self,
        task: Task,
        scales: NDArray[np.float32],  # [tokens], of these neurons' expert
        records: NDArray[np.uint8],
        neurons: NDArray[np.intp],
    ) -> None:
        """The formula in Task's docstring, less the biases and floors that are not declared."""
        weights, tokens = self._layout.unpack(records), np.flatnonzero(scales)
        inputs, cells = task.inputs[tokens], np.ix_(tokens, neurons)
        up = np.einsum("th,nh->tn", inputs, weights.up)
        gate = up if weights.gate is None else np.einsum("th,nh->tn", inputs, weights.gate)
        if self._layout.activation == "relu":
            a = np.maximum(gate, 0)
        else:
            a = gate * (1 + np.tanh(gate / 2)) / 2  # SiLU, in a form that cannot overflow
        a *= np.abs(a) > task.threshold
        if task.mask is not None:
            a *= task.mask[cells]
        if weights.gate is not None:
            a *= up
        if task.activations is not None:
            task.activations[cells] = a
        task.outputs[tokens] += np.einsum("tn,nh->th", scales[tokens, None] * a, weights.down)

    def wait(self) -> None:
        pass  # submit has done the work


class ExampleBackend:
    name = "example"
    capabilities = Capabilities(
        quants=("f16", "q8_0", "q4_0"), activations=("silu", "relu"), masks=True
    )

    def unavailable(self) -> str | None:
        return None

    def describe(self) -> str:
        return f"CPU, NumPy {np.__version__} on one thread"

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        columns = layout.hidden + 256  # rows are padded
        weights = 32 * _STEP * columns  # three matrices of floats, and the copies that unpack them
        rows = 20 * max_tokens * columns  # inputs and products as floats, outputs as doubles
        indices = 32 * layout.expert_neurons  # of the largest cluster
        cluster_list = 256 * layout.neurons // layout.record_neurons  # as Python's integers
        return weights + rows + indices + cluster_list

    def open(self, layout: Layout, max_tokens: int, threads: int) -> ExampleCompute:
        return ExampleCompute(layout)
