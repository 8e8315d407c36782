"""Keeps pinned clusters on the device, and launches ffn.cl's kernels on them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pinfer_tune.backends.opencl.device import chosen_device, context
from pinfer_tune.backends.opencl.geometry import BATCH, SLICE_ROWS, UNIT, WORK_GROUP_SIZES, Geometry

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import BLOCK, Bytes
from pinfer_tune.plugin import SLOTS, Clusters, Task
from pinfer_tune.system.units import round_up

_MIN_GROUP = 16
_SLICE_NEURONS = 64  # a slice with fewer would write more than it reads
_DEVICE_FULL = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
_FULL_OR_FAULT = "OUT_OF_RESOURCES"  # where no kernel runs, it can only mean full


@contextmanager
def _raising_memory_error(*more_codes: str) -> Iterator[None]:
    """Drivers may allocate at a buffer's first use, so any call can find the device full."""
    try:
        yield
    except cl.Error as error:
        if any(
            error.code == getattr(cl.status_code, name) for name in (*_DEVICE_FULL, *more_codes)
        ):
            raise MemoryError(str(error)) from error
        raise


def _build(geometry: Geometry, group: int, batch: int) -> list[Any]:
    source = files(__package__).joinpath("ffn.cl").read_text("utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        options = ["-cl-std=CL1.2", "-cl-mad-enable", *geometry.defines(group, batch)]
        program = cl.Program(context(), source).build(options)
    return [cl.Kernel(program, name) for name in ("activate", "project", "add_up")]


def _fits(kernel: Any, group: int) -> bool:
    device, info = chosen_device(), cl.kernel_work_group_info
    return bool(
        group <= kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)
        and kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device) <= device.local_mem_size
    )


class _Kernels:
    """Built for one layout, at the largest work-group size up to `group` that the device runs."""

    def __init__(self, geometry: Geometry, group: int, batch: int) -> None:
        device = chosen_device()
        most = min(device.max_work_group_size, device.max_work_item_sizes[0])
        while group > _MIN_GROUP:
            with suppress(cl.Error):  # some compilers refuse a group that they cannot fit
                kernels = _build(geometry, group, batch) if group <= most else []
                if kernels and all(_fits(kernel, group) for kernel in kernels):
                    break
            group //= 2
        else:
            kernels = _build(geometry, group, batch)
        self.activate, self.project, self.add_up = kernels
        self.group, self.batch = group, batch


class Compute:
    def __init__(self, geometry: Geometry, group: int) -> None:
        layout, group = geometry.layout, group or WORK_GROUP_SIZES[0]
        self._geometry, self._layout = geometry, layout
        self._decode = _Kernels(geometry, group, 1)
        self._prefill = (
            _Kernels(geometry, group, BATCH) if geometry.max_tokens > 1 else self._decode
        )
        with _raising_memory_error(_FULL_OR_FAULT):
            self._queue = cl.CommandQueue(context())
            sizes = geometry.argument_floats, geometry.factor_floats, geometry.partial_floats
            self._arguments, self._factors, self._partials = (
                cl.Buffer(context(), cl.mem_flags.READ_WRITE, 4 * floats) for floats in sizes
            )
        self._staged = np.zeros(geometry.argument_floats, np.float32)
        self._sums = np.zeros((geometry.max_tokens, geometry.width), np.float32)
        # A phone's largest buffer can be smaller than a layer.
        largest = chosen_device().max_mem_alloc_size
        self._buffer_bytes = max(largest // layout.record_bytes, 1) * layout.record_bytes
        self._pinned: list[list[Any]] = []
        self._running: tuple[Task, Any, object] | None = None

    def _upload(self, records: Bytes) -> list[Any]:
        size = self._buffer_bytes
        return [self._buffer(records[at : at + size]) for at in range(0, len(records), size)]

    def _buffer(self, records: Bytes) -> Any:
        with _raising_memory_error(_FULL_OR_FAULT):
            buffer = cl.Buffer(context(), cl.mem_flags.READ_ONLY, records.nbytes)
            cl.enqueue_copy(self._queue, buffer, records)
        return buffer

    def pin(self, records: Bytes) -> int:
        self._pinned.append(self._upload(records))
        return len(self._pinned)

    def submit(self, task: Task, clusters: Clusters) -> None:
        for handle in sorted(set(clusters[:, 0].tolist())):
            some = clusters[clusters[:, 0] == handle]
            if handle != SLOTS:
                self._compute(task, self._pinned[handle - 1], some)
                continue
            sizes = some[:, 3] // self._layout.record_neurons * self._layout.record_bytes
            borrowed = [
                task.slots[at : at + size] for at, size in zip(some[:, 1], sizes, strict=True)
            ]
            some[:, 1] = np.cumsum(sizes) - sizes
            self._compute(task, self._upload(np.concatenate(borrowed)), some)

    def _record_list(self, task: Task, clusters: Clusters) -> NDArray[np.uint32]:
        """[records, (offset, first neuron)], without those that the mask drops for every token."""
        width, size = self._layout.record_neurons, self._layout.record_bytes // UNIT
        counts = clusters[:, 3] // width
        before = counts.cumsum() - counts
        steps = np.array([size, width])
        starts = clusters[:, 1:3] // (UNIT, 1) - before[:, None] * steps
        record_list = starts.repeat(counts, axis=0) + np.arange(counts.sum())[:, None] * steps
        if task.mask is not None:
            kept = np.asarray(task.mask[: task.tokens].reshape(task.tokens, -1, width).any((0, 2)))
            record_list = record_list[kept[record_list[:, 1] // width]]
        return np.asarray(record_list, np.uint32)

    def _stage(self, task: Task, record_list: NDArray[np.uint32]) -> tuple[list[int], int]:
        """Copies a call's arguments into one array. Returns their offsets and the total length."""
        tokens, staged, width = task.tokens, self._staged, self._geometry.width
        inputs = staged[: tokens * width].reshape(tokens, width)
        inputs[:, : self._layout.hidden], inputs[:, self._layout.hidden :] = task.inputs[:tokens], 0
        if self._geometry.interleaved:
            inputs[:] = inputs.reshape(-1, PANEL, BLOCK).swapaxes(1, 2).reshape(tokens, width)
        mask = None if task.mask is None else task.mask[:tokens]
        offsets, end = [], inputs.size
        for array in (record_list, task.scales[:tokens], mask, task.biases, task.floors):
            offsets.append(0 if array is None else end)
            if array is not None:
                staged[end:].view(np.uint8)[: array.nbytes] = array.reshape(-1).view(np.uint8)
                end += round_up(array.nbytes, 8) // 4
        return offsets, end

    def _compute(self, task: Task, buffers: list[Any], clusters: Clusters) -> None:
        record_list = self._record_list(task, clusters)
        if len(buffers) == 1:
            self._launch(task, buffers[0], record_list)
            return
        buffer_indices, record_list[:, 0] = np.divmod(record_list[:, 0], self._buffer_bytes // UNIT)
        for index, buffer in enumerate(buffers):
            self._launch(task, buffer, record_list[buffer_indices == index])

    def _launch(self, task: Task, records: Any, record_list: NDArray[np.uint32]) -> None:
        if not len(record_list):
            return
        self.wait()  # the previous launch is still using the buffers
        geometry, queue, tokens = self._geometry, self._queue, task.tokens
        kernels = self._decode if tokens == 1 else self._prefill
        neurons = len(record_list) * self._layout.record_neurons
        group, batches = kernels.group, round_up(tokens, kernels.batch) // kernels.batch
        slices = max(min(SLICE_ROWS // tokens, neurons // _SLICE_NEURONS), 1)
        offsets, end = self._stage(task, record_list)
        call = np.array([tokens, len(record_list), slices, *offsets], np.uint32)
        common = (records, self._arguments, call)

        with _raising_memory_error():
            sent = cl.enqueue_copy(queue, self._arguments, self._staged[:end], is_blocking=False)
            grid = (round_up(neurons, PANEL) // PANEL * group, batches)
            kernels.activate(
                queue, grid, (group, 1), *common, np.float32(task.threshold), self._factors
            )
            rows = batches if geometry.tiled else tokens
            down = (round_up(geometry.down_pieces, group), slices, rows)
            kernels.project(queue, down, (group, 1, 1), *common, self._factors, self._partials)
            values = (round_up(tokens * geometry.width, group),)
            kernels.add_up(queue, values, (group,), call, self._partials)
            done = cl.enqueue_copy(queue, self._sums[:tokens], self._partials, is_blocking=False)
            queue.flush()
        self._running = task, done, (sent, records)  # dropping a copy's event would wait for it

    def wait(self) -> None:
        if not self._running:
            return
        (task, done, _), self._running = self._running, None
        with _raising_memory_error():
            done.wait()
        sums = self._sums[: task.tokens]
        if self._geometry.interleaved:
            sums = sums.reshape(-1, BLOCK, PANEL).swapaxes(1, 2).reshape(sums.shape)
        task.outputs[: task.tokens] += sums[:, : self._layout.hidden]
