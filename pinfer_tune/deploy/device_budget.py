"""Divides --vram where an accelerator runs a whole token: the default for each of those knobs."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfer_tune.engine.device_plan import DevicePlan
from pinfer_tune.engine.knobs import USUAL_CHUNK_SIZE, USUAL_PARALLEL, Params
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.engine.support import token_obstacle

# Each chunk of a prompt copies nearly every miss once, so a long one is faster.
_LONG_CHUNKS = (2048, 1024, 512, 256, 128)
_LEAST_FAST_CHUNK = 512
_CHUNK_PART = 8  # a long chunk may take one such part of either budget
_MOST_HOT_SHARE, _STREAMING_HOT_SHARE = 7 / 8, 1 / 2
_SHARED_MEMORY_SHARE = 3 / 4  # of what is free, where the host's cache needs the rest


@dataclass(frozen=True)
class DeviceBudget:
    memory: MemoryModel
    budget_bytes: int  # the host's

    def _plan(self, params: Params) -> DevicePlan:
        plan = self.memory.device_plan(params)
        assert plan
        return plan

    def room(self, params: Params) -> int:
        """What --vram leaves for clusters."""
        vram_bytes = self.memory.offloads[params.accelerator].vram_bytes
        return vram_bytes - self.memory.device_scratch_bytes(params)

    def _host_room(self, params: Params) -> int:
        empty = params.model_copy(update={"vram_size": 0, "vram_cache_size": 0})
        return self.budget_bytes - self.memory.plan(empty).total_bytes

    def _shares_memory(self, params: Params) -> bool:
        return self.memory.offloads[params.accelerator].processor.shares_memory

    def _fits(self, params: Params, fixed: Mapping[str, Any]) -> bool:
        clusters = max(fixed.get("vram_size", 0), fixed.get("vram_cache_size", 0))
        return self.room(params) >= max(clusters, self._plan(params).slot_bytes)

    def with_offload(self, params: Params, fixed: Mapping[str, Any]) -> Params:
        """A whole token where that can run, with as many layers and as long a chunk as fit."""
        if not params.accelerator or fixed.get("offload") == "ffn":
            return params
        token = params.model_copy(update={"offload": "token"})
        if token_obstacle(self.memory.backend, self.memory.packing, token):
            return params  # its plan is refused, if the user asked for a whole token
        if "offload" not in fixed and "shared_size" in fixed:
            return params
        token = self._with_layers(
            token.model_copy(update={"cpu_layers": fixed.get("cpu_layers", ())}), fixed
        )
        if "offload" not in fixed and not (self._fits(token, fixed) and self._host_room(token) > 0):
            return params
        return self._with_chunk(token, fixed)

    def _with_layers(self, params: Params, fixed: Mapping[str, Any]) -> Params:
        if "cpu_layers" in fixed or self._fits(params, fixed):
            return params
        counts = range(1, len(self.memory.model.layers) + 1)
        tried = [params.model_copy(update={"cpu_layers": tuple(range(n))}) for n in counts]
        return tried[bisect_left(tried[:-1], True, key=lambda one: self._fits(one, fixed))]

    def _with_chunk(self, params: Params, fixed: Mapping[str, Any]) -> Params:
        if "chunk_size" in fixed:
            return params
        short = params.model_copy(update={"chunk_size": USUAL_CHUNK_SIZE})
        device_room, host_room = self.room(short), self._host_room(short)
        vram_bytes = self.memory.offloads[params.accelerator].vram_bytes
        for size in _LONG_CHUNKS:
            long = params.model_copy(update={"chunk_size": min(size, self.memory.context)})
            is_modest = device_room - self.room(long) <= vram_bytes // _CHUNK_PART
            is_modest &= host_room - self._host_room(long) <= host_room // _CHUNK_PART
            if is_modest and self._fits(long, fixed):
                return long
        return short

    def shorter_chunks(self, params: Params, fixed: Mapping[str, Any]) -> list[int]:
        """Those that are worth taking, if they spare a model from being read from disk."""
        is_free = params.whole_token and "chunk_size" not in fixed
        return [n for n in _LONG_CHUNKS if is_free and _LEAST_FAST_CHUNK <= n < params.chunk_size]

    def _room_for_others(self, params: Params, positions: int) -> int:
        """A cache of this size can lend the server's other sequences so many positions each."""
        others = (params.parallel or USUAL_PARALLEL) - 1
        return 2 * others * self._plan(params).needs.state_bytes(positions)

    def most_vram(self, params: Params) -> int:
        """The largest vram_size that is of use."""
        plan = self._plan(params)
        whole = plan.clusters * plan.slot_bytes
        if not self._shares_memory(params):
            useful = whole + self._room_for_others(params, self.memory.context)
        elif whole <= (free := self._host_room(params)):
            useful = whole + min(self._room_for_others(params, 0), (free - whole) // 2)
        else:
            useful = int(_SHARED_MEMORY_SHARE * free)
        return max(min(useful, self.room(params)), plan.slot_bytes)

    def _hot_bytes(self, params: Params, size: int) -> int:
        """A hot set spares the host its copy, while a cache follows the text and can be lent."""
        plan, packing = self._plan(params), self.memory.packing
        if size >= (whole := plan.clusters * plan.slot_bytes):
            return whole
        if self._shares_memory(params) or not packing.model.main_ffn.top_k:
            return size - min(self._room_for_others(params, 0), size // 2)
        short = max(packing.record_bytes - self._host_room(params), 0)
        slots = math.ceil(short / int(plan.clustering.sizes.min()))
        if slots * plan.slot_bytes <= _MOST_HOT_SHARE * size:
            return slots * plan.slot_bytes
        return int(_STREAMING_HOT_SHARE * size)

    def sized(self, params: Params, fixed: Mapping[str, Any]) -> Params:
        size = max(self.most_vram(params), fixed.get("vram_cache_size", 0))
        size = fixed.get("vram_size", size)
        cache_size = fixed.get("vram_cache_size", size - self._hot_bytes(params, size))
        return params.model_copy(update={"vram_size": size, "vram_cache_size": cache_size})
