"""A profile: how often each neuron fired, which units each token needed, and held-out text."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.archive import read_archive
from pinfer_tune.engine.clusters import Counts
from pinfer_tune.errors import InputError
from pinfer_tune.files import atomic_file
from pinfer_tune.model.store import Store

SCHEMA_VERSION = 1
TRACE_DEPTH = 3  # the trace has guesses for this many layers ahead


@dataclass(frozen=True)
class Trace:
    """What the selector chose for each calibration token."""

    width: int  # neurons in a unit
    spans: NDArray[np.int64]  # [tokens, layers, 1 + TRACE_DEPTH, (start, length)] into ids
    ids: NDArray[np.int32]

    def units(self, token: int, layer: int, ahead: int = 0) -> NDArray[np.int32]:
        """Those needed at `layer`, or guessed there for `ahead` layers on, likeliest first."""
        start, length = self.spans[token, layer, ahead]
        return self.ids[start : start + length]


@dataclass(frozen=True)
class Profile:
    """A NumPy archive, of which each method reads only its own part."""

    path: Path

    def write(self, weights: str, counts: Counts, trace: Trace, evaluation: list[int]) -> None:
        with atomic_file(self.path) as file:
            np.savez_compressed(
                file,
                schema_version=SCHEMA_VERSION,
                weights=weights,
                counts=counts,
                trace_width=trace.width,
                trace_spans=trace.spans,
                trace_ids=trace.ids,
                evaluation=np.array(evaluation, np.int32),
            )

    def _read(self, *names: str) -> Iterator[NDArray[Any]]:
        with read_archive(self.path, SCHEMA_VERSION, "profile") as archive:
            return iter([archive[name] for name in names])

    def counts(self, store: Store) -> Counts:
        """In the order of the store's records."""
        weights, counts = self._read("weights", "counts")
        model = store.architecture
        shape = (model.layers, model.experts, model.neurons)
        if weights.item() != store.manifest.weights or counts.shape != shape:
            raise InputError(f"the profile {self.path} was made for other weights")
        if (ids := store.neuron_order().ids) is None:
            return counts
        return np.take_along_axis(counts, ids.reshape(shape), axis=2)

    def trace(self) -> Trace:
        width, spans, ids = self._read("trace_width", "trace_spans", "trace_ids")
        return Trace(int(width), spans, ids)

    def evaluation(self) -> list[int]:
        """Tokens that had no part in the counts, for measuring speed and quality."""
        return [int(token) for token in next(self._read("evaluation"))]
