"""A GGUF on the hub: its headers, read by ranges, and its download."""

import io
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from pinfer_tune.plugins.gguf.downloaded import pinned_name
from pinfer_tune.plugins.gguf.header import Gguf, read_parts
from pinfer_tune.plugins.gguf.hub_config import listed_config
from pinfer_tune.plugins.gguf.tags import parts_of
from pinfer_tune.plugins.gguf.tensor import GgufTensor
from pinfer_tune.plugins.huggingface.cache import note_main
from pinfer_tune.plugins.huggingface.listing import Listing, known_commits, listing_at
from pinfer_tune.plugins.huggingface.names import HubName
from pinfer_tune.plugins.huggingface.transfer import download, read_range

from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import KIB, MIB

# A header's length is not stated. Most parts have a short one, and a vocabulary takes megabytes.
_FIRST_BYTES, _MOST_BYTES = 32 * KIB, 4 * MIB


class _RemoteFile(io.RawIOBase):
    """Is read in order, and fetches twice as much each time that it runs out."""

    def __init__(self, listing: Listing, path: str) -> None:
        self._listing, self._path = listing, path
        self._fetched_bytes, self._unread = 0, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._unread.readinto(buffer):
            return count
        start = self._fetched_bytes
        stop = start + min(start + _FIRST_BYTES, _MOST_BYTES)
        self._fetched_bytes = stop = min(stop, self._listing.files[self._path].size_bytes)
        self._unread = io.BytesIO(b"".join(read_range(self._listing, self._path, start, stop)))
        return self._unread.readinto(buffer)


@dataclass(frozen=True, kw_only=True)
class _RemoteTensor(GgufTensor):
    """A description needs the values of a few small tensors, such as RoPE's factors."""

    listing: Listing

    def read(self, rows: range, cols: range) -> Floats:
        path = self.path.relative_to(self.listing.snapshot).as_posix()
        row_bytes = self.shape[-1] // self.block_cols * self.block_bytes
        start, stop = (self.offset + row * row_bytes for row in (rows.start, rows.stop))
        data = np.frombuffer(b"".join(read_range(self.listing, path, start, stop)), np.uint8)
        return gguf.dequantize(data.reshape(len(rows), -1), self.kind)[:, cols.start : cols.stop]


class RemoteGguf:
    def __init__(self, model: str) -> None:
        pinned = pinned_name(model)
        assert pinned
        assert pinned.revision
        assert pinned.tag
        self._listing = listing_at(pinned.repository, pinned.revision)
        self._parts = parts_of(pinned.tag)
        if lacking := [part for part in self._parts if part not in self._listing.files]:
            raise InputError(f"{replace(pinned, tag=None)} has no {lacking[0]}")

    def _open(self, path: Path) -> tuple[BinaryIO, int]:
        name = path.relative_to(self._listing.snapshot).as_posix()
        file = io.BufferedReader(_RemoteFile(self._listing, name))
        return cast(BinaryIO, file), self._listing.files[name].size_bytes

    def _remote(self, tensor: GgufTensor) -> GgufTensor:
        values = {field.name: getattr(tensor, field.name) for field in fields(tensor)}
        return _RemoteTensor(**values, listing=self._listing)

    def headers(self) -> Gguf:
        """Its paths are those that the files will have."""
        download(self._listing, listed_config(self._listing, self._parts[0]))
        file = read_parts(self._listing.snapshot / self._parts[0], self._open)
        return replace(file, tensors={name: self._remote(t) for name, t in file.tensors.items()})

    def download(self) -> Path:
        download(self._listing, listed_config(self._listing, self._parts[0]))
        download(self._listing, self._parts)
        if self._listing.commit in known_commits(HubName(self._listing.repository)):
            note_main(self._listing.repository, self._listing.commit)
        return self._listing.snapshot / self._parts[0]
