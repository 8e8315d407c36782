"""Cluster compute in C, on the CPU's threads and vector units."""

from typing import Any

import numpy as np

from pinfer_tune import native
from pinfer_tune.engine.residency import Residency
from pinfer_tune.model.blocks import Bytes
from pinfer_tune.native import ffi, lib, pointer
from pinfer_tune.plugin import Capabilities, Clusters, Layout, Task, hookimpl

_CLUSTERS = ffi.typeof("pt_cluster[]")
_BAD_CLUSTER = "a cluster lies outside its buffer or its expert"


def _shape(layout: Layout) -> Any:
    kinds = [native.constant(name) for name in (layout.quant, layout.record, layout.activation)]
    sizes = [layout.hidden, layout.experts, layout.expert_neurons]
    return ffi.new("pt_ffn_shape *", [*kinds, layout.gated, *sizes])


class _Compute:
    def __init__(self, layout: Layout, max_tokens: int, threads: int) -> None:
        cpu = native.cpu(threads)
        self._ffn = native.own(
            lib.pt_ffn_create(cpu, _shape(layout), max_tokens), lib.pt_ffn_destroy, cpu
        )
        self._layout, self._max_tokens = layout, max_tokens
        self._pinned: list[Bytes] = []
        self._task: Task | None = None
        self._c_task: Any = None
        self._c_buffers: Any = None

    def pin(self, records: Bytes) -> int:
        self.wait()
        self._pinned.append(records)
        self._task = None
        return len(self._pinned)

    def _bind(self, task: Task) -> None:
        """Checks a task's arrays once, since the engine submits the same task for every layer."""
        layout = self._layout
        for name, dtype, width in (
            ("inputs", np.float32, layout.hidden),
            ("scales", np.float32, layout.experts),
            ("outputs", np.float64, layout.hidden),
            ("mask", np.bool_, layout.neurons),
            ("activations", np.float32, layout.neurons),
        ):
            array = getattr(task, name)
            if array is not None and (array.dtype, array.shape) != (
                dtype,
                (self._max_tokens, width),
            ):
                raise ValueError(f"{name} must be {dtype.__name__} [{self._max_tokens}, {width}]")
        self.wait()
        buffers = [[pointer(memory), memory.nbytes] for memory in (task.slots, *self._pinned)]
        self._c_buffers = ffi.new("pt_buffer[]", buffers)
        arrays = ("inputs", "scales", "mask", "activations", "outputs")
        self._c_task = ffi.new("pt_task *", {name: pointer(getattr(task, name)) for name in arrays})
        self._c_task.buffers, self._c_task.buffer_count = self._c_buffers, len(buffers)
        self._task = task

    def _ready(self, task: Task) -> None:
        if task is not self._task:
            self._bind(task)
        if not 0 < task.tokens <= self._max_tokens:
            raise ValueError(f"a task has 1 to {self._max_tokens} tokens")
        self._c_task.threshold = task.threshold

    def submit(self, task: Task, clusters: Clusters) -> None:
        self._ready(task)
        rows = ffi.from_buffer(_CLUSTERS, np.ascontiguousarray(clusters, np.int64))
        if lib.pt_ffn_compute(self._ffn, self._c_task, task.tokens, rows, len(rows)):
            raise ValueError(_BAD_CLUSTER)

    def drain_natively(self, task: Task, residency: Residency) -> None:
        """Submits and waits for a whole layer. This is no part of the plugin interface."""
        self._ready(task)
        if status := lib.pt_ffn_drain(
            self._ffn, self._c_task, task.tokens, residency.handle, residency.batch_pointer
        ):
            raise residency.failure() if status == lib.PT_READ_FAILED else ValueError(_BAD_CLUSTER)

    def wait(self) -> None:
        lib.pt_ffn_collect(self._ffn)


class NativeBackend:
    name = "native"
    capabilities = Capabilities()

    def unavailable(self) -> None:
        return None

    def describe(self) -> str:
        return f"CPU, {native.isa()} kernels"

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        return int(lib.pt_ffn_bytes(_shape(layout), max_tokens, threads))

    def open(self, layout: Layout, max_tokens: int, threads: int) -> _Compute:
        return _Compute(layout, max_tokens, threads)


@hookimpl
def pinfer_tune_backends() -> list[NativeBackend]:
    return [NativeBackend()]
