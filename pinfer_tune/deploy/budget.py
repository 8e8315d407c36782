"""Knob values that fit the memory budget, and the default config."""

import math
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from pinfer_tune.deploy.device_budget import DeviceBudget
from pinfer_tune.engine.accelerator.placement import Offload, Placement
from pinfer_tune.engine.clusters import Ints, Ranking
from pinfer_tune.engine.knobs import USUAL_CHUNK_SIZE, Params
from pinfer_tune.engine.lending import Lending
from pinfer_tune.engine.memory import MemoryModel, MemoryPlan
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.store.neuron_order import Counts
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import MIB, format_size, round_up

_DEFAULT_CLUSTER, _DEFAULT_DEPTH = 64, 1
_GUESSED_SHARE = 0.25  # of the experts that a layer uses: the likeliest guesses are rarely wrong
_PROFILED_THRESHOLD = 0.85  # where there is to be a hot set from a profile
_DENSE_CACHE_LAYERS = 2  # one is read while the other is computed
# In a chunk. With fewer, reading an expert from memory takes longer than computing it.
_TOKENS_PER_EXPERT = 128
_LEAST_LONG_CHUNK, _MOST_LONG_CHUNK = 256, 2048
_SHARED_PART = 8  # where memory is short, one such part of it holds clusters for both processors
_HIGHEST_STREAMING_THRESHOLD = 0.9999
_RANKED_CLUSTERS = 1 << 18  # rankings are kept for reuse until they hold this many


def too_small(budget_bytes: int, needed_bytes: int, where: str = "") -> InputError:
    return InputError(
        f"a memory budget of {format_size(budget_bytes)} is too small for this setup{where}: "
        f"the minimum is {math.ceil(needed_bytes / MIB)} MiB"
    )


class Fitter:
    """Works out what a config takes of the budget, and which sizes would fill it."""

    def __init__(self, memory: MemoryModel, budget_bytes: int, counts: Counts | None) -> None:
        self.memory = memory
        self.budget_bytes = budget_bytes
        self._counts = counts
        self._rankings: dict[int, Ranking] = {}
        self._placed: tuple[object, Placement] | None = None

    def within(self, budget_bytes: int) -> "Fitter":
        other = copy(self)
        other.budget_bytes = budget_bytes
        return other

    def offloading(self, offloads: Mapping[str, Offload]) -> "Fitter":
        other = copy(self)
        other.memory = replace(self.memory, offloads=offloads)
        return other

    def ranking(self, cluster_size: int) -> Ranking:
        if cluster_size not in self._rankings:
            if sum(len(ranking.order) for ranking in self._rankings.values()) > _RANKED_CLUSTERS:
                self._rankings.clear()
            self._rankings[cluster_size] = Ranking(
                self.memory.clustering(cluster_size), self._counts
            )
        return self._rankings[cluster_size]

    def placement(self, params: Params) -> Placement:
        sizes = params.cluster_size, params.vram_size, params.vram_cache_size, params.shared_size
        key = params.accelerator, params.offload, params.cpu_layers, params.selector, sizes
        if not self._placed or self._placed[0] != key:
            size = params.cluster_size
            placement = Placement(self.memory.clustering(size), self.ranking(size), params)
            self._placed = key, placement
        return self._placed[1]

    def _hot_bytes(self, params: Params) -> Ints:
        """The host memory that the hot set takes, for each number of hot clusters."""
        if not params.accelerator:
            return self.ranking(params.cluster_size).hot_bytes
        return self.placement(params).host_bytes(self.memory.offloads[params.accelerator].processor)

    def plan(self, params: Params) -> MemoryPlan:
        hot = self.ranking(params.cluster_size).hot(params.hot_neuron_threshold)
        slots = self.memory.clustering(params.cluster_size).slots(params.cache_size, hot)
        return self.memory.plan(params, int(self._hot_bytes(params)[hot]), slots)

    def fits(self, params: Params) -> bool:
        in_vram = not params.accelerator or params.vram_size <= self.vram_room(params)
        return in_vram and self.plan(params).total_bytes <= self.budget_bytes

    @property
    def _device(self) -> DeviceBudget:
        return DeviceBudget(self.memory, self.budget_bytes)

    def vram_room(self, params: Params) -> int:
        """What --vram leaves for clusters."""
        return self._device.room(params)

    def least_vram(self, params: Params) -> int:
        """Room for a cluster, or the config would name an accelerator that holds nothing."""
        if plan := self.memory.device_plan(params):
            return plan.slot_bytes
        cluster_bytes = int(self.memory.clustering(params.cluster_size).sizes.max())
        return math.ceil(cluster_bytes * self.memory.expansion(params.accelerator))

    def most_vram(self, params: Params) -> int:
        """The largest vram_size that is of use."""
        if params.whole_token:
            return self._device.most_vram(params)
        memory = self.memory
        whole = memory.packing.record_bytes * memory.expansion(params.accelerator)
        rounding = memory.clustering(params.cluster_size).count
        most = min(self.vram_room(params), math.ceil(whole) + rounding)
        if memory.offloads[params.accelerator].processor.shares_memory:
            most = min(most, self.free_bytes(params.model_copy(update={"vram_size": most})))
        return max(most, self.least_vram(params))

    def least_threshold(self, params: Params) -> float:
        """Below it, the accelerator's memory would stand partly empty."""
        if not params.accelerator:
            return 0
        full_at = self.placement(params).full_at
        return min(
            self.ranking(params.cluster_size).threshold(full_at), _HIGHEST_STREAMING_THRESHOLD
        )

    def free_bytes(self, params: Params) -> int:
        """What is left for the hot set and the cache together."""
        return self.budget_bytes - self.memory.plan(params).total_bytes

    def highest_threshold(self, params: Params) -> float:
        """The highest threshold that leaves room for `params.cache_size`."""
        if self.fits(params.model_copy(update={"hot_neuron_threshold": 1})):
            return 1.0
        ranking = self.ranking(params.cluster_size)
        slots = self.memory.clustering(params.cluster_size).slots(params.cache_size, hot=0)
        room = self.free_bytes(params) - slots * self.memory.slot_cost(params.cluster_size)
        return ranking.threshold(
            max(int(self._hot_bytes(params).searchsorted(room, "right")) - 1, 0)
        )

    def largest_cache(self, params: Params) -> int:
        """The largest cache that is of use beside `params.hot_neuron_threshold`."""
        ranking = self.ranking(params.cluster_size)
        clustering = self.memory.clustering(params.cluster_size)
        hot = ranking.hot(params.hot_neuron_threshold)
        room = self.free_bytes(params) - int(self._hot_bytes(params)[hot])
        slots = max(room // self.memory.slot_cost(params.cluster_size), 1)
        return min(slots, clustering.count - hot) * clustering.slot_bytes

    def default(self, fixed: Mapping[str, Any], threshold: float | None = None) -> Params:
        """What a careful person would pick, around the knobs that are fixed."""
        params = self.nearest(fixed, threshold)
        if params.accelerator:
            self._check_vram(params)
        if not self.fits(params):
            raise self.too_small(self.plan(params).total_bytes, fixed)
        return params

    def too_small(self, needed_bytes: int, fixed: Mapping[str, Any]) -> InputError:
        if not self.memory.model.transformer:
            return too_small(self.budget_bytes, needed_bytes)
        where = f" with a context of {self.memory.context}"
        least = {**fixed, "hot_neuron_threshold": 0, "cache_size": 0}
        fits = [self.fits(self.nearest(least | {"kv_type": one})) for one in ("f16", "q8_0")]
        if fits == [False, True]:
            where += ", unless you add --set kv_type=q8_0 and a --max-kl"
        return too_small(self.budget_bytes, needed_bytes, where)

    def as_run(self, params: Params, tokens: int, new_tokens: int = 1) -> Params:
        """With the cache and the chunk that an engine has as a text grows to this length."""
        hot = self.ranking(params.cluster_size).hot(params.hot_neuron_threshold)
        lending = Lending.of(self.memory, params, hot)
        slot_bytes = self.memory.clustering(params.cluster_size).slot_bytes
        borrowed = (
            min(lending.longest_chunk(tokens), new_tokens) if new_tokens > params.chunk_size else 0
        )
        sizes = {
            "cache_size": lending.slots(tokens, borrowed * (borrowed > params.chunk_size))
            * slot_bytes,
            "chunk_size": max(params.chunk_size, borrowed),
        }
        return params.model_copy(update=sizes)

    def _check_vram(self, params: Params) -> None:
        name, needed = params.accelerator, max(params.vram_size, self.least_vram(params))
        if (short := needed - self.vram_room(params)) > 0:
            vram_bytes = self.memory.offloads[name].vram_bytes
            raise InputError(
                f"a --vram of {format_size(vram_bytes)} is too small for this setup on {name}: "
                f"the minimum is {math.ceil((vram_bytes + short) / MIB)} MiB"
            )

    def nearest(self, fixed: Mapping[str, Any], threshold: float | None = None) -> Params:
        """The default if one fits, and otherwise the config that is least over the budget."""
        tried = []
        for params in self.candidates(fixed, threshold):
            if self.fits(params):
                return params
            tried.append(params)
        return min(tried, key=lambda params: self.plan(params).total_bytes)

    def candidates(
        self, fixed: Mapping[str, Any], threshold: float | None = None
    ) -> Iterator[Params]:
        """Possible defaults: the best first, and then ones that need ever less memory."""
        model, layout = self.memory.model, self.memory.layout
        is_whole = model.main_ffn.top_k or self.memory.packing.in_place
        usual = layout.expert_neurons if is_whole else _DEFAULT_CLUSTER
        size = min(max(usual, layout.record_neurons), layout.expert_neurons)
        common = {"cache_size": 0, "hot_neuron_threshold": 1, "threads": usable_cores()}
        if self.memory.packing.in_place:  # each reader also interleaves, and so takes a core
            usual_depth = Params.model_fields["io_depth"].default
            common["io_depth"] = min(max(usable_cores(), 2), usual_depth)
        if accelerator := fixed.get("accelerator"):
            common |= self.memory.offloads[accelerator].start
        if fixed.get("hot_neuron_threshold", 1) == 1:
            # With nothing to read, a ReLU's kernel skips neurons without a copy of the gate.
            whole = {"cluster_size": size, "prefetch_depth": 0, "selector": model.selectors[0]}
            for chunk in self._chunk_sizes(fixed):
                sized = Params(**{**common, **whole, "chunk_size": chunk, **fixed})
                yield (sized := self._on_accelerator(sized, fixed))
                for shorter in self._device.shorter_chunks(sized, fixed):
                    yield self.offloaded(sized.model_copy(update={"chunk_size": shorter}), fixed)
        guessed = math.ceil(_GUESSED_SHARE * model.main_ffn.top_k)
        # A cluster of a whole layer is always needed, so nothing would be gained by predicting it.
        for selector in reversed(model.selectors[: 1 if self.memory.packing.in_place else None]):
            records = size // layout.record_neurons
            for shift in range(records.bit_length()):
                cluster_size = (records >> shift) * layout.record_neurons
                streamed = {
                    "cluster_size": cluster_size,
                    "prefetch_depth": _DEFAULT_DEPTH,
                    "prefetch_quota": layout.bytes_of(guessed * layout.expert_neurons),
                    "selector": selector,
                }
                params = self._on_accelerator(Params(**{**common, **streamed, **fixed}), fixed)
                yield self._divide(params, fixed, threshold)

    def _chunk_sizes(self, fixed: Mapping[str, Any]) -> Iterator[int]:
        """For a model that is all in memory, and so has no cache to borrow from. The best first."""
        ffn = self.memory.model.main_ffn
        gains = self.memory.backend.name == "native" and self.memory.packing.record == "tile"
        if gains and not fixed.keys() & {"accelerator", "chunk_size"}:
            wanted = max(_TOKENS_PER_EXPERT * ffn.experts // (ffn.top_k or 1), _LEAST_LONG_CHUNK)
            size = min(wanted, _MOST_LONG_CHUNK, self.memory.context)
            while size > USUAL_CHUNK_SIZE:
                yield size
                size //= 2
        yield USUAL_CHUNK_SIZE

    def _on_accelerator(self, params: Params, fixed: Mapping[str, Any]) -> Params:
        return self.offloaded(self._device.with_offload(params, fixed), fixed)

    def offloaded(self, params: Params, fixed: Mapping[str, Any]) -> Params:
        """Fills the accelerator. The host keeps copies in what a whole model leaves it."""
        if not params.accelerator:
            return params
        if params.whole_token:
            return self._device.sized(params, fixed)
        records, memory = self.memory.packing.record_bytes, self.memory
        expansion, size = memory.expansion(params.accelerator), self.most_vram(params)
        whole = params.model_copy(update={"vram_size": size, "hot_neuron_threshold": 1})
        modest = max(self.free_bytes(whole), 0) // _SHARED_PART
        if memory.offloads[params.accelerator].processor.shares_memory:
            size = min(size, max(self.free_bytes(whole) - records, modest, self.least_vram(params)))
        size = fixed.get("vram_size", size)
        whole = whole.model_copy(update={"vram_size": size, "shared_size": 0})
        left = self.budget_bytes - self.plan(whole).total_bytes
        shared = min(math.ceil(size / expansion), left if left >= 0 else modest)
        return params.model_copy(
            update={"vram_size": size, "shared_size": fixed.get("shared_size", shared)}
        )

    def _usual_division(self, params: Params, fixed: Mapping[str, Any]) -> tuple[float, int]:
        """The highest threshold to take, and the bytes to keep from it for the cache."""
        half = max(self.free_bytes(params) // 2, 0)
        if params.selector == "dense" and (params.whole_token or not params.accelerator):
            # Each token needs every cluster, so a cache would evict each just before its turn.
            layer_bytes = max(layout.layer_bytes for layout in self.memory.packing.layouts)
            slot_bytes = self.memory.clustering(params.cluster_size).slot_bytes
            passing = _DENSE_CACHE_LAYERS * round_up(layer_bytes, slot_bytes)
            return _HIGHEST_STREAMING_THRESHOLD, min(passing, 2 * half)
        splits_ffn = params.accelerator and not params.whole_token
        is_profiled = splits_ffn or lossy_selector(params.selector) or "cache_size" in fixed
        return _PROFILED_THRESHOLD if is_profiled else 0, half

    def _divide(self, params: Params, fixed: Mapping[str, Any], threshold: float | None) -> Params:
        """Shares the free memory between the hot set and the cache."""
        if "hot_neuron_threshold" not in fixed:
            usual, cache_size = self._usual_division(params, fixed)
            cache_size = fixed.get("cache_size", cache_size)
            highest = self.highest_threshold(params.model_copy(update={"cache_size": cache_size}))
            threshold = max(usual if threshold is None else threshold, self.least_threshold(params))
            params = params.model_copy(update={"hot_neuron_threshold": min(threshold, highest)})
        if "cache_size" not in fixed:
            params = params.model_copy(update={"cache_size": self.largest_cache(params)})
        return params
