"""Collects a step's stages until the host needs a result, and replays runs that come again."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from pinfer_tune.backends.gpu.device import Stream

_KEPT_SHAPES = 8  # of steps

_Run = tuple[tuple[Any, ...], ...]  # each stage's function, and then its arguments
_Recorded = dict[_Run, Callable[[], None] | None]


def _launch(run: _Run) -> None:
    for function, *arguments in run:
        function(*arguments)


def _recent(by_key: dict[Hashable, _Recorded], key: Hashable) -> _Recorded:
    by_key[key] = found = by_key.pop(key, {})
    if len(by_key) > _KEPT_SHAPES:
        del by_key[next(iter(by_key))]
    return found


class Graphs:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._queued = stream, list[tuple[Any, ...]]()
        self._by_shape, self._by_states = dict[Hashable, _Recorded](), dict[Hashable, _Recorded]()
        self._graphs: tuple[_Recorded, _Recorded] | None = None
        self._uses_states = False

    def begin(self, shape: Hashable | None, states: Hashable) -> None:
        """Steps of one shape make the same launches for a stage. None is for one that is rare."""
        self._queued.clear()
        self._graphs, self._uses_states = None, False
        if shape is not None:
            self._graphs = _recent(self._by_shape, shape), _recent(self._by_states, (shape, states))

    def add(self, *stage: Any, uses_states: bool = False) -> None:
        """A function and its arguments."""
        self._queued.append(stage)
        self._uses_states |= uses_states

    def flush(self) -> None:
        """A run is recorded once its shape has made it before, by when its kernels are loaded."""
        run, uses_states = tuple(self._queued), self._uses_states
        self._queued.clear()
        self._uses_states = False
        if not (run and self._graphs):
            _launch(run)
            return
        of_shape, graphs = self._graphs[0], self._graphs[uses_states]
        if graph := graphs.get(run):
            graph()
        elif run in of_shape:
            graphs[run] = graph = partial(_launch, run)
            with suppress(MemoryError):  # a graph takes device memory too
                graphs[run] = graph = self._stream.record(graph)
            graph()
        else:
            _launch(run)
            of_shape[run] = None
