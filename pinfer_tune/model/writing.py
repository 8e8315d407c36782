"""Writes a store's files, and renames them into place when they are whole."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from pinfer_tune.errors import InputError
from pinfer_tune.model import catalog
from pinfer_tune.model.direct import DrainingWriter
from pinfer_tune.model.store import MANIFEST, TOKENIZER, Manifest, Store, store_name
from pinfer_tune.progress import Reporter, Update
from pinfer_tune.units import format_size

Contents = Mapping[str, Iterable[Iterable[bytes]]]  # each file's sections, which end on a page


def write_store(
    root: Path,
    manifest: Manifest,
    contents: Contents,
    tokenizer: Path | None,
    label: str,
    reporter: Reporter,
    finished: Callable[[], Manifest] | None = None,
) -> Store:
    """Leaves an existing store as it is. `finished` gives the manifest, after the contents."""
    folder = root / store_name(manifest.weights, manifest.quant, manifest.record, manifest.order)
    if folder.exists():
        return Store.open(folder)
    try:
        with catalog.staging(root) as partial:
            if not folder.exists():  # another process may have written it while we waited
                size = sum(manifest.file_bytes.values())
                _check_space(root, size)
                with reporter.task(label) as update:
                    _write(partial, contents, size, update)
                if tokenizer:
                    _write_small(partial / TOKENIZER, tokenizer.read_bytes())
                text = TypeAdapter(Manifest).dump_json(
                    finished() if finished else manifest, indent=1
                )
                _write_small(partial / MANIFEST, text)
                partial.rename(folder)
    except OSError as error:
        raise InputError(
            f"cannot write the store in {root}: {error.strerror}; choose another with --store-dir"
        ) from error
    return Store.open(folder)


def _check_space(root: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(root).free):
        raise InputError(
            f"not enough disk space in {root}: the store needs {format_size(needed)}, and "
            f"{format_size(free)} is free; make room, or choose another disk with --store-dir"
        )


def _write_small(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _write(folder: Path, contents: Contents, total_bytes: int, update: Update) -> None:
    written = 0
    for name, sections in contents.items():
        with (folder / name).open("wb") as file:
            writer = DrainingWriter(file)
            for section in sections:
                for slab in section:
                    writer.write(slab)
                    written += len(slab)
                    update(written / total_bytes)
                writer.end_page()
            writer.drain()
