"""What a driver offers. Any call raises MemoryError when the device is full."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.system.units import round_up

ALIGNMENT = 256  # of a buffer, in bytes
POOL_BUFFERS = 10  # as in kernels/portable.h

Defines = Mapping[str, int | str]


class Buffer(Protocol):
    """Device memory, which is freed with its last reference."""

    @property
    def size(self) -> int: ...


@dataclass
class Pool:
    """The argument for a kernel's POOL_PARAMETERS: the buffers that its addresses point into."""

    buffers: list[Buffer]


# A named tuple of ints and floats is a struct, and None is a null pointer.
Argument = Buffer | Pool | int | tuple[Any, ...] | None


class Event(Protocol):
    def wait(self) -> None: ...


class Stream(Protocol):
    """Runs its work in order. The caller leaves an array alone until its copy has run."""

    def launch(self, kernel: Any, groups: Sequence[int], *arguments: Argument) -> None: ...

    def upload(self, to: Buffer, array: NDArray[Any], offset: int = 0) -> None: ...

    def download(self, array: NDArray[Any], source: Buffer) -> None: ...

    def copy(self, to: Buffer, source: Buffer, size: int) -> None: ...

    def zero(self, buffer: Buffer) -> None: ...

    def mark(self) -> Event:
        """The point at which all the work so far is done."""

    def follow(self, event: Event) -> None:
        """Holds later work back until another stream has reached that point."""

    def finish(self) -> None: ...

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """The cheapest way to repeat some work, whose arrays are locked. It does not run it."""


class Device(Protocol):
    @property
    def largest_group(self) -> int: ...

    @property
    def largest_buffer(self) -> int: ...

    def allocator(self, total_bytes: int) -> Callable[[int], Buffer]:
        """Hands out zeroed buffers, whose aligned sizes add up to no more than that."""

    def address(self, pool: Pool, index: int) -> int:
        """Of the start of one of its buffers."""

    def kernel(self, file: str, name: str, defines: Defines) -> Any:
        """The defines include GROUP."""

    def stream(self) -> Stream: ...

    def lock(self, array: NDArray[Any]) -> object:
        """Lets the device reach a page-aligned array directly, while the result is kept."""


def aligned(size: int) -> int:
    return round_up(max(size, 1), ALIGNMENT)


def allocate(device: Device, size: int) -> Buffer:
    return device.allocator(aligned(size))(size)


def groups_for(count: int, each: int) -> int:
    return -(-count // each)


class Arena:
    """Buffers that live and die together, within the bytes that the memory plan has for them."""

    def __init__(self, device: Device, total_bytes: int) -> None:
        self._allocate, self._left = device.allocator(total_bytes), total_bytes
        self._stream = device.stream()

    def take(self, size: int) -> Buffer:
        self._left -= aligned(size)
        assert self._left >= 0, "the memory plan misses a buffer"
        return self._allocate(size)

    def fill(self, buffer: Buffer, array: NDArray[Any], offset: int = 0) -> None:
        self._stream.upload(buffer, np.ascontiguousarray(array), offset)
        self._stream.finish()

    def holding(self, array: NDArray[Any] | None) -> Buffer | None:
        if array is None:
            return None
        self.fill(buffer := self.take(array.nbytes), array)
        return buffer


@cache
def _format_of(kind: type) -> struct.Struct:
    fields = kind.__annotations__.values()
    return struct.Struct("".join("f" if field is float else "i" for field in fields))


def packed(value: int | tuple[Any, ...]) -> bytes:
    """An argument that is passed by value."""
    if isinstance(value, tuple):
        return _format_of(type(value)).pack(*value)
    return struct.pack("i", value)
