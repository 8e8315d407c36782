"""Which clusters lie in the device's slots: a hot set, and a cache of those used most of late.

A copy costs about as much as computing a cluster on the CPU. So a cluster must be clearly busier
than the one that it would replace, and decoding replaces only a few at a time.
"""

import math
from collections.abc import Collection

import numpy as np

from pinfer_tune.engine.clusters import Clustering, Ints

_HALF_LIFE = 64  # tokens
_MARGIN = 1.25
_LARGEST_WEIGHT = 1e100
_FREE = -1


class DeviceCache:
    """Slots below `first_slot` are not its own. Clusters count within their layer."""

    def __init__(
        self, clustering: Clustering, first_slot: int, cpu_layers: Collection[int]
    ) -> None:
        self._starts: list[int] = np.cumsum([0, *clustering.per_layer]).tolist()
        self._layer_of = np.arange(clustering.layers).repeat(clustering.per_layer)
        self._all_slots = np.full(clustering.count, -1)
        self._all_scores = np.zeros(clustering.count)
        self.slots = clustering.by_layer(self._all_slots)  # -1 for a miss
        self._scores = clustering.by_layer(self._all_scores)
        self._cpu_clusters = sum(clustering.per_layer[layer] for layer in cpu_layers)
        self._first_slot = first_slot
        self._owners = np.zeros(0, np.int64)  # of each of its slots
        self._arriving: dict[int, int] = {}  # slots, by the clusters that are being copied there
        self._victims: list[int] | None = None  # its slots, the next to go last
        self._clock = self._weight = 1.0  # a use counts for ever more, in place of a decay
        self.changed = set(range(clustering.layers))  # the device has yet to hear of their slots
        self.whole = [False] * clustering.layers  # whether a layer can never miss

    def pin(self, layer: int, clusters: Ints, slots: Ints) -> None:
        self.slots[layer][clusters] = slots

    def resize(self, kept: int, count: int) -> None:
        """The device now has `count` slots, of which the first `kept` still hold what they did."""
        self._publish()
        self._all_slots[self._all_slots >= kept] = -1
        owners = np.full(max(count - self._first_slot, 0), _FREE)
        same = max(kept - self._first_slot, 0)
        owners[:same], self._owners = self._owners[:same], owners
        self.changed.update(range(len(self.slots)))
        self._find_whole_layers()

    def _has_all(self) -> bool:
        return int(np.count_nonzero(self._all_slots < 0)) <= self._cpu_clusters

    def _find_whole_layers(self) -> None:
        limit = math.inf if self._has_all() else self._first_slot
        self.whole = [bool(slots.min() >= 0 and slots.max() < limit) for slots in self.slots]

    def _publish(self) -> None:
        for cluster, slot in self._arriving.items():
            self._all_slots[cluster] = slot
            self.changed.add(int(self._layer_of[cluster]))
        self._arriving.clear()

    def begin(self, tokens: int) -> None:
        """Starts a step, once all copies are done. Only from now on do their clusters hit."""
        arrived = len(self._arriving)
        self._publish()
        if arrived and self._has_all():
            self._find_whole_layers()
        self._victims, earlier = None, self._clock
        self._clock *= 2 ** min(tokens / _HALF_LIFE, 4)
        self._weight = (self._clock - earlier) / tokens
        if self._clock > _LARGEST_WEIGHT:
            self._all_scores /= self._clock
            self._weight, self._clock = self._weight / self._clock, 1.0

    def use(self, layer: int, clusters: Ints, uses: Ints | int) -> None:
        self._scores[layer][clusters] += self._weight * uses

    def _rank_victims(self, before_layer: int) -> list[int]:
        owners = self._owners
        scores = np.where(owners == _FREE, -1, self._all_scores[owners])
        (slots,) = np.nonzero(owners < self._starts[before_layer])
        ranked: list[int] = slots[np.argsort(-scores[slots])].tolist()
        return ranked

    def admit(
        self, layer: int, missing: list[int], most: int, *, is_prompt: bool
    ) -> dict[int, int]:
        """Empties slots for up to `most` of them. The device has finished all but the last layer.

        A prompt has yet to score the later layers, and will need them, so it leaves those alone.
        """
        if is_prompt or self._victims is None:
            self._victims = self._rank_victims(layer if is_prompt else len(self.slots))
        victims, scores, admitted = self._victims, self._scores[layer], dict[int, int]()
        own = range(
            self._starts[layer if is_prompt else max(layer - 1, 0)], self._starts[layer + 1]
        )
        for cluster in sorted(missing, key=scores.item, reverse=True)[:most]:
            while victims and self._owners.item(victims[-1]) in own:  # the device may be reading it
                victims.pop()
            if not victims:
                break
            if (owner := self._owners.item(victims[-1])) != _FREE:
                if scores.item(cluster) <= _MARGIN * self._all_scores.item(owner):
                    break
                self._evict(owner)
            self._owners[victims[-1]] = _FREE
            admitted[cluster] = self._first_slot + victims.pop()
        return admitted

    def _evict(self, cluster: int) -> None:
        self._arriving.pop(cluster, None)
        self._all_slots[cluster] = -1
        self.changed.add(self._layer_of.item(cluster))

    def fill(self, layer: int, cluster: int, slot: int) -> None:
        """Its copy to that slot has been started."""
        cluster += self._starts[layer]
        self._owners[slot - self._first_slot], self._arriving[cluster] = cluster, slot
