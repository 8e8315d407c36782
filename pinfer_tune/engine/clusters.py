"""How a cluster size divides the store, and which clusters are hot."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.records import Layout
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.units import round_up

Counts = NDArray[np.uint32]  # [layers, experts, neurons]: how often each neuron fired
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Clustering:
    """Clusters are numbered through the store. None spans two experts, so the last may be short."""

    layouts: tuple[Layout, ...]  # each layer's; they differ in their types alone
    cluster_size: int

    def __post_init__(self) -> None:
        step = self.layout.record_neurons
        if self.neurons % step:
            raise InputError(
                f"cluster_size must be a multiple of {step} with tile records, not "
                f"{self.cluster_size}; for any size, add --set record=neuron"
            )

    @property
    def layout(self) -> Layout:
        return self.layouts[0]

    @property
    def layers(self) -> int:
        return len(self.layouts)

    @cached_property
    def layer_offsets(self) -> Ints:
        """[layers + 1], in the file."""
        return np.cumsum([0, *(layout.layer_bytes for layout in self.layouts)], dtype=np.int64)

    @property
    def neurons(self) -> int:
        return min(self.cluster_size, self.layout.expert_neurons)

    @property
    def starts(self) -> Ints:
        """The first neuron of each cluster in an expert."""
        return np.arange(0, self.layout.expert_neurons, self.neurons)

    @property
    def per_layer(self) -> int:
        return self.layout.experts * math.ceil(self.layout.expert_neurons / self.neurons)

    @property
    def count(self) -> int:
        return self.layers * self.per_layer

    @property
    def widths(self) -> Ints:
        """[per_layer]: each cluster's neurons."""
        widths = np.diff(self.starts, append=self.layout.expert_neurons)
        return np.tile(widths, self.layout.experts)

    @cached_property
    def sizes(self) -> Ints:
        """[count], in bytes."""
        records = self.widths // self.layout.record_neurons
        return np.outer([layout.record_bytes for layout in self.layouts], records).ravel()

    @cached_property
    def slot_bytes(self) -> int:
        """Room for the whole pages around any cluster."""
        layouts = set(self.layouts)
        sizes = [layout.bytes_of(self.neurons) for layout in layouts]
        experts = [layout.bytes_of(layout.expert_neurons) for layout in layouts]
        return round_up(max(sizes) + PAGE - math.gcd(*sizes, *experts, PAGE), PAGE)

    def slots(self, cache_size: int, hot: int) -> int:
        """Cold clusters need one slot to pass through, however small the cache."""
        return min(max(cache_size // self.slot_bytes, 1), self.count - hot)


class Ranking:
    """Clusters from the busiest down. A hot set is the first so many."""

    def __init__(self, clustering: Clustering, counts: Counts | None) -> None:
        if counts is None or not counts.any():
            fired = clustering.sizes  # without a profile, all neurons count alike
        else:
            fired = np.add.reduceat(counts, clustering.starts, axis=2, dtype=np.int64).ravel()
        self.order: Ints = np.argsort(-fired, kind="stable")
        # Both are indexed by the number of hot clusters, from 0.
        self.coverage = np.concatenate([[0], np.cumsum(fired[self.order])]) / fired.sum()
        self.hot_bytes: Ints = np.concatenate([[0], np.cumsum(clustering.sizes[self.order])])

    def hot(self, threshold: float) -> int:
        """The fewest clusters that cover the threshold. 1 takes even those that never fired."""
        return len(self.order) if threshold >= 1 else int(np.searchsorted(self.coverage, threshold))

    def threshold(self, hot: int) -> float:
        """The highest threshold, to four decimals, that pins no more than `hot` clusters."""
        if hot >= len(self.order):
            return 1.0
        steps = min(math.floor(self.coverage[hot] * 10_000), 9_999)
        return (steps if steps / 10_000 <= self.coverage[hot] else steps - 1) / 10_000
