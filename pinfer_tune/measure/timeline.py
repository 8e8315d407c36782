"""Where a token's time goes, from the spans that the native module records."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from pinfer_tune.engine.accelerator.activity import Overlap, Totals
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.native import ffi, lib

# In the order of pt_span_kind, each with the name of its amount.
_KINDS = {
    "attention": "tokens",
    "select": "tokens",
    "clusters": "clusters",
    "head": "tokens",
    "cache": "clusters",
    "wait for storage": "clusters",
    "read": "bytes",
    "prefetch": "bytes",
}
_COMPUTE = ("attention", "select", "clusters", "head")
_MAX_SPANS = 500_000
_DEVICE_THREAD = 1000  # past any reader's


@dataclass(frozen=True)
class TimeSplit:
    """Shares of the time. The first three add up to 1; only the native backend reports all."""

    compute: float | None  # with any wait for an accelerator
    storage_wait: float
    overhead: float | None  # the cache's bookkeeping, starting reads, and Python
    python: float | None  # the part of the overhead that is outside C


class Timeline:
    """Records for the length of a `with` block."""

    def __init__(self, engine: Engine, backend: str, *, keep_spans: bool = False) -> None:
        self._engine, self._all_in_c = engine, backend == "native"
        self._spans = np.zeros((_MAX_SPANS if keep_spans else 0, 5), np.uint64)
        self._tokens: list[tuple[int, int]] = []
        self._seconds: dict[str, float] = {}
        self._activity, self._totals = engine.ffn.activity, Totals()
        self._device_spans: list[Overlap] | None = [] if keep_spans else None

    def __enter__(self) -> Self:
        self._engine.counters()  # waits for the reads in flight
        lib.pt_timeline_start(ffi.cast("pt_span *", self._spans.ctypes.data), len(self._spans))
        if self._activity:
            self._activity.totals, self._activity.spans = self._totals, self._device_spans
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.counters()
        totals = ffi.new("uint64_t[]", lib.PT_SPAN_KINDS)
        self._spans = self._spans[: lib.pt_timeline_stop(totals)]
        self._seconds = {kind: ns / 1e9 for kind, ns in zip(_KINDS, totals, strict=True)}
        if self._activity:
            self._activity.totals, self._activity.spans = Totals(), None

    @property
    def accelerator_share(self) -> float | None:
        totals = self._totals
        return totals.device_neurons / max(totals.neurons, 1) if self._activity else None

    @contextmanager
    def token(self) -> Iterator[None]:
        start = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        yield
        self._tokens.append((start, time.clock_gettime_ns(time.CLOCK_MONOTONIC) - start))

    def split(self, elapsed_s: float) -> TimeSplit:
        shares = {kind: seconds / elapsed_s for kind, seconds in self._seconds.items()}
        compute, wait = sum(shares[kind] for kind in _COMPUTE), shares["wait for storage"]
        compute += self._totals.waited_ns / 1e9 / elapsed_s
        if not self._all_in_c:
            return TimeSplit(None, wait, None, None)
        return TimeSplit(compute, wait, 1 - compute - wait, 1 - compute - shares["cache"])

    def _events(self) -> Iterator[dict[str, Any]]:
        origin, kinds = self._tokens[0][0], list(_KINDS.items())

        def span(name: str, thread: int, start_ns: int, ns: int, **args: int) -> dict[str, Any]:
            times = {"ts": (start_ns - origin) / 1000, "dur": ns / 1000}
            event = {"name": name, "ph": "X", "pid": 1, "tid": thread + 1, **times}
            return event | {"args": args} if args else event

        names = {thread: f"reader {thread}" for thread in self._spans[:, 1].tolist()}
        names |= {_DEVICE_THREAD: self._activity.backend} if self._activity else {}
        for thread, name in (names | {0: "engine"}).items():
            named = {"tid": thread + 1, "args": {"name": name}}
            yield {"name": "thread_name", "ph": "M", "pid": 1, **named}
        for both in self._device_spans or ():
            (start, end), clusters = both.device_ns, both.device_clusters
            yield span("accelerator's share", _DEVICE_THREAD, start, end - start, clusters=clusters)
            yield span("CPU's share", 0, both.cpu_ns[0], both.cpu_ns[1] - both.cpu_ns[0])
        for index, times in enumerate(self._tokens):
            yield span("token", 0, *times, index=index)
        for kind, thread, start, duration, amount in self._spans.tolist():
            yield span(kinds[kind][0], thread, start, duration, **{kinds[kind][1]: amount})

    def write(self, path: Path) -> None:
        """In the Trace Event format, which Perfetto and Chrome open."""
        with atomic_file(path) as file:
            file.write(b'{"traceEvents": [')
            for index, event in enumerate(self._events()):
                file.write((b",\n" if index else b"\n") + json.dumps(event).encode())
            file.write(b"\n]}\n")
