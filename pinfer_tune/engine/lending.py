"""How the cache of clusters shares its memory with the KV cache, and with a long prompt.

The memory plan has room for the cache beside a full context. The KV cache takes its part only as it
fills, and until then that part holds more clusters. A long prompt borrows the other way.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

import numpy as np

from pinfer_tune.engine.clusters import Ints
from pinfer_tune.engine.device_plan import DevicePlan
from pinfer_tune.engine.knobs import MAX_PARALLEL, Params
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.model.attention import KV_SPAN
from pinfer_tune.system.units import round_up

# By this length, computing takes far longer than reading the experts once.
_LONGEST_CHUNK = 8192


@dataclass(frozen=True)
class Lending:
    memory: MemoryModel
    params: Params
    planned_slots: int  # beside a full context
    cold_clusters: int
    lends_kv_cache: bool
    lends_to_prompts: bool

    @classmethod
    def of(
        cls, memory: MemoryModel, params: Params, hot: int, *, full_context: bool = False
    ) -> Self:
        """`hot` counts the pinned clusters. Only our own backend can take a second workspace."""
        clustering = memory.clustering(params.cluster_size)
        return cls(
            memory,
            params,
            planned_slots=clustering.slots(params.cache_size, hot),
            cold_clusters=clustering.count - hot,
            lends_kv_cache=not full_context,
            lends_to_prompts=memory.backend.name == "native" and not params.accelerator,
        )

    @staticmethod
    def positions(tokens: int) -> int:
        """Those that have memory, for a text of this length."""
        return round_up(max(tokens, 1), KV_SPAN)

    def _unfilled_bytes(self, tokens: int) -> int:
        model = self.memory.host_model(self.params)
        return (
            model.unfilled_state_bytes(self.memory.context, self.positions(tokens)) if model else 0
        )

    def state_bytes(self, tokens: int) -> int:
        """What a sequence of this length holds on the host."""
        return self.memory.host_state_bytes(self.params) - self._unfilled_bytes(tokens)

    @property
    def device(self) -> DevicePlan | None:
        return self.memory.device_plan(self.params)

    def device_state_bytes(self, tokens: int) -> int:
        return self.device.needs.state_bytes(self.positions(tokens)) if self.device else 0

    def state_sizes(self, tokens: int) -> Ints:
        """On the host, and on the device."""
        return np.array([self.state_bytes(tokens), self.device_state_bytes(tokens)])

    @property
    def planned_bytes(self) -> int:
        return self.planned_slots * self.memory.slot_cost(self.params.cluster_size)

    @property
    def cache_sizes(self) -> Ints:
        """As `state_sizes`, beside a full context."""
        return np.array([self.planned_bytes, self.params.vram_cache_size if self.device else 0])

    def most_state_sizes(self, spare_bytes: int) -> Ints:
        """For all running sequences: a full context, what the budget spares, and half the cache."""
        return self.state_sizes(self.memory.context) + (spare_bytes, 0) + self.cache_sizes // 2

    def most_sequences(self, tokens: int, spare_bytes: int) -> int:
        """Of this length, that can run together."""
        pairs = zip(self.most_state_sizes(spare_bytes), self.state_sizes(tokens), strict=True)
        return min((int(most // size) for most, size in pairs if size), default=MAX_PARALLEL)

    def _cache_bytes(self, tokens: int, other_bytes: int) -> int:
        most = self._unfilled_bytes(0) * self.lends_kv_cache
        return self.planned_bytes + min(self._unfilled_bytes(tokens) - other_bytes, most)

    def slots(self, tokens: int, chunk: int = 0, other_bytes: int = 0) -> int:
        """Beside a text of this length, and any borrowed workspace for so many tokens.

        `other_bytes` are outside the plan, as a second sequence is.
        """
        borrowed = self.memory.workspace_bytes(self.params, chunk) if chunk else 0
        left = self._cache_bytes(tokens, other_bytes) - borrowed
        slots = max(left // self.memory.slot_cost(self.params.cluster_size), 1)
        return min(slots, self.cold_clusters)

    def longest_chunk(self, tokens: int, other_bytes: int = 0) -> int:
        """For a prompt that ends at this length, in half of the cache. It may be 0."""
        if not (self.lends_to_prompts and self.planned_slots):
            return 0
        room = self._cache_bytes(tokens, other_bytes)
        room = min(room // 2, room - self.memory.slot_cost(self.params.cluster_size))
        lengths = range(1, min(tokens, _LONGEST_CHUNK) + 1)
        return bisect_right(
            lengths, room, key=lambda n: self.memory.workspace_bytes(self.params, n)
        )
