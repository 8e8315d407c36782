"""How fast this device reads its memory and its storage."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from pinfer_tune.engine.clusters import Clustering
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import SLOTS_FULL, Residency
from pinfer_tune.hooks.host import Selection
from pinfer_tune.measure.paired import rounds
from pinfer_tune.model.records import Layout
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.store.cluster_source import PackedSource
from pinfer_tune.store.direct import DirectReader, DrainingWriter
from pinfer_tune.system import native
from pinfer_tune.system.atomic import partial_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.native import PAGE, lib
from pinfer_tune.system.units import KIB, MIB

READ_SIZES = (4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, 1 * MIB)
DEPTHS = (1, 8, 32)

_STREAMS, _AHEAD_BYTES = (1, 2, 4, 8), (0, 1024)
_FILE_BYTES, _REQUEST_BYTES, _MAX_READS = 256 * MIB, 32 * MIB, 512
_STORAGE_S = 0.15  # for each size and depth


class MemoryProbe:
    """Sweeps a buffer, which should be far larger than the processor's cache."""

    def __init__(self, memory: Bytes, threads: int) -> None:
        self._memory, self._cpu = memory, native.cpu(threads)
        ways = [partial(self._sweep, *way) for way in product(_STREAMS, _AHEAD_BYTES)]
        speeds = np.median(list(rounds(ways, least=3, most=3)), axis=0)
        # Which is fastest differs between processors: streams for each thread, and prefetching.
        self.bytes_per_s = ways[int(speeds.argmax())]

    def _sweep(self, streams: int, ahead: int) -> float:
        mebibytes, started = len(self._memory) // MIB, time.perf_counter()
        lib.pt_sweep(self._cpu, native.pointer(self._memory), mebibytes, streams, ahead)
        return mebibytes * MIB / (time.perf_counter() - started)


def storage_bytes_per_s(
    file: DirectReader, read_bytes: int, depth: int, seconds: float = _STORAGE_S
) -> float:
    """Reads of whole pages at random places, through the engine's own reader and slots."""
    pages, places = read_bytes // PAGE, os.fstat(file.fd).st_size // read_bytes
    # One layer of one-page records, of which every second cluster is read, so that none merge.
    layout = Layout("f16", "neuron", "relu", False, PAGE // 4, 1, places * pages)
    count = max(min(_REQUEST_BYTES // read_bytes, _MAX_READS, places // 8), 1)
    params = Params(
        cluster_size=pages, cache_size=count * read_bytes, hot_neuron_threshold=0,
        prefetch_depth=0, io_depth=depth, threads=1, selector="dense",
    )  # fmt: skip
    nothing_pinned = (np.full(places, -1), np.full(1, -1))
    source = PackedSource([layout], file)
    residency = Residency(Clustering((layout,), pages), params, nothing_pinned, source)
    wanted, picker, elapsed_s = Selection(1, places, pages), random.Random(0), 0.0
    while elapsed_s < seconds:
        wanted.list_units(picker.sample(range(0, places, 2), count))
        started = time.perf_counter()
        residency.request(0, wanted.units)
        while lent := residency.next():
            if lent < SLOTS_FULL:
                raise residency.failure()
        elapsed_s += time.perf_counter() - started
    return residency.counters().read_bytes / elapsed_s


@dataclass(frozen=True)
class StorageSpeed:
    read_bytes: int
    depth: int
    bytes_per_s: float


@contextmanager
def scratch_file(root: Path) -> Iterator[DirectReader]:
    """Random bytes on the disk of `root`, which a file system cannot compress or share."""
    try:
        with partial_file(root) as file:
            file.truncate(_FILE_BYTES)  # the reader tries a direct read when it opens
            reader = DirectReader(Path(file.name))
            reader.path.unlink()  # so its space comes back however this process ends
            writer, generator = DrainingWriter(file), np.random.default_rng(0)
            for _ in range(_FILE_BYTES // MIB):
                writer.write(generator.bit_generator.random_raw(MIB // 8).tobytes())
            writer.drain()
        yield reader
    except OSError as error:
        raise InputError(f"cannot write a test file in {root}: {error.strerror}") from error


def storage_table(file: DirectReader) -> list[StorageSpeed]:
    return [
        StorageSpeed(size, depth, storage_bytes_per_s(file, size, depth))
        for size, depth in product(READ_SIZES, DEPTHS)
    ]
