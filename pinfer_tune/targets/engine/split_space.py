"""The part of the search space that an accelerator adds."""

from dataclasses import dataclass
from typing import Any

from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.search.coordinates import Chooser, Coordinates

_ADAPTIVE, _FIXED = "adaptive", "fixed"
_LEAST_VRAM_SHARE = 0.02


@dataclass(frozen=True)
class SplitSpace:
    fitter: Fitter
    knobs: RequestedKnobs
    default: Params
    streams: bool
    prompts: bool

    def _work_groups(self) -> list[int]:
        low, high = self.knobs.bounds.get("work_group_size", (0, 1 << 60))
        sizes = registry.accelerator(self.default.accelerator).capabilities.work_group_sizes
        free = "work_group_size" not in self.knobs.fixed
        return [n for n in sizes if free and low <= n <= high] or [self.default.work_group_size]

    def start(self) -> Coordinates:
        """The coordinates of the default, whose values the cost model chose."""
        default, groups = self.default, self._work_groups()
        return {
            "splitting": _ADAPTIVE,
            "split": default.split,
            "prefill_split": default.prefill_split,
            "work_group_index": sum(size < default.work_group_size for size in groups),
            "vram_share": default.vram_size / self.fitter.most_vram(default),
            "shared_share": default.shared_size / max(self._most_shared(default), 1),
        }

    def _most_shared(self, params: Params) -> int:
        held = params.vram_size / self.fitter.memory.expansion(params.accelerator)
        return max(int(min(held, self.fitter.free_bytes(params) // 2)), 0)

    def _splits(self, trial: Chooser) -> dict[str, Any]:
        """A split that follows measured speed soon forgets its start, so that is not searched."""
        fixed, bounds = self.knobs.fixed, self.knobs.bounds
        adaptive = fixed.get("adaptive_split")
        if adaptive is None:
            adaptive = trial.suggest_categorical("splitting", (_ADAPTIVE, _FIXED)) == _ADAPTIVE
        values: dict[str, Any] = {"adaptive_split": adaptive}
        for name, timed in (("split", not self.prompts), ("prefill_split", self.prompts)):
            if name in bounds or (timed and not adaptive and name not in fixed):
                low, high = bounds.get(name, (0, 1))
                values[name] = min(max(round(trial.suggest_float(name, low, high), 2), low), high)
        return values

    def _size(self, trial: Chooser, name: str, least: int, most: int) -> int:
        low, high = self.knobs.bounds.get(name, (least, most))
        share = trial.suggest_float(name.replace("size", "share"), 0, 1)
        return int(low + share * (max(min(high, most), low) - low))

    def suggest(self, trial: Chooser, params: Params) -> Params:
        """The accelerator's own memory is filled. How much of the host's it uses is searched."""
        fitter, bounds, sizes = self.fitter, self.knobs.bounds, dict(self.knobs.fixed)
        groups = self._work_groups()
        index = trial.suggest_int("work_group_index", 0, len(groups) - 1) if groups[1:] else 0
        params = params.model_copy(update=self._splits(trial) | {"work_group_size": groups[index]})

        whole = self.default.shared_size >= fitter.memory.packing.record_bytes
        competes = fitter.memory.offloads[params.accelerator].processor.shares_memory and not whole
        if "vram_size" not in sizes and (competes or "vram_size" in bounds):
            most = fitter.most_vram(params)
            least = max(int(_LEAST_VRAM_SHARE * most), fitter.least_vram(params))
            sizes["vram_size"] = self._size(trial, "vram_size", least, most)
        params = fitter.offloaded(params, sizes)
        if "shared_size" not in sizes and (self.streams or "shared_size" in bounds):
            shared = self._size(trial, "shared_size", 0, self._most_shared(params))
            params = params.model_copy(update={"shared_size": shared})
        return params
