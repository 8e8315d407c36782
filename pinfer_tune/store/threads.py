"""Runs the packer's jobs on every core that the memory budget has room for.

They are threads and not processes, each of which would cost an interpreter. The jobs spend their
time in NumPy and in C, without Python's lock.
"""

import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from pinfer_tune.model.checkpoint import Weights
from pinfer_tune.store.conversion import Job, Slab, most_slab_values
from pinfer_tune.store.layout import Packing
from pinfer_tune.system import worker
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.process import resident_bytes_of, rss_bytes

_JOBS_PER_THREAD = 2  # that may be ahead of the writer
_MOST_WHILE_DOWNLOADING = 8  # more would only wait, and crowd the scratch file
# For each weight of a slab's matrix: a job's temporaries, and its finished slabs.
_THREAD_BYTES_PER_VALUE = 48


def packing_threads(packing: Packing, weights: Weights, memory_bytes: int | None) -> int:
    """The budget covers the process that waits for this one too. There is always one thread."""
    if not getattr(weights, "thread_safe", False):
        return 1
    cores = usable_cores()
    if hasattr(weights, "scratch_bytes"):
        cores = min(cores, _MOST_WHILE_DOWNLOADING)
    if memory_bytes is None:
        return cores
    used_bytes = rss_bytes() + (resident_bytes_of(os.getppid()) if worker.is_worker else 0)
    norm_bytes = sum(4 * layout.neurons for layout in packing.layouts)
    thread_bytes = _THREAD_BYTES_PER_VALUE * most_slab_values(packing)
    return max(1, min(cores, (memory_bytes - used_bytes - norm_bytes) // thread_bytes))


def in_order(jobs: Iterable[Job], threads: int) -> Generator[Slab, None, None]:
    """Each job's slab. With one thread, that is the caller's."""
    if threads == 1:
        yield from (job() for job in jobs)
        return
    pool, running = ThreadPoolExecutor(threads, "packer"), deque[Future[Slab]]()
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) == _JOBS_PER_THREAD * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a job may be waiting for the network
