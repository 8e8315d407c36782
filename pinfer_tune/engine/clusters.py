"""How a cluster size divides the store, and which clusters are hot."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.records import Layout
from pinfer_tune.store.neuron_order import Counts
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.units import round_up

Ints = NDArray[np.int64]

_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Clustering:
    """Clusters are numbered through the store. None spans two experts, so the last may be short."""

    layouts: tuple[Layout, ...]  # each layer's
    cluster_size: int

    def __post_init__(self) -> None:
        step = self.layouts[0].record_neurons  # the same in every layer
        if self.neurons % step:
            raise InputError(
                f"cluster_size must be a multiple of {step} with tile records, not "
                f"{self.cluster_size}; for any size, add --set record=neuron"
            )

    @property
    def layers(self) -> int:
        return len(self.layouts)

    @cached_property
    def neurons(self) -> int:
        """Of the largest cluster."""
        return min(self.cluster_size, max(layout.expert_neurons for layout in self.layouts))

    def starts(self, layer: int) -> Ints:
        """The first neuron of each cluster in one of the layer's experts."""
        return np.arange(0, self.layouts[layer].expert_neurons, self.neurons)

    def widths(self, layer: int) -> Ints:
        """The neurons of each of the layer's clusters."""
        layout = self.layouts[layer]
        return np.tile(np.diff(self.starts(layer), append=layout.expert_neurons), layout.experts)

    @cached_property
    def per_layer(self) -> list[int]:
        return [x.experts * math.ceil(x.expert_neurons / self.neurons) for x in self.layouts]

    @property
    def count(self) -> int:
        return sum(self.per_layer)

    def by_layer(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Cuts an array with a value for each cluster into views."""
        return np.split(values, np.cumsum(self.per_layer[:-1], dtype=int))

    @cached_property
    def sizes(self) -> Ints:
        """[count], in bytes."""
        layouts = enumerate(self.layouts)
        return np.concatenate(
            [self.widths(layer) // x.record_neurons * x.record_bytes for layer, x in layouts]
        )

    @cached_property
    def slot_bytes(self) -> int:
        """Room for the whole pages around any cluster."""
        layouts = set(self.layouts)
        sizes = [layout.bytes_of(min(self.neurons, layout.expert_neurons)) for layout in layouts]
        experts = [layout.bytes_of(layout.expert_neurons) for layout in layouts]
        return round_up(max(sizes) + PAGE - math.gcd(*sizes, *experts, PAGE), PAGE)

    def slots(self, cache_size: int, hot: int) -> int:
        """Cold clusters need one slot to pass through, however small the cache."""
        return min(max(cache_size // self.slot_bytes, 1), self.count - hot)


def _spread(clustering: Clustering) -> NDArray[np.float64]:
    """Sorted by these, any first so many clusters lie evenly over the layers.

    Reading the others then overlaps with computing all through a token.
    """
    shifts = np.arange(clustering.layers) * _GOLDEN_RATIO % 1
    counts = zip(clustering.per_layer, shifts, strict=True)
    return np.concatenate([(np.arange(count) + shift) / count for count, shift in counts])


class Ranking:
    """Clusters from the busiest down. A hot set is the first so many."""

    def __init__(self, clustering: Clustering, counts: Counts | None) -> None:
        if counts is None or not any(layer.any() for layer in counts):
            fired = clustering.sizes  # without a profile, all neurons count alike
        else:
            sums = (
                np.add.reduceat(of_layer, clustering.starts(layer), axis=1, dtype=np.int64).ravel()
                for layer, of_layer in enumerate(counts)
            )
            fired = np.concatenate([*sums])
        is_even = np.ptp(fired / clustering.sizes) == 0
        self.order: Ints = np.argsort(_spread(clustering) if is_even else -fired, kind="stable")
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
