"""Cluster compute in C, on the CPU's threads and vector units."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pinfer_tune.engine.native_host import NativeHost
from pinfer_tune.engine.native_structs import c_type
from pinfer_tune.engine.residency import Residency
from pinfer_tune.hooks.backend import EVERYTHING
from pinfer_tune.model.pruned import Pruned
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.plugin import Clusters, Layout, Task, hookimpl
from pinfer_tune.system import native
from pinfer_tune.system.native import ffi, lib, pointer

_CLUSTERS = ffi.typeof("pt_cluster[]")
_BAD_CLUSTER = "a cluster lies outside its buffer or its expert"


def _shape(layout: Layout) -> Any:
    fields = {
        "type": c_type(layout.quant),
        "gate_type": c_type(layout.gate_quant),
        "down_type": c_type(layout.down_quant),
        "record": native.constant(layout.record),
        "activation": native.constant(layout.activation),
    }
    for name in ("gated", "hidden", "experts", "expert_neurons", "record_neurons"):
        fields[name] = getattr(layout, name)
    return ffi.new("pt_ffn_shape *", fields)


class _Compute:
    def __init__(self, layout: Layout, max_tokens: int, threads: int) -> None:
        cpu = native.cpu(threads)
        self._ffn = native.own(
            lib.pt_ffn_create(cpu, _shape(layout), max_tokens), lib.pt_ffn_destroy, cpu
        )
        self._layout, self._max_tokens, self._threads = layout, max_tokens, threads
        self._pinned: list[Bytes] = []
        self._bound: WeakKeyDictionary[Task, tuple[Any, Any]] = WeakKeyDictionary()
        self._running: tuple[Task, Any, Any] | None = None

    def pin(self, records: Bytes) -> int:
        self.wait()
        self._pinned.append(records)
        self._bound.clear()
        self._running = None
        return len(self._pinned)

    def for_tokens(self, max_tokens: int) -> "_Compute":
        """Another, with the same pinned clusters. This is no part of the plugin interface."""
        other = _Compute(self._layout, max_tokens, self._threads)
        other._pinned = self._pinned
        return other

    def _bind(self, task: Task) -> tuple[Any, Any]:
        """Checks a task's arrays once, since the engine submits the same task for every token."""
        layout, rows = self._layout, self._max_tokens
        arrays = {
            "inputs": (np.float32, (rows, layout.hidden)),
            "scales": (np.float32, (rows, layout.experts)),
            "outputs": (np.float64, (rows, layout.hidden)),
            "mask": (np.bool_, (rows, layout.neurons)),
            "activations": (np.float32, (rows, layout.neurons)),
            "biases": (np.float32, (layout.neurons,)),
            "up_biases": (np.float32, (layout.neurons,)),
            "floors": (np.float32, (2, layout.neurons)),
        }
        for name, (dtype, shape) in arrays.items():
            array = getattr(task, name)
            if array is not None and (array.dtype, array.shape) != (dtype, shape):
                raise ValueError(f"{name} must be {dtype.__name__} {list(shape)}")
        memories = (task.slots, *self._pinned)
        buffers = ffi.new("pt_buffer[]", [[pointer(memory), memory.nbytes] for memory in memories])
        c_task = ffi.new("pt_task *", {name: pointer(getattr(task, name)) for name in arrays})
        c_task.buffers, c_task.buffer_count = buffers, len(buffers)
        self._bound[task] = c_task, buffers
        return c_task, buffers

    def _ready(self, task: Task) -> Any:
        if not self._running or task is not self._running[0]:
            self.wait()
            self._running = task, *(self._bound.get(task) or self._bind(task))
        if not 0 < task.tokens <= self._max_tokens:
            raise ValueError(f"a task has 1 to {self._max_tokens} tokens")
        c_task = self._running[1]
        c_task.threshold = task.threshold
        return c_task

    def submit(self, task: Task, clusters: Clusters) -> None:
        rows = ffi.from_buffer(_CLUSTERS, np.ascontiguousarray(clusters, np.int64))
        if lib.pt_ffn_compute(self._ffn, self._ready(task), task.tokens, rows, len(rows)):
            raise ValueError(_BAD_CLUSTER)

    def drain_natively(self, task: Task, residency: Residency) -> None:
        """Submits and waits for a whole layer. This is no part of the plugin interface."""
        if status := lib.pt_ffn_drain(
            self._ffn, self._ready(task), task.tokens, residency.handle, residency.batch_pointer
        ):
            raise residency.failure() if status == lib.PT_READ_FAILED else ValueError(_BAD_CLUSTER)

    def wait(self) -> None:
        lib.pt_ffn_collect(self._ffn)


class NativeBackend:
    name = "native"
    capabilities = EVERYTHING

    def unavailable(self) -> None:
        return None

    def describe(self) -> str:
        return f"CPU, {native.isa()} kernels"

    def scratch_bytes(self, layout: Layout, max_tokens: int, threads: int) -> int:
        return int(lib.pt_ffn_bytes(_shape(layout), max_tokens, threads))

    def open(self, layout: Layout, max_tokens: int, threads: int) -> _Compute:
        return _Compute(layout, max_tokens, threads)

    def pruned_product(self, matrix: Pruned, threads: int) -> Callable[[Floats], Floats]:
        cpu, out = native.cpu(threads), np.zeros(matrix.rows, np.float32)
        arrays = [
            pointer(a) for a in (matrix.starts, matrix.columns, matrix.values.view(np.uint16))
        ]
        pruned = ffi.new("pt_pruned *", [matrix.side, matrix.rows // matrix.side, *arrays])

        def multiply(x: Floats) -> Floats:
            if x.dtype != np.float32 or x.shape != (matrix.cols,):
                raise ValueError(f"the input must be float32 [{matrix.cols}]")
            lib.pt_pruned_multiply(cpu, pruned, pointer(x), pointer(out))
            return out

        return multiply


@hookimpl
def pinfer_tune_backends() -> list[NativeBackend]:
    return [NativeBackend()]


@hookimpl
def pinfer_tune_hosts() -> list[NativeHost]:
    return [NativeHost()]
