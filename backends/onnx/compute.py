"""Cuts pinned clusters into graphs, and runs those that a call touches."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.backends.onnx.graph import build_graph
from pinfer_tune.backends.onnx.providers import chosen_provider, open_session, ort_values
from pinfer_tune.backends.onnx.sizes import BATCH, graph_neurons

from pinfer_tune.model.weight_types import Bytes, Floats, pad
from pinfer_tune.plugin import Clusters, Layout, Task
from pinfer_tune.system.native import allocate


@contextmanager
def _raising_memory_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # only its message tells a full device from other faults
        if any(words in str(error).lower() for words in ("bad_alloc", "failed to allocate")):
            raise MemoryError(str(error)) from error
        raise


class _Graph:
    """Some neurons, compiled for each number of tokens."""

    def __init__(self, layout: Layout, records: Bytes, batch_sizes: set[int]) -> None:
        parts = {name: x for name, x in vars(layout.unpack(records)).items() if x is not None}
        self.neurons = len(parts["up"])
        # The weights get their own memory mapping, since they would fragment the heap.
        kept = allocate(np.float32, len(parts), self.neurons, layout.hidden)
        np.stack(list(parts.values()), out=kept)
        weights, provider = ort_values(dict(zip(parts, kept, strict=True))), chosen_provider()[0]
        self._sessions = {
            tokens: open_session(provider, build_graph(layout, self.neurons, tokens), weights)
            for tokens in batch_sizes
        }
        # Any other provider has compiled its own copies, and the budget has room for only those.
        self._weights = weights if provider.uses_weights_in_place else None

    def run(self, inputs: Floats, scales: Floats, biases: Floats, threshold: float) -> Floats:
        tokens = 1 if len(inputs) == 1 else BATCH
        feeds = {
            "inputs": pad(inputs, tokens),
            "scales": pad(scales, tokens),
            "biases": biases[None],
            "minus_threshold": np.full((1, 1), -threshold, np.float32),
        }
        outputs: Floats = self._sessions[tokens].run(None, feeds)[0]
        return outputs[: len(inputs)]


class Compute:
    def __init__(self, layout: Layout, max_tokens: int) -> None:
        self._layout, self._graph_neurons = layout, graph_neurons(layout)
        self._batch_sizes = {1, BATCH} if max_tokens > 1 else {1}
        self._pinned: list[list[_Graph]] = []

    def pin(self, records: Bytes) -> int:
        size = self._layout.bytes_of(self._graph_neurons)
        pieces = (records[at : at + size] for at in range(0, len(records), size))
        with _raising_memory_error():
            self._pinned.append([_Graph(self._layout, one, self._batch_sizes) for one in pieces])
        return len(self._pinned)

    def submit(self, task: Task, clusters: Clusters) -> None:
        layout, step = self._layout, self._graph_neurons
        for handle in sorted(set(clusters[:, 0].tolist())):
            graphs = self._pinned[handle - 1]
            _, offsets, firsts, counts = clusters[clusters[:, 0] == handle].T
            within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
            places = (offsets // layout.record_bytes * layout.record_neurons).repeat(counts)
            ids = np.full((len(graphs), step), -1)
            ids.flat[places + within] = firsts.repeat(counts) + within
            for index in np.flatnonzero(ids.max(axis=1) >= 0):
                self._add(task, graphs[index], ids[index, : graphs[index].neurons])

    def _add(self, task: Task, compiled: _Graph, ids: NDArray[np.int64]) -> None:
        """`ids` has the index in the layer of each of the graph's neurons; -1 if not submitted."""
        scales = task.scales[: task.tokens, ids // self._layout.expert_neurons] * (ids >= 0)
        if task.mask is not None:
            scales *= task.mask[: task.tokens, ids]
        biases = np.zeros(len(ids), np.float32) if task.biases is None else task.biases[ids]
        active_tokens = np.flatnonzero(scales.any(axis=1))
        for batch in (active_tokens[at : at + BATCH] for at in range(0, len(active_tokens), BATCH)):
            with _raising_memory_error():
                outputs = compiled.run(task.inputs[batch], scales[batch], biases, task.threshold)
            task.outputs[batch] += outputs

    def wait(self) -> None:
        pass  # submit has done the work, on the scheduler's thread for it
