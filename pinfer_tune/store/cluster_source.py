"""Where the records come from: a packed store's file, or the model's own files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.blocks import block_form
from pinfer_tune.model.file_matrix import FileMatrix
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.store.direct import DirectReader
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.model_files import ModelFile, failure_of
from pinfer_tune.system import native
from pinfer_tune.system.errors import DamagedStoreError, RunError
from pinfer_tune.system.native import PAGE, ffi, lib, pointer
from pinfer_tune.system.units import KIB, MIB, round_up

Ints = NDArray[np.int64]

_WINDOW_BYTES = 2 * MIB  # the buffer that packed records pass through
_MIN_READ_BYTES = 128 * KIB  # covers small neighbours, which would cost a read each
_LOADING_THREADS = 4
_HUGE_PAGE, _SMALL_STAGING_BYTES = 2 * MIB, 256 * KIB


class ClusterSource(Protocol):
    layers: Any  # a pt_stored_layer for each
    direct: bool  # whether its reads bypass the page cache

    def gather(self, layer: int, first_neurons: Ints, neurons: Ints) -> Bytes:
        """The records of some clusters, one after the other. They are in ascending order."""

    def reader_config(self, io_depth: int) -> tuple[dict[str, Any], object]:
        """Its fields of a pt_residency_config, and what they point into."""

    def failure(self, error_number: int) -> RunError: ...

    def recover(self, damage: DamagedStoreError) -> None:
        """Returns once a failed read can be made again, or raises."""

    def check(self) -> None:
        """Raises unless all that was read until now can be trusted."""


def stored_layers(layouts: Sequence[Layout]) -> Any:
    layers, offset = ffi.new("pt_stored_layer[]", len(layouts)), 0
    for layer, layout in zip(layers, layouts, strict=True):
        layer.offset, offset = offset, offset + layout.layer_bytes
        layer.experts, layer.expert_neurons = layout.experts, layout.expert_neurons
        layer.record_neurons, layer.record_bytes = layout.record_neurons, layout.record_bytes
    return layers


def _all_staging_bytes(packing: Packing, threads: int) -> int:
    """Whole huge pages, unless reads are small: a read into scattered pages is far slower."""
    size = threads * packing.staging_bytes
    return size if packing.staging_bytes < _SMALL_STAGING_BYTES else round_up(size, _HUGE_PAGE)


def buffer_bytes(packing: Packing, io_depth: int) -> int:
    """What a source takes beside the records: while it loads, and for the cache's reads."""
    if not packing.in_place:
        return _WINDOW_BYTES
    return _WINDOW_BYTES + _all_staging_bytes(packing, max(io_depth, _LOADING_THREADS))


class PackedSource:
    def __init__(self, layouts: Sequence[Layout], file: DirectReader) -> None:
        self._layouts, self._file = layouts, file
        self.layers, self.direct = stored_layers(layouts), file.direct

    def gather(self, layer: int, first_neurons: Ints, neurons: Ints) -> Bytes:
        layout, start = self._layouts[layer], self.layers[layer].offset
        offsets = start + first_neurons // layout.record_neurons * layout.record_bytes
        ends = offsets + neurons // layout.record_neurons * layout.record_bytes
        gathered, filled = native.allocate(np.uint8, int((ends - offsets).sum())), 0
        pages = native.allocate(np.uint8, _WINDOW_BYTES)
        apart, limit = offsets[1:] != ends[:-1], start + layout.layer_bytes
        runs = zip(offsets[np.r_[True, apart]], ends[np.r_[apart, True]], strict=True)
        window, window_start = pages[:0], 0
        for at, end in ((int(first), int(last)) for first, last in runs):
            while at < end:
                if at >= window_start + len(window):
                    size = min(max(end - at, _MIN_READ_BYTES), len(pages) - 2 * PAGE, limit - at)
                    window, window_start = self._file.read(at, size, pages), at
                part = window[at - window_start : end - window_start]
                gathered[filled : filled + len(part)] = part
                at, filled = at + len(part), filled + len(part)
        return gathered

    def reader_config(self, io_depth: int) -> tuple[dict[str, Any], object]:
        return {"fd": self._file.fd, "direct": self.direct, "checksums": self._file.checksums}, self

    def failure(self, error_number: int) -> RunError:
        return self._file.failure(error_number)

    def recover(self, damage: DamagedStoreError) -> None:
        self._file.recover(damage)

    def check(self) -> None:
        """Each read is checked against its checksums instead."""


class InPlaceSource:
    """csrc/io/in_place.c makes the very records that packing would have written."""

    def __init__(
        self, packing: Packing, files: Sequence[ModelFile], matrices: dict[str, FileMatrix]
    ) -> None:
        self._packing, self._files = packing, files
        self.layers = stored_layers(packing.layouts)
        self.direct = all(file.direct for file in files)
        for index, layout in enumerate(packing.layouts):
            layer, shapes = self.layers[index], packing.expert_shapes(index)
            layer.matrix_count = len(shapes)
            parts = zip(
                shapes.items(), layout.quants, accumulate((0, *layout.part_bytes)), strict=False
            )
            for number, ((part, (rows, _)), quant, record_offset) in enumerate(parts):
                matrix = matrices[f"{index}.{part}"]
                layer.matrices[number] = {
                    "fd": files[matrix.file].fd,
                    "direct": files[matrix.file].direct,
                    "offset": matrix.offset,
                    "expert_stride": matrix.expert_stride,
                    "rows": rows,
                    "row_bytes": matrix.row_bytes,
                    "form": block_form(quant),
                    "record_offset": record_offset,
                }

    def _joined(self, layer: int, first_neurons: Ints, neurons: Ints) -> list[tuple[int, int]]:
        """Neighbours in one expert become one, since each part of it reads all of its down."""
        ends, width = first_neurons + neurons, self._packing.layouts[layer].expert_neurons
        apart = (first_neurons[1:] != ends[:-1]) | (first_neurons[1:] % width == 0)
        firsts, ends = first_neurons[np.r_[True, apart]], ends[np.r_[apart, True]]
        return list(zip(firsts.tolist(), (ends - firsts).tolist(), strict=True))

    def gather(self, layer: int, first_neurons: Ints, neurons: Ints) -> Bytes:
        layout, runs = self._packing.layouts[layer], self._joined(layer, first_neurons, neurons)
        starts = [0, *accumulate(layout.bytes_of(count) for _, count in runs)]
        gathered = native.allocate(np.uint8, starts[-1])

        def load_share(thread: int) -> None:
            staging = native.allocate(np.uint8, self._packing.staging_bytes)
            for run in range(thread, len(runs), _LOADING_THREADS):
                memories = pointer(staging), pointer(gathered[starts[run] :])
                if error := lib.pt_in_place_read(self.layers + layer, *runs[run], *memories):
                    raise self.failure(error)

        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            list(pool.map(load_share, range(min(_LOADING_THREADS, len(runs)))))
        self.check()
        return gathered

    def reader_config(self, io_depth: int) -> tuple[dict[str, Any], object]:
        size = self._packing.staging_bytes
        staging = native.allocate(np.uint8, _all_staging_bytes(self._packing, io_depth))
        fields = {"fd": self._files[0].fd, "staging": pointer(staging), "staging_bytes": size}
        return fields, (self, staging)

    def failure(self, error_number: int) -> RunError:
        return failure_of(self._files, error_number)

    def recover(self, damage: DamagedStoreError) -> None:
        raise damage

    def check(self) -> None:
        for file in self._files:
            file.check()
