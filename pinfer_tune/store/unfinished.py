"""Appends slabs to an unfinished store, which a later process can take up where it stopped.

The files only grow, and the journal is replaced only once the bytes that it counts are on disk.
Whatever lies beyond those is cut off when packing resumes, and the rest is checked.
"""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.store.catalog import STORE_INSIDE
from pinfer_tune.store.checksums import CheckedReader, page_checksums, table_bytes
from pinfer_tune.store.conversion import Slab, most_slab_values
from pinfer_tune.store.direct import PIECE_BYTES, SYNC_EVERY_BYTES
from pinfer_tune.store.journal import JOURNAL, Journal, read_journal
from pinfer_tune.store.store import CHECKSUMS, RECORDS, TENSORS, Manifest
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import digest
from pinfer_tune.system.native import PAGE, lib
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB

_NORMS = "norms.bin"  # of down's columns, from the records so far
_LEAST_SAVES = 16  # so that a small store loses as small a share as a large one


def _plan(manifest: Manifest) -> str:
    """A model may move, or get another chat template, without a change in the large files."""
    layout = replace(manifest, model="", text=TextConfig()).to_json().decode()
    return digest(version("pinfer-tune"), layout, most_slab_values(manifest.packing))


def _file_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            crc = zlib.crc32(piece, crc)
    return crc


class UnfinishedStore:
    """`check_source` raises if the weights may have changed since their identity was taken."""

    def __init__(self, folder: Path, manifest: Manifest, check_source: Callable[[], None]) -> None:
        self.store_folder, self.norms = folder / STORE_INSIDE, folder / _NORMS
        self._folder, self._check_source = folder, check_source
        self._record_bytes = manifest.file_bytes[RECORDS]
        total_bytes = sum(manifest.file_bytes.values())
        self.journal = self._empty = Journal(manifest.model, _plan(manifest), total_bytes)
        # One lot is on its way to the disk while the next is written.
        self._save_every_bytes = min(SYNC_EVERY_BYTES // 2, max(total_bytes // _LEAST_SAVES, MIB))

    def _path(self, name: str) -> Path:
        return self.norms if name == _NORMS else self.store_folder / name

    def _sizes(self, journal: Journal) -> dict[str, int]:
        records = min(journal.written_bytes, self._record_bytes)
        return {
            RECORDS: records,
            TENSORS: journal.written_bytes - records,
            CHECKSUMS: table_bytes(journal.written_bytes),
            _NORMS: journal.norm_bytes,
        }

    def take_up(self) -> None:
        """Keeps what an earlier process saved of this very store, and frees the rest."""
        saved = read_journal(self._folder)
        if saved and saved.plan == self._empty.plan and self._cut_back(saved):
            self.journal = replace(saved, model=self._empty.model)
        else:
            self._clear()

    def verify(self, reporter: Reporter) -> None:
        """Starts again if what was kept is not as it was written."""
        if not (kept := self.journal).written_bytes:
            self._clear()
        elif self._is_sound(kept, reporter):
            reporter.note(f"Resuming packing at {kept.written_bytes / kept.total_bytes:.0%}.")
        else:
            reporter.note("Warning: the unfinished store is damaged, so packing starts again.")
            self._clear()

    def _clear(self) -> None:
        self.journal = self._empty
        (self._folder / JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(self.store_folder, ignore_errors=True)
        self.store_folder.mkdir()
        for name in self._sizes(self.journal):
            self._path(name).write_bytes(b"")

    def _cut_back(self, saved: Journal) -> bool:
        for name, size in self._sizes(saved).items():
            path = self._path(name)
            if not path.is_file() or path.stat().st_size < size:
                return False
            os.truncate(path, size)
        return True

    def _is_sound(self, saved: Journal, reporter: Reporter) -> bool:
        """A disk may have claimed to hold what a power cut then lost."""
        sizes, table, done = self._sizes(saved), self._path(CHECKSUMS), 0
        with reporter.task("Checking the unfinished store") as update, suppress(InputError):
            for name in (RECORDS, TENSORS):
                file = CheckedReader(self._path(name), table, table_bytes(done), None)
                for piece in file.pieces(sizes[name]):
                    done += len(piece)
                    update(done / saved.written_bytes)
        return done == saved.written_bytes and _file_crc(self.norms) == saved.norms_crc

    @contextmanager
    def appending(self) -> Iterator[None]:
        """All that was appended is on disk afterwards, even after an interruption."""
        with ExitStack() as stack:
            self._files = {
                name: stack.enter_context(self._path(name).open("ab", buffering=0))
                for name in self._sizes(self.journal)
            }
            self._saver = stack.enter_context(ThreadPoolExecutor(1, "saver"))
            self._saving: Future[None] = self._saver.submit(self._save, self.journal)
            self._saved_bytes = self.journal.written_bytes
            try:
                yield
            except BaseException:
                with suppress(OSError, InputError):  # the last journal then stands
                    self._start_saving().result()
                raise
            self._start_saving().result()

    def append(self, name: str, slab: Slab) -> None:
        before = self.journal
        joined = bytes.fromhex(before.tail) + slab.data
        data = memoryview(joined + bytes(-len(joined) % PAGE) if slab.ends_section else joined)
        pages = data[: len(data) - len(data) % PAGE]
        self._write(name, pages)
        self._write(CHECKSUMS, memoryview(page_checksums(pages)))
        self._write(_NORMS, memoryview(slab.down_norms))
        self.journal = replace(  # in one step, so that an interruption finds it consistent
            before,
            written_bytes=before.written_bytes + len(pages),
            tail=data[len(pages) :].hex(),
            slabs=before.slabs | {name: before.slabs.get(name, 0) + 1},
            tally=before.tally.plus(slab),
            norm_bytes=before.norm_bytes + len(slab.down_norms),
            norms_crc=zlib.crc32(slab.down_norms, before.norms_crc),
        )
        if self.journal.written_bytes - self._saved_bytes >= self._save_every_bytes:
            self._start_saving()

    def _write(self, name: str, data: memoryview) -> None:
        while data:
            data = data[os.write(self._files[name].fileno(), data) :]

    def _start_saving(self) -> Future[None]:
        """Nothing is saved after a failure: a second fsync can succeed although bytes were lost."""
        self._saving.result()
        self._saving = self._saver.submit(self._save, self.journal)
        self._saved_bytes = self.journal.written_bytes
        return self._saving

    def _save(self, journal: Journal) -> None:
        for file in self._files.values():
            os.fsync(file.fileno())
            lib.pt_os_drop_pages(file.fileno(), 0, 0)  # 0 bytes: to the end
        self._check_source()
        journal.write(self._folder)
