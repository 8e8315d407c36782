"""A CRC32C for each page of a store's large files, and the reader that verifies them."""

import errno
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.store.direct import DirectReader, open_direct
from pinfer_tune.system.errors import DamagedStoreError
from pinfer_tune.system.native import PAGE, ffi, lib, pointer

_CHECKSUM_BYTES = 4

Repair = Callable[[DamagedStoreError], None]  # returns once the store is sound, or raises


def table_bytes(file_bytes: int) -> int:
    return file_bytes // PAGE * _CHECKSUM_BYTES


def page_checksums(pages: bytes | memoryview | Bytes) -> bytes:
    data = np.frombuffer(pages, np.uint8)
    checksums = np.empty(len(data) // PAGE, np.uint32)
    lib.pt_checksum_pages(pointer(data), len(checksums), False, pointer(checksums))
    return checksums.tobytes()


def _replace_descriptor(old: int, new: int) -> None:
    """Makes the old number refer to the new file, since C code still holds that number."""
    os.dup2(new, old, inheritable=False)
    os.close(new)


class CheckedReader(DirectReader):
    """One of a store's files. A read that meets damage has the store repaired, and is made again.

    The file's checksums lie at `offset` in `table`. They are looked up for each read, and never
    held. Without a table, only a read that fails counts as damage.
    """

    def __init__(self, path: Path, table: Path | None, offset: int, repair: Repair | None) -> None:
        super().__init__(path)
        self._table, self._repair, self._folder_state = table, repair, path.parent.stat()
        if table:
            fd = os.open(table, os.O_RDONLY)
            weakref.finalize(self, os.close, fd).atexit = False
            self.checksums = ffi.new("pt_checksums *", {"fd": fd, "offset": offset})

    def failure(self, error_number: int) -> DamagedStoreError:
        cause = f"cannot read {self.path.name}: {os.strerror(error_number)}"
        if error_number == errno.EBADMSG:
            cause = f"{self.path.name} does not match its checksums"
        return DamagedStoreError(self.path.parent, cause)

    def read(self, offset: int, size: int, pages: Bytes) -> Bytes:
        try:
            return super().read(offset, size, pages)
        except DamagedStoreError as damage:
            self.recover(damage)
            return super().read(offset, size, pages)

    def is_sound(self, offset: int, size: int, pages: Bytes) -> bool:
        """Reads a range, and repairs nothing."""
        try:
            super().read(offset, size, pages)
        except DamagedStoreError:
            return False
        return True

    def recover(self, damage: DamagedStoreError) -> None:
        """Repairs the store, and reopens any files that the repair replaced."""
        if not self._repair:
            raise damage
        self._repair(damage)
        folder = self.path.parent
        # A store that was replaced may have another layout than the one this process has loaded.
        if not os.path.samestat(folder.stat(), self._folder_state):
            raise DamagedStoreError(folder, "it has been packed again, so start again") from damage
        _replace_descriptor(self.fd, open_direct(self.path)[0])
        if self._table:
            _replace_descriptor(self.checksums.fd, os.open(self._table, os.O_RDONLY))
