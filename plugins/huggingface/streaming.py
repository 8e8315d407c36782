"""A checkpoint on the hub whose weights are read by ranges, and never kept."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from pinfer_tune.plugins.huggingface.chunks import Chunks, RemoteTensor
from pinfer_tune.plugins.huggingface.listing import Listing
from pinfer_tune.plugins.huggingface.safetensors_file import parse_header, read_header
from pinfer_tune.plugins.huggingface.source import Source
from pinfer_tune.plugins.huggingface.transfer import missing_bytes, read_range
from pinfer_tune.plugins.huggingface.weights import (
    Matched,
    by_short_name,
    find_shards,
    identity_of,
    matched,
    note_own_head,
)

from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.tensor_files import StoredTensor
from pinfer_tune.model.weight_types import Blocks, Floats, Quant
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.memo import file_digest

_SHA256 = re.compile("[0-9a-f]{64}")
_HEADERS_AT_ONCE = 8


class StreamedCheckpoint:
    """Its identity needs no network. Shards that are on this machine are read where they lie."""

    thread_safe = True

    def __init__(
        self,
        source: Source,
        listing: Listing,
        shards: list[str],
        description: Description,
        scratch_folder: Path,
    ) -> None:
        self._source, self._listing, self._model = source, listing, description.architecture
        self._shards, self._scratch_folder = shards, scratch_folder
        self._absent = [name for name in shards if not (source.folder / name).is_file()]
        self._here = [source.folder / name for name in shards if name not in self._absent]
        self._states = [FileState.of(path) for path in self._here]
        self.download_folder = source.folder
        self.download_bytes = missing_bytes(listing, self._absent)

    @cached_property
    def identity(self) -> str:
        """The hub lists each shard's SHA-256, which is what a whole download's identity hashes."""
        contents = [
            self._listing.files[name].blob
            if name in self._absent
            else file_digest(self._source.folder / name)
            for name in self._shards
        ]
        return identity_of(self._source, self._model, contents)

    @property
    def scratch_bytes(self) -> int:
        return self._opened[0].scratch_bytes

    def check(self) -> None:
        note_own_head(self._source, self._model, self._opened[1])
        _ = self._tensors

    def file_states(self) -> list[FileState]:
        return list(self._states)

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, place = self._tensors[name]
        return place.read(tensor, rows, cols)

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor, place = self._tensors[name]
        return place.blocks(tensor, rows, cols, quant)

    @cached_property
    def _tensors(self) -> Matched:
        return matched(self._source, self._model, self._opened[1])

    @cached_property
    def _opened(self) -> tuple[Chunks, dict[str, StoredTensor]]:
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            listed = [one for header in pool.map(self._header, self._absent) for one in header]
        largest = max(listed, key=lambda one: one.size_bytes, default=None)
        item_bytes = largest.size_bytes // max(math.prod(largest.shape), 1) if largest else 0
        neurons = max(ffn.neurons for ffn in self._model.ffns)
        matrix_bytes = self._model.hidden * neurons * max(item_bytes, 2)
        chunks = Chunks(self._listing, listed, matrix_bytes, self._scratch_folder)
        remote = [RemoteTensor(**vars(one), chunks=chunks, listed=one) for one in listed]
        local = [one for path in self._here for one in read_header(path).values()]
        return chunks, by_short_name(self._source, [*local, *remote])

    def _header(self, shard: str) -> list[StoredTensor]:
        file_bytes = self._listing.files[shard].size_bytes

        def read(start: int, size: int) -> bytes:
            stop = min(start + size, file_bytes)
            return b"".join(read_range(self._listing, shard, start, stop, exact=True))

        return list(parse_header(self._source.folder / shard, file_bytes, read).values())


def streamed(description: Description, scratch_folder: Path) -> StreamedCheckpoint | None:
    """None unless shards are missing, and the hub lists each as safetensors with its SHA-256."""
    source = Source(description.name)
    shards = find_shards(source)
    absent = [name for name in shards if not (source.folder / name).is_file()]
    if not (absent and all(name.endswith(".safetensors") for name in shards)):
        return None
    if not (listing := source.listing()):
        return None
    listed = (listing.files.get(name) for name in absent)
    if not all(file and _SHA256.fullmatch(file.blob) for file in listed):
        return None
    return StreamedCheckpoint(source, listing, shards, description, scratch_folder)
