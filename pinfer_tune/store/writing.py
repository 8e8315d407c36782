"""Writes a store's files, and renames them into place when they are whole."""

import errno
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.spec import COMPUTED_FIELDS
from pinfer_tune.store import catalog
from pinfer_tune.store.checksums import page_checksums
from pinfer_tune.store.direct import DrainingWriter
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.store import (
    CHECKSUMS,
    MANIFEST,
    SCHEMA_VERSION,
    TOKENIZER,
    Integrity,
    Manifest,
    Store,
    sha256,
    store_name,
)
from pinfer_tune.system.atomic import atomic_file, copy_file
from pinfer_tune.system.errors import DamagedStoreError, InputError
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.progress import Reporter, Update
from pinfer_tune.system.units import format_size

Contents = Mapping[str, Iterable[Iterable[bytes]]]  # each file's sections, which end on a page


def as_stored(folder: Path, packing: Packing) -> Packing:
    """A store with widened types keeps them, since configs were tuned on it, and may be running."""
    with suppress(DamagedStoreError):
        if Manifest.read(folder).own_quants == packing.widened.own_quants:
            return packing.widened
    return packing


def packed_as(manifest: Manifest, packing: Packing) -> bool:
    """Whether a store has this architecture and these tensor types."""
    stored = manifest.packing
    if replace(packing, model=stored.model) != stored:
        return False
    layers = list(packing.model.layers)
    mixers = zip(stored.model.mixers, packing.model.mixers, strict=False)
    for index, (old, new) in enumerate(mixers):
        for name in COMPUTED_FIELDS:
            before, now = getattr(old, name, ()), getattr(new, name, ())
            if 0 < len(before) == len(now) and np.allclose(before, now, rtol=1e-6, atol=0):
                kept: dict[str, Any] = {name: before}
                new = replace(new, **kept)
        layers[index] = replace(layers[index], mixer=new)
    return stored.model == replace(packing.model, layers=tuple(layers))


def has_text_of(store: Store, description: Description) -> bool:
    same_tokenizer = sha256(store.tokenizer) == sha256(description.tokenizer)
    return same_tokenizer and store.manifest.text == description.text


@contextmanager
def writing_in(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "make room and run this again, or choose" if is_full else "choose"
        raise InputError(
            f"cannot write the store in {root}: {error.strerror}; {advice} another with --store-dir"
        ) from error


def matching_store(folder: Path, packing: Packing) -> Store | None:
    with suppress(DamagedStoreError):
        if packed_as((found := Store.open(folder)).manifest, packing):
            return found
    return None


def write_store(
    root: Path,
    manifest: Manifest,
    contents: Contents,
    tokenizer: Path | None,
    label: str,
    reporter: Reporter,
) -> Store:
    """Replaces any store of the same name that is packed differently, once the new one is whole."""
    folder = root / store_name(manifest.weights, manifest.quant, manifest.record, manifest.order)
    with writing_in(root), catalog.staging(root) as partial:
        if found := matching_store(folder, manifest.packing):  # written while we waited
            return found
        size = sum(manifest.file_bytes.values())
        check_space(root, size + manifest.checksum_bytes)
        with reporter.task(label) as update:
            _write(partial, contents, size, update)
        write_small_files(partial, manifest, tokenizer)
        catalog.install(partial, folder)
    return Store.open(folder)


def check_space(root: Path, needed: int, besides: str = "") -> None:
    """`besides` names the store, if `needed` leaves out a part of it that is already written."""
    if needed <= (free := shutil.disk_usage(root).free):
        return
    unfinished = {one.store: one for one in catalog.unfinished(root)}
    more = " more" if (own := unfinished.pop(besides, None)) and own.share_done else ""
    others = sum(one.size_bytes for one in unfinished.values())
    listed = f" (`pinfer-tune cache` lists {format_size(others)} of unfinished stores)"
    hint = listed if others else ""
    raise InputError(
        f"not enough disk space in {root}: the store needs {format_size(needed)}{more}, and "
        f"{format_size(free)} is free; make room{hint}, or choose another disk with --store-dir"
    )


def write_small_files(
    folder: Path, manifest: Manifest, tokenizer: Path | None, *, from_model: bool = True
) -> None:
    """The manifest comes last. Until then a new tokenizer counts as damage, and is not used."""
    copy = folder / TOKENIZER
    if tokenizer and tokenizer != copy:
        copy_file(tokenizer, copy)
    integrity = Integrity(sha256(tokenizer), from_model)
    with atomic_file(folder / MANIFEST) as file:
        file.write(replace(manifest, schema_version=SCHEMA_VERSION, integrity=integrity).to_json())


def _write(folder: Path, contents: Contents, total_bytes: int, update: Update) -> None:
    written = 0
    with (folder / CHECKSUMS).open("wb") as table:
        for name, sections in contents.items():
            with (folder / name).open("wb") as file:
                writer = DrainingWriter(file)
                for slab in chain.from_iterable(map(in_whole_pages, sections)):
                    writer.write(slab)
                    table.write(page_checksums(slab))
                    written += len(slab)
                    update(written / total_bytes)
                writer.drain()
        DrainingWriter(table).drain()


def in_whole_pages(section: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut at the ends of pages, and padded with zeros."""
    rest = b""
    for slab in section:
        rest += slab
        whole = len(rest) - len(rest) % PAGE
        yield rest[:whole]
        rest = rest[whole:]
    yield rest + bytes(-len(rest) % PAGE)
