"""Conversations that wait on disk, in files that only the user can read.

A file holds a header, the tokens, a checksum of those two, the states, and their checksum.
It is only a cache: one that is damaged, or is another engine's, is passed over.
"""

import logging
import os
import resource
import secrets
import shutil
import struct
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pinfer_tune.engine.sequence import History, Sequence
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.store.checksums import page_checksums
from pinfer_tune.system.atomic import partial_file, writing_to
from pinfer_tune.system.native import PAGE

_LOG = logging.getLogger(__name__)
_MAX_FILES = 256
_DESCRIPTORS_PART = 4  # each file without a name holds one, and connections need the rest
_HEADER = struct.Struct("<16s32s5I")  # the engine, the owner, the length, and History's positions
_CHECKSUM = struct.Struct("<I")


def _transfer(parts: Iterable[Bytes], move: Callable[[memoryview], int]) -> bytes | None:
    """Reads or writes each part. Returns their checksum, or None if the file ends too soon."""
    total = 0
    for part in parts:
        if move(part.data) != len(part):
            return None
        rest = part[len(part) - len(part) % PAGE :]
        total = zlib.crc32(rest.data, zlib.crc32(page_checksums(part), total))
    return _CHECKSUM.pack(total)


@dataclass(frozen=True, eq=False)
class Parked:
    owner: bytes
    size_bytes: int
    place: Path | IO[bytes]  # a file without a name goes when it is closed, even after a crash

    def opened(self) -> AbstractContextManager[IO[bytes]]:
        if isinstance(self.place, Path):
            return self.place.open("rb")
        self.place.seek(0)
        return nullcontext(self.place)


class Parking:
    """With `keep`, the files have names, and outlast the server. `engine` is a 16-digit digest."""

    def __init__(
        self, folder: Path, limit_bytes: int, engine: str, context: int, *, keep: bool
    ) -> None:
        self._folder, self._engine, self._context = folder, engine, context
        self._limit_bytes, self.keeps = limit_bytes, keep
        self._parked: list[Parked] = []  # the least recently used first
        self._has_warned, descriptors = False, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        is_free = keep or descriptors == resource.RLIM_INFINITY
        self._most = _MAX_FILES if is_free else min(_MAX_FILES, descriptors // _DESCRIPTORS_PART)
        if keep:
            with writing_to(folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            self._find_kept()

    def _find_kept(self) -> None:
        found = []
        for path in self._folder.glob(f"{self._engine}-*.conversation"):
            with suppress(OSError):
                status = path.stat()
                if path.is_file() and status.st_uid == os.getuid():
                    with path.open("rb") as file:
                        start = self._read_start(file)
                    if start:
                        found.append((status.st_mtime, Parked(start[0], status.st_size, path)))
                    else:
                        path.unlink()
        self._parked = [parked for _, parked in sorted(found, key=lambda pair: pair[0])]

    def _read_start(self, file: IO[bytes]) -> tuple[bytes, History] | None:
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            return None
        engine, owner, length, *positions = _HEADER.unpack(header)
        if engine != self._engine.encode() or max(length, *positions) > self._context:
            return None
        tokens = file.read(4 * length)
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(header + tokens)):
            return None
        return owner, History(array("i", tokens), *positions)

    def histories(self, owner: bytes) -> Iterator[tuple[Parked, History]]:
        """They are read each time, since in memory they would grow with the disk's size."""
        for parked in [one for one in self._parked if one.owner == owner]:
            try:
                with parked.opened() as file:
                    start = self._read_start(file)
            except FileNotFoundError:
                start = None
            except OSError:  # which may pass
                continue
            if start:
                yield parked, start[1]
            else:
                self.remove(parked)

    @contextmanager
    def sparing(self, parked: Parked) -> Iterator[None]:
        """Meanwhile it is not removed, and so no more is written than fits beside it."""
        self._parked.remove(parked)
        self._limit_bytes -= parked.size_bytes
        try:
            yield
        finally:
            self._limit_bytes += parked.size_bytes
            self._parked.append(parked)

    def restore(self, parked: Parked, sequence: Sequence) -> bool:
        """The sequence must have room. If this fails, it is of no further use."""
        with suppress(OSError), parked.opened() as file:
            if start := self._read_start(file):
                sequence.restore(start[1])
                parts = sequence.contents(to_fill=True)
                if _transfer(parts, file.readinto) == file.read(_CHECKSUM.size):  # type: ignore[attr-defined]
                    return True
        _LOG.warning("A parked conversation is damaged, so its prompt is read again.")
        self.remove(parked)
        return False

    def remove(self, parked: Parked) -> None:
        self._parked.remove(parked)
        with suppress(OSError):
            if isinstance(parked.place, Path):
                parked.place.unlink()
            else:
                parked.place.close()

    def park(self, owner: bytes, sequence: Sequence) -> bool:
        """Returns whether the disk had room for it."""
        history = sequence.history
        positions = history.reached, history.checkpoint, history.checkpoint_reached
        start = _HEADER.pack(
            self._engine.encode(), owner, sequence.position, *positions, history.prompt_length
        )
        start += array("i", history.tokens).tobytes()
        size = len(start) + sequence.content_bytes + 2 * _CHECKSUM.size

        def write(file: IO[bytes]) -> None:
            file.write(start + _CHECKSUM.pack(zlib.crc32(start)))
            file.write(_transfer(sequence.contents(), file.write) or b"")
            file.flush()

        try:
            if self._make_room(size):
                self._parked.append(Parked(owner, size, self._new_file(write)))
                return True
        except OSError as error:
            if not self._has_warned:
                _LOG.warning(
                    "Conversations cannot be parked in %s: %s", self._folder, error.strerror
                )
            self._has_warned = True
        return False

    def _make_room(self, size_bytes: int) -> bool:
        """It never takes over half of the space that the disk would have without it."""
        if size_bytes > self._limit_bytes:
            return False
        self._folder.mkdir(parents=True, exist_ok=True)
        used = sum(parked.size_bytes for parked in self._parked)
        limit = min(self._limit_bytes, (shutil.disk_usage(self._folder).free + used) // 2)
        while size_bytes <= limit and (
            used + size_bytes > limit or len(self._parked) >= self._most
        ):
            used -= self._parked[0].size_bytes
            self.remove(self._parked[0])
        return size_bytes <= limit

    def _new_file(self, write: Callable[[IO[bytes]], None]) -> Path | IO[bytes]:
        if self.keeps:
            path = self._folder / f"{self._engine}-{secrets.token_hex(8)}.conversation"
            with partial_file(self._folder, mode=0o600) as partial:
                write(partial)
                return Path(partial.name).replace(path)
        with ExitStack() as unless_written:
            write(file := unless_written.enter_context(tempfile.TemporaryFile(dir=self._folder)))
            unless_written.pop_all()
            return file
