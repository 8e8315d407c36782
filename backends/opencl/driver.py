"""backends/gpu/device.py on PyOpenCL."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pinfer_tune.backends.gpu.device import POOL_BUFFERS, Argument, Buffer, Defines, Pool, packed
from pinfer_tune.backends.gpu.source import source_of
from pinfer_tune.backends.opencl.device import chosen_device

_DEVICE_FULL = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")
_FULL_OR_FAULT = "OUT_OF_RESOURCES"  # where no kernel runs, it can only mean full
_EAGER_BYTES = 1 << 18  # a driver may hold work back, and a copy so long should start at once
_OFFSET_BITS = 48  # of an address, as in kernels/portable.h


@contextmanager
def _raising_memory_error(*more_codes: str) -> Iterator[None]:
    """Drivers may allocate at a buffer's first use, so any call can find the device full."""
    try:
        yield
    except cl.Error as error:
        if error.code in (getattr(cl.status_code, name) for name in (*_DEVICE_FULL, *more_codes)):
            raise MemoryError(str(error)) from error
        raise


@dataclass(frozen=True)
class _Event:
    event: Any

    def wait(self) -> None:
        with _raising_memory_error():
            self.event.wait()


def _values(arguments: Sequence[Argument]) -> Iterator[object]:
    for argument in arguments:
        if isinstance(argument, Pool):
            yield from argument.buffers + [None] * (POOL_BUFFERS - len(argument.buffers))
        else:
            yield packed(argument) if isinstance(argument, int | tuple) else argument


class _Stream:
    def __init__(self, context: Any) -> None:
        self._queue = cl.CommandQueue(context)
        self._copies = deque[Any]()  # each keeps its array alive, and dropping one waits for it

    def launch(self, kernel: Any, groups: Sequence[int], *arguments: Argument) -> None:
        function, group = kernel
        for index, value in enumerate(_values(arguments)):
            function.set_arg(index, value)
        items, local = (groups[0] * group, *groups[1:]), (group, 1, 1)[: len(groups)]
        with _raising_memory_error():
            cl.enqueue_nd_range_kernel(self._queue, function, items, local)

    def _copy(self, to: object, source: object, **where: int) -> None:
        done = cl.command_execution_status.COMPLETE
        while self._copies and self._copies[0].command_execution_status == done:
            self._copies.popleft()
        with _raising_memory_error():
            self._copies.append(
                cl.enqueue_copy(self._queue, to, source, is_blocking=False, **where)
            )

    def upload(self, to: Buffer, array: NDArray[Any], offset: int = 0) -> None:
        if array.size:
            self._copy(to, array, dst_offset=offset)
            if array.nbytes >= _EAGER_BYTES:
                self._queue.flush()

    def download(self, array: NDArray[Any], source: Buffer) -> None:
        if array.size:
            self._copy(array, source)

    def copy(self, to: Buffer, source: Buffer, size: int) -> None:
        cl.enqueue_copy(self._queue, to, source, byte_count=size)

    def zero(self, buffer: Buffer) -> None:
        cl.enqueue_fill_buffer(self._queue, buffer, np.uint8(0), 0, buffer.size)

    def mark(self) -> _Event:
        event = cl.enqueue_marker(self._queue)
        self._queue.flush()
        return _Event(event)

    def follow(self, event: Any) -> None:
        cl.enqueue_barrier(self._queue, [event.event])

    def finish(self) -> None:
        with _raising_memory_error():
            self._queue.finish()
        self._copies.clear()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        def run() -> None:
            work()
            self._queue.flush()

        return run


class OpenclDevice:
    def __init__(self, device: Any) -> None:
        self._context = cl.Context([device])
        self._stream, self._program = self.stream(), cache(self._build)
        most = min(device.max_work_group_size, device.max_work_item_sizes[0])
        self.largest_group: int = 1 << most.bit_length() - 1
        self.largest_buffer: int = device.max_mem_alloc_size

    def _allocate(self, size: int) -> Buffer:
        with _raising_memory_error(_FULL_OR_FAULT):
            buffer: Buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1))
            self._stream.zero(buffer)
            self._stream.finish()
        return buffer

    def allocator(self, total_bytes: int) -> Callable[[int], Buffer]:
        return self._allocate

    def address(self, pool: Pool, index: int) -> int:
        return index << _OFFSET_BITS

    def _build(self, source: str) -> Any:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            return cl.Program(self._context, source).build(
                ["-cl-std=CL1.2", "-cl-mad-enable", "-w"]
            )

    def kernel(self, file: str, name: str, defines: Defines) -> Any:
        return cl.Kernel(self._program(source_of(file, defines)), name), defines["GROUP"]

    def stream(self) -> _Stream:
        return _Stream(self._context)

    def lock(self, array: NDArray[Any]) -> None:
        """OpenCL has no call for memory that it did not allocate, so drivers stage such copies."""


@cache
def opened_device() -> OpenclDevice:
    return OpenclDevice(chosen_device())
