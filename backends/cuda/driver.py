"""backends/gpu/device.py on CUDA's driver API. It is the only part that needs a GPU to run."""

import ctypes
import gc
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

from cuda.bindings import driver
from numpy.typing import NDArray
from pinfer_tune.backends.cuda.card import Card, checked, chosen_card
from pinfer_tune.backends.cuda.compiler import compiled
from pinfer_tune.backends.gpu.device import Argument, Defines, Pool, aligned, groups_for, packed
from pinfer_tune.backends.gpu.source import source_of

from pinfer_tune.system.units import KIB

# In a graph, a kernel moves a small array sooner than the copy engine starts.
_SMALL_COPY_BYTES, _COPY_GROUP = 64 * KIB, 256
# With this set, each buffer is an allocation, so that compute-sanitizer sees its bounds.
_SEPARATE_VARIABLE = "PINFER_TUNE_CUDA_SEPARATE_BUFFERS"
_NON_BLOCKING = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
_UNTIMED = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class _Owned:
    """One of the driver's objects, which is destroyed with this one, on any thread."""

    def __init__(self, context: Any, handle: Any, destroy: Any, *needs: object) -> None:
        self.handle = handle
        weakref.finalize(self, _destroy, context, handle, destroy, needs).atexit = False


def _destroy(context: Any, handle: Any, destroy: Any, _needs: object) -> None:
    driver.cuCtxSetCurrent(context)
    destroy(handle)


@dataclass(frozen=True)
class _Buffer:
    address: int
    size: int
    owner: object = None


class _Event:
    def __init__(self, spare: list[Any], stream: Any) -> None:
        self._spare, self.handle = spare, None
        self.handle = spare.pop() if spare else checked(driver.cuEventCreate(_UNTIMED))
        checked(driver.cuEventRecord(self.handle, stream))

    def wait(self) -> None:
        checked(driver.cuEventSynchronize(self.handle))

    def __del__(self) -> None:
        if self.handle is not None:
            self._spare.append(self.handle)


def _bytes_of(argument: Any) -> bytes:
    if isinstance(argument, int | tuple):
        return packed(argument)
    return struct.pack("Q", argument.address if argument else 0)


class _Stream:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self._is_recording = device, False
        created = checked(driver.cuStreamCreate(_NON_BLOCKING))
        self._owned = _Owned(device.context, created, driver.cuStreamDestroy)

    @property
    def _stream(self) -> Any:
        """The calling thread may be new to the device."""
        driver.cuCtxSetCurrent(self._device.context)
        return self._owned.handle

    def launch(self, kernel: Any, groups: Sequence[int], *arguments: Argument) -> None:
        function, group = kernel
        values = [_bytes_of(one) for one in arguments if not isinstance(one, Pool)]
        memory = ctypes.create_string_buffer(b"".join(values))
        starts = accumulate(map(len, values[:-1]), initial=ctypes.addressof(memory))
        pointers = (ctypes.c_void_p * len(values))(*starts)
        grid, addresses = (*groups, 1, 1)[:3], ctypes.addressof(pointers)
        checked(driver.cuLaunchKernel(function, *grid, group, 1, 1, 0, self._stream, addresses, 0))

    def _mapped(self, array: NDArray[Any]) -> _Buffer | None:
        if not self._is_recording or array.nbytes > _SMALL_COPY_BYTES:
            return None
        address = checked(driver.cuMemHostGetDevicePointer(array.ctypes.data, 0))
        return _Buffer(int(address), array.nbytes)

    def _copy_words(self, to: _Buffer, source: _Buffer, size: int) -> None:
        groups = [groups_for(size // 4, _COPY_GROUP)]
        self.launch(self._device.copy_words, groups, size // 4, source, to)

    def upload(self, to: Any, array: NDArray[Any], offset: int = 0) -> None:
        address, size = to.address + offset, array.nbytes
        assert offset + size <= to.size
        if mapped := self._mapped(array):
            self._copy_words(_Buffer(address, size), mapped, size)
        elif size:
            checked(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, size, self._stream))

    def download(self, array: NDArray[Any], source: Any) -> None:
        size = array.nbytes
        assert size <= source.size
        if mapped := self._mapped(array):
            self._copy_words(mapped, source, size)
        elif size:
            checked(driver.cuMemcpyDtoHAsync(array.ctypes.data, source.address, size, self._stream))

    def copy(self, to: Any, source: Any, size: int) -> None:
        checked(driver.cuMemcpyDtoDAsync(to.address, source.address, size, self._stream))

    def zero(self, buffer: Any) -> None:
        checked(driver.cuMemsetD8Async(buffer.address, 0, buffer.size, self._stream))

    def mark(self) -> _Event:
        return _Event(self._device.spare_events, self._stream)

    def follow(self, event: Any) -> None:
        checked(driver.cuStreamWaitEvent(self._stream, event.handle, 0))

    def finish(self) -> None:
        checked(driver.cuStreamSynchronize(self._stream))

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        collects, stream = gc.isenabled(), self._stream
        try:
            gc.disable()  # freeing an earlier engine waits for the device, which a capture bans
            self._is_recording = True
            checked(driver.cuStreamBeginCapture(stream, _RELAXED))
            work()
        finally:
            ended = driver.cuStreamEndCapture(stream)
            if collects:
                gc.enable()
            self._is_recording = False
        graph = _Owned(self._device.context, checked(ended), driver.cuGraphDestroy)
        created = checked(driver.cuGraphInstantiate(graph.handle, 0))
        ready = _Owned(self._device.context, created, driver.cuGraphExecDestroy)
        return lambda: checked(driver.cuGraphLaunch(ready.handle, self._stream))


class CudaDevice:
    largest_group = 1024

    def __init__(self, card: Card) -> None:
        self._architecture, self._module = card.architecture, cache(self._load)
        self.context = checked(driver.cuDevicePrimaryCtxRetain(card.handle))
        self.largest_buffer = card.processor.memory_bytes or 0
        self.spare_events: list[Any] = []
        self._stream = self.stream()
        self.copy_words = self.kernel("elementwise.cl", "copy_words", {"GROUP": _COPY_GROUP})

    def _enter(self) -> None:
        checked(driver.cuCtxSetCurrent(self.context))

    def free_bytes(self) -> int:
        self._enter()
        return int(checked(driver.cuMemGetInfo()[:2]))

    def _allocate(self, size: int) -> _Buffer:
        self._enter()
        address = int(checked(driver.cuMemAlloc(max(size, 1))))
        buffer = _Buffer(address, size, _Owned(self.context, address, driver.cuMemFree))
        self._stream.zero(buffer)
        self._stream.finish()
        return buffer

    def allocator(self, total_bytes: int) -> Callable[[int], _Buffer]:
        """From one allocation, since the driver rounds each up to 2 MiB."""
        if os.environ.get(_SEPARATE_VARIABLE):
            return self._allocate
        whole, used = self._allocate(total_bytes), 0

        def take(size: int) -> _Buffer:
            nonlocal used
            start, used = used, used + aligned(size)
            return _Buffer(whole.address + start, size, whole)

        return take

    def address(self, pool: Any, index: int) -> int:
        return int(pool.buffers[index].address)

    def _load(self, source: str) -> Any:
        return checked(driver.cuModuleLoadData(compiled(source, self._architecture)))

    def kernel(self, file: str, name: str, defines: Defines) -> Any:
        self._enter()
        module = self._module(source_of(file, defines))
        return checked(driver.cuModuleGetFunction(module, name.encode())), defines["GROUP"]

    def stream(self) -> _Stream:
        self._enter()
        return _Stream(self)

    def lock(self, array: NDArray[Any]) -> object:
        self._enter()
        address, mapped = array.ctypes.data, driver.CU_MEMHOSTREGISTER_DEVICEMAP
        if driver.cuMemHostRegister(address, array.nbytes, mapped)[0]:
            raise MemoryError("the GPU's driver cannot lock any more of the host's memory")
        return _Owned(self.context, address, _unlock, array)


def _unlock(address: int) -> None:
    driver.cuCtxSynchronize()  # a copy may still be reading it
    driver.cuMemHostUnregister(address)


@cache
def opened_device() -> CudaDevice:
    return CudaDevice(chosen_card())
