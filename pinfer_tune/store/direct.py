"""Files that are read and written without filling the page cache."""

import errno
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.system.errors import DamagedStoreError, InputError, RunError
from pinfer_tune.system.native import PAGE, allocate, ffi, lib, pointer
from pinfer_tune.system.units import MIB, round_up

PIECE_BYTES, SYNC_EVERY_BYTES = 1 * MIB, 128 * MIB


def open_direct(path: Path) -> tuple[int, bool]:
    """A descriptor, and whether its reads bypass the page cache."""
    direct = ffi.new("bool *")
    fd = lib.pt_os_open(os.fsencode(path), direct)
    if fd < 0:
        raise InputError(f"cannot read {path}: {os.strerror(ffi.errno)}")
    return fd, direct[0]


class DirectReader:
    """Reads whole pages, of which the file may lack the end of the last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fd, self.direct = open_direct(path)  # if not direct, pages are dropped after each read
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.checksums: Any = ffi.NULL  # a pt_checksums, where the file has them
        self.read_bytes = 0

    def failure(self, error_number: int) -> RunError:
        return RunError(f"cannot read {self.path}: {os.strerror(error_number)}")

    def recover(self, damage: DamagedStoreError) -> None:
        """Returns once a failed read can be made again. Only a store's own file can be repaired."""
        raise damage

    def read(self, offset: int, size: int, pages: Bytes) -> Bytes:
        """Reads the pages around a range into page-aligned memory, and returns the range."""
        start, end = offset - offset % PAGE, round_up(offset + size, PAGE)
        at = start
        while at < offset + size:
            try:
                got = os.preadv(self.fd, [pages[at - start : end - start].data], at)
            except OSError as error:
                raise self.failure(error.errno or errno.EIO) from error
            if not got:
                raise self.failure(errno.EIO)  # the file ends early
            at += got
        if not self.direct:
            lib.pt_os_drop_pages(self.fd, start, end - start)
        if self.checksums and (
            wrong := lib.pt_checksums_verify(self.checksums, pointer(pages), start, end - start)
        ):
            raise self.failure(wrong)
        self.read_bytes += end - start
        return pages[offset - start : offset - start + size]

    def pieces(self, size: int) -> Iterator[Bytes]:
        """Reads the first `size` bytes. Each piece overwrites the one before it."""
        pages = allocate(np.uint8, PIECE_BYTES)
        for offset in range(0, size, PIECE_BYTES):
            yield self.read(offset, min(PIECE_BYTES, size - offset), pages)


class DrainingWriter:
    """Writes to a file, and moves what it has written out of memory as it goes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._undrained_bytes = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._undrained_bytes += len(data)
        if self._undrained_bytes >= SYNC_EVERY_BYTES:
            self.drain()

    def drain(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        lib.pt_os_drop_pages(self._file.fileno(), 0, 0)  # 0 bytes: to the end
        self._undrained_bytes = 0
