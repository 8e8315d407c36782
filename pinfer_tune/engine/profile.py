"""A profile: how often each neuron fired, held-out text, and the units that its tokens need."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.trace import Trace
from pinfer_tune.store.neuron_order import Counts, by_layer
from pinfer_tune.store.store import Store
from pinfer_tune.system.archive import read_archive
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError

SCHEMA_VERSION = 2  # for layers that differ in shape, whose counts are one flat array
TRACE_TOKENS = 256
REPLAYED_TOKENS = 72  # of those, to model decoding
NO_COUNTS: Counts = [np.zeros(0, np.uint32)]


def halves(evaluation: list[int]) -> tuple[list[int], list[int]]:
    """The held-out tokens that confirm a choice, and those that help to make it."""
    return evaluation[: len(evaluation) // 2], evaluation[len(evaluation) // 2 :]


@dataclass(frozen=True)
class Profile:
    """A NumPy archive, of which each method reads only its own part."""

    path: Path

    def write(self, weights: str, counts: Counts, trace: Trace, evaluation: list[int]) -> None:
        alike = counts[0].ndim == 2 and len({layer.shape for layer in counts}) == 1
        with atomic_file(self.path) as file:
            np.savez_compressed(
                file,
                schema_version=1 if alike else SCHEMA_VERSION,
                weights=weights,
                counts=np.stack(counts) if alike else np.concatenate(counts, axis=None),
                trace_width=trace.width,
                trace_spans=trace.spans,
                trace_ids=trace.ids,
                evaluation=np.array(evaluation, np.int32),
            )

    def copy_with_text_of(self, other: "Profile", path: Path, weights: str | None = None) -> None:
        """Copies the counts, with the held-out tokens and the trace of another profile."""
        (counts,) = self._read("counts")
        width, spans, ids = other._read("trace_width", "trace_spans", "trace_ids")
        trace = Trace(int(width), spans, ids)
        layers = list(counts) if counts.ndim == 3 else [counts]
        Profile(path).write(weights or self.weights(), layers, trace, other.evaluation())

    def _read(self, *names: str) -> Iterator[NDArray[Any]]:
        with read_archive(self.path, SCHEMA_VERSION, "profile") as archive:
            return iter([archive[name] for name in names])

    def has_counts(self) -> bool:
        """False for a model that was not profiled, whose file is only for the held-out tokens."""
        return bool(next(self._read("counts")).size)

    def weights(self) -> str:
        return str(next(self._read("weights")).item())

    def original_counts(self, store: Store) -> Counts:
        """By the neurons' original ids. They are all 0 in a profile without counts."""
        weights, counts = self._read("weights", "counts")
        shapes = [(ffn.experts, ffn.neurons) for ffn in store.architecture.ffns]
        if not counts.size:
            counts = np.zeros(sum(map(math.prod, shapes)), np.uint32)
        if weights.item() != store.manifest.weights or counts.size != sum(map(math.prod, shapes)):
            raise InputError(f"the profile {self.path} was made for other weights")
        return by_layer(counts, shapes)

    def counts(self, store: Store) -> Counts:
        """In the order of the store's records."""
        counts, order = self.original_counts(store), store.neuron_order()
        if not order.ids:
            return counts
        return [np.take_along_axis(*pair, axis=1) for pair in zip(counts, order.ids, strict=True)]

    def trace(self, store: Store) -> Trace:
        """With neurons in the order of the store's records."""
        width, spans, ids = self._read("trace_width", "trace_spans", "trace_ids")
        trace = Trace(int(width), np.ascontiguousarray(spans), ids)
        if not trace.fits(store.packing.layouts):
            raise InputError(f"the profile {self.path} is damaged; delete it and tune again")
        return trace.first(TRACE_TOKENS).arranged(store.neuron_order())

    def evaluation(self) -> list[int]:
        """Tokens that had no part in the counts, for measuring speed and quality."""
        return [int(token) for token in next(self._read("evaluation"))]
