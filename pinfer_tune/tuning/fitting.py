"""Knob values that fit the memory budget, and the default config."""

import math
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np

from pinfer_tune.cores import usable_cores
from pinfer_tune.engine.clusters import Counts, Ranking
from pinfer_tune.engine.memory import MemoryModel, MemoryPlan
from pinfer_tune.engine.params import Params
from pinfer_tune.errors import InputError
from pinfer_tune.units import MIB, format_size

_DEFAULT_CLUSTER, _DEFAULT_THRESHOLD, _DEFAULT_DEPTH = 64, 0.85, 2
_RANKED_CLUSTERS = 1 << 18  # rankings are kept for reuse until they hold this many


def too_small(budget_bytes: int, needed_bytes: int, context: int | None) -> InputError:
    where = f" with a context of {context}" if context else ""
    return InputError(
        f"a memory budget of {format_size(budget_bytes)} is too small for this setup{where}: "
        f"the minimum is {math.ceil(needed_bytes / MIB)} MiB"
    )


class Fitter:
    def __init__(self, memory: MemoryModel, budget_bytes: int, counts: Counts | None) -> None:
        self.memory = memory
        self.budget_bytes = budget_bytes
        self._counts = counts
        self._rankings: dict[int, Ranking] = {}

    def within(self, budget_bytes: int) -> "Fitter":
        other = copy(self)
        other.budget_bytes = budget_bytes
        return other

    def ranking(self, cluster_size: int) -> Ranking:
        if cluster_size not in self._rankings:
            if sum(len(ranking.order) for ranking in self._rankings.values()) > _RANKED_CLUSTERS:
                self._rankings.clear()
            self._rankings[cluster_size] = Ranking(
                self.memory.clustering(cluster_size), self._counts
            )
        return self._rankings[cluster_size]

    def plan(self, params: Params) -> MemoryPlan:
        ranking = self.ranking(params.cluster_size)
        hot = ranking.hot(params.hot_neuron_threshold)
        slots = self.memory.clustering(params.cluster_size).slots(params.cache_size, hot)
        return self.memory.plan(params, int(ranking.hot_bytes[hot]), slots)

    def fits(self, params: Params) -> bool:
        return self.plan(params).total_bytes <= self.budget_bytes

    def free_bytes(self, params: Params) -> int:
        """What is left for the hot set and the cache together."""
        return self.budget_bytes - self.memory.plan(params).total_bytes

    def highest_threshold(self, params: Params) -> float:
        """The highest that leaves room for `params.cache_size`."""
        if self.fits(params.model_copy(update={"hot_neuron_threshold": 1})):
            return 1.0
        ranking = self.ranking(params.cluster_size)
        slots = self.memory.clustering(params.cluster_size).slots(params.cache_size, hot=0)
        room = self.free_bytes(params) - slots * self.memory.slot_cost(params.cluster_size)
        return ranking.threshold(max(int(np.searchsorted(ranking.hot_bytes, room, "right")) - 1, 0))

    def largest_cache(self, params: Params) -> int:
        """The largest that is of use beside `params.hot_neuron_threshold`."""
        ranking, clustering = (
            self.ranking(params.cluster_size),
            self.memory.clustering(params.cluster_size),
        )
        hot = ranking.hot(params.hot_neuron_threshold)
        room = self.free_bytes(params) - int(ranking.hot_bytes[hot])
        slots = max(room // self.memory.slot_cost(params.cluster_size), 1)
        return min(slots, clustering.count - hot) * clustering.slot_bytes

    def default(self, fixed: Mapping[str, Any], threshold: float = _DEFAULT_THRESHOLD) -> Params:
        """What a careful person would pick, around the knobs that are fixed."""
        params = self.nearest(fixed, threshold)
        if not self.fits(params):
            context = self.memory.context if self.memory.model.transformer else None
            raise too_small(self.budget_bytes, self.plan(params).total_bytes, context)
        return params

    def nearest(self, fixed: Mapping[str, Any], threshold: float = _DEFAULT_THRESHOLD) -> Params:
        """The default if one fits, and otherwise the config that passes the budget by least."""
        tried = []
        for params in self.candidates(fixed, threshold):
            if self.fits(params):
                return params
            tried.append(params)
        return min(tried, key=lambda params: self.plan(params).total_bytes)

    def candidates(
        self, fixed: Mapping[str, Any], threshold: float = _DEFAULT_THRESHOLD
    ) -> Iterator[Params]:
        """The best first, then ever smaller ones."""
        model, layout = self.memory.model, self.memory.layout
        usual = layout.expert_neurons if model.top_k else _DEFAULT_CLUSTER
        size = min(max(usual, layout.record_neurons), layout.expert_neurons)
        common = {"cache_size": 0, "hot_neuron_threshold": 1, "threads": usable_cores()}
        if fixed.get("hot_neuron_threshold", 1) == 1:
            # With nothing to read, a ReLU's kernel skips neurons without a copy of the gate.
            whole = {"cluster_size": size, "prefetch_depth": 0, "selector": model.selectors[0]}
            yield Params(**{**common, **whole, **fixed})
        for selector in reversed(model.selectors):
            records = size // layout.record_neurons
            for shift in range(records.bit_length()):
                cluster_size = (records >> shift) * layout.record_neurons
                streamed = {
                    "cluster_size": cluster_size,
                    "prefetch_depth": _DEFAULT_DEPTH,
                    "selector": selector,
                }
                yield self._divide(Params(**{**common, **streamed, **fixed}), fixed, threshold)

    def _divide(self, params: Params, fixed: Mapping[str, Any], threshold: float) -> Params:
        """Gives the hot set up to half of the free memory, and the cache the rest."""
        if "hot_neuron_threshold" not in fixed:
            cache_size = fixed.get("cache_size", max(self.free_bytes(params) // 2, 0))
            highest = self.highest_threshold(params.model_copy(update={"cache_size": cache_size}))
            params = params.model_copy(update={"hot_neuron_threshold": min(threshold, highest)})
        if "cache_size" not in fixed:
            params = params.model_copy(update={"cache_size": self.largest_cache(params)})
        return params
