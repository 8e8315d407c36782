"""Collects a step's stages until the host needs a result, and replays runs that come again."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from pinfer_tune.backends.gpu.device import Stream

_KEPT_SHAPES = 8  # of steps

_Run = tuple[tuple[Any, ...], ...]  # each stage's function, and then its arguments


def _launch(run: _Run) -> None:
    for function, *arguments in run:
        function(*arguments)


class Graphs:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._queued = stream, list[tuple[Any, ...]]()
        self._by_shape: dict[Hashable, dict[_Run, Callable[[], None] | None]] = {}
        self._graphs: dict[_Run, Callable[[], None] | None] | None = None

    def begin(self, shape: Hashable | None) -> None:
        """Steps of one shape make the same launches for a stage. None is for one that is rare."""
        self._queued.clear()
        self._graphs = None
        if shape is not None:
            self._graphs = self._by_shape[shape] = self._by_shape.pop(shape, {})
            if len(self._by_shape) > _KEPT_SHAPES:
                del self._by_shape[next(iter(self._by_shape))]

    def add(self, function: Callable[..., None], *arguments: Hashable) -> None:
        self._queued.append((function, *arguments))

    def flush(self) -> None:
        """A run is recorded the second time, by when its kernels are loaded."""
        run, graphs = tuple(self._queued), self._graphs
        self._queued.clear()
        if not run:
            return
        if graphs is None:
            _launch(run)
        elif graph := graphs.get(run):
            graph()
        elif run in graphs:
            graphs[run] = graph = partial(_launch, run)
            with suppress(MemoryError):  # a graph takes device memory too
                graphs[run] = graph = self._stream.record(graph)
            graph()
        else:
            _launch(run)
            graphs[run] = None
