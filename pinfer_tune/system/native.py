"""Safe handles on the native module: its thread pools, its memory and its pointers."""

import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.system._native import ffi, lib
from pinfer_tune.system.cores import preferred_processors
from pinfer_tune.system.errors import unknown

__all__ = ["ffi", "lib"]  # beside what is defined here

Scalar = TypeVar("Scalar", bound=np.generic)

PAGE = 4096  # the alignment of direct reads

_C_TYPES = {"f4": "float", "f8": "double", "b1": "bool", "u1": "uint8_t", "u2": "uint16_t",
            "u4": "uint32_t", "i4": "int32_t", "i8": "int64_t"}  # fmt: skip
_pools: weakref.WeakValueDictionary[tuple[int, int, str], Any] = weakref.WeakValueDictionary()


def isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    names: list[str] = []
    while name := lib.pt_isa_name(len(names)):
        names.append(ffi.string(name).decode())
    return names


def isa() -> str:
    """The instruction set in use: the best, unless PINFER_TUNE_ISA names another."""
    name = os.environ.get("PINFER_TUNE_ISA") or isas()[0]
    if name not in isas():
        raise unknown("PINFER_TUNE_ISA", name, isas())
    return name


def own(handle: Any, destroy: Any, *needs: object) -> Any:
    """Ties a C object to its Python handle, and keeps `needs` alive until it is destroyed."""
    if not handle:
        raise MemoryError("the system refused more memory or threads")
    return ffi.gc(handle, lambda handle, needs=needs: destroy(handle))


def cpu(threads: int) -> Any:
    """The shared thread pool of this size. Two pools would spin, and take each other's cores."""
    key = (os.getpid(), threads, isa())  # threads do not survive a fork
    pool = _pools.get(key)
    if pool is None:
        created = lib.pt_cpu_create(threads, isas().index(isa()))
        pool = _pools[key] = own(created, lib.pt_cpu_destroy)
        if big := preferred_processors(threads):
            lib.pt_cpu_prefer(pool, big, len(big))
    return pool


@contextmanager
def fewer_threads(pool_size: int, threads: int) -> Iterator[None]:
    """Leaves part of a shared pool idle for a while."""
    if threads == pool_size:
        yield
        return
    lib.pt_cpu_limit(pool := cpu(pool_size), threads)
    try:
        yield
    finally:
        lib.pt_cpu_limit(pool, pool_size)


def allocate(dtype: type[Scalar], *shape: int) -> NDArray[Scalar]:
    """A zeroed array that is page-aligned, already resident, and in huge pages if possible."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = own(lib.pt_os_map(size), lambda memory: lib.pt_os_unmap(memory, size))
    return np.frombuffer(ffi.buffer(memory, size), dtype).reshape(shape)


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned bytes that take memory only once they are committed or written."""
    memory = own(lib.pt_os_reserve(size), lambda memory: lib.pt_os_unmap(memory, size))
    return np.frombuffer(ffi.buffer(memory, size), np.uint8)


def commit(part: NDArray[np.uint8]) -> None:
    """Makes a part of those bytes resident, in huge pages if possible. It keeps its contents."""
    lib.pt_os_commit(pointer(part), len(part))


def release(part: NDArray[np.uint8]) -> None:
    """Gives the whole pages of a part back to the system. They become zeros."""
    lib.pt_os_release(pointer(part), len(part))


def pointer(array: NDArray[Any] | None) -> Any:
    """The address of a contiguous array, as a typed pointer. The caller keeps the array alive."""
    if array is None:
        return ffi.NULL
    if not array.flags.c_contiguous:
        raise ValueError("C needs a contiguous array")
    return ffi.cast(f"{_C_TYPES[array.dtype.str[1:]]} *", array.ctypes.data)


def constant(name: str) -> int:
    """The C enumerator for a name such as "q4_0" or "lru"."""
    return int(getattr(lib, f"PT_{name.upper()}"))
