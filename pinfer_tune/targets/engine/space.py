"""The search space, in coordinates that keep every point inside the memory budget."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, get_args

from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import Knobs
from pinfer_tune.engine.knobs import MAX_CHUNK_SIZE, CachePolicy, Params
from pinfer_tune.search.coordinates import MEMORY_SHARE, Chooser, Coordinates
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import KIB, MIB, round_up
from pinfer_tune.targets.engine.split_space import SplitSpace

LOSSLESS = "lossless"
_MAX_CLUSTERS = 1 << 20  # past this, the bookkeeping is a cache's worth of memory
_RANGES = {"prefetch_depth": (0, 3), "cache_window_size": (4, 64), "io_depth": (2, 32)}
_CHUNK_SIZES = (16, MAX_CHUNK_SIZE)
_MERGE_SIZES = (16 * KIB, 1 * MIB)
_SMALL_READ = 16 * KIB  # few of a ReLU's cold neurons fire, so a larger read is mostly waste
# The cache takes what the hot set leaves, less this share. Nearly all is nearly always best.
_SLACK = (0.001, 0.9)


class Space:
    def __init__(self, fitter: Fitter, knobs: Knobs, *, prompts: bool = False) -> None:
        """With `prompts`, it is for reading a prompt, and not for decoding."""
        self._fitter, self._knobs, self._prompts = fitter, knobs, prompts
        self._sizes = self._cluster_sizes()
        self.default = self._bounded_default()
        streaming_asked = "hot_neuron_threshold" in knobs.bounds
        self.streams = self.default.hot_neuron_threshold < 1 or streaming_asked
        self._split = SplitSpace(fitter, knobs, self.default, self.streams, prompts)

    def within(self, budget_bytes: int) -> "Space":
        return Space(self._fitter.within(budget_bytes), self._knobs, prompts=self._prompts)

    def budgets(self) -> tuple[int, int]:
        """The least that works, and the most that is of use, up to its own."""
        fitter, fixed = self._fitter, self._knobs.fixed
        plans = [fitter.within(size).nearest(fixed) for size in (0, 1 << 60)]
        least, whole = (round_up(fitter.plan(params).total_bytes, MIB) for params in plans)
        most = min(whole, fitter.budget_bytes)
        return min(least, most), most

    def left_out(self) -> list[str]:
        """A sentence for each group of knobs that cannot matter."""
        if not self.streams:
            return ["All of it can be pinned, so the cache and prefetch knobs are left out."]
        if self._prompts:
            return ["A prompt is read without guesses, so the prefetch knobs are left out."]
        return []

    def _cluster_sizes(self) -> list[int]:
        memory = self._fitter.memory
        step, largest = memory.layout.record_neurons, memory.layout.expert_neurons
        sizes = {step << shift for shift in range((largest // step).bit_length())} | {largest}
        if "cluster_size" not in self._knobs.bounds:
            return sorted(
                n for n in sizes if n == largest or memory.clustering(n).count <= _MAX_CLUSTERS
            )
        low, high = map(int, self._knobs.bounds["cluster_size"])
        ends = {round_up(low, step), min(high, max(low, largest)) // step * step}
        if allowed := sorted(n for n in sizes | ends if low <= n <= high):
            return allowed
        raise InputError(
            f"cluster_size={low}..{high} holds no multiple of {step}, as tile records need"
        )

    def _bounded_default(self) -> Params:
        """The default config, moved into the user's ranges."""
        fixed, bounds = dict(self._knobs.fixed), dict(self._knobs.bounds)
        if "cluster_size" in bounds:
            bounds["cluster_size"] = self._sizes[0], self._sizes[-1]
        while True:
            params = self._fitter.default(fixed)
            values = params.model_dump()
            outside = [
                name for name, (low, high) in bounds.items() if not low <= values[name] <= high
            ]
            if not outside:
                return params
            low, high = bounds[outside[0]]
            fixed[outside[0]] = min(max(values[outside[0]], low), high)

    def starts(self) -> list[Coordinates]:
        """Sound places to start: the memory as cache, as hot set, and as both."""
        nearest = min(self._sizes, key=lambda size: abs(size - self.default.cluster_size))
        common = {
            "cluster_index": self._sizes.index(nearest),
            "cache_slack": _SLACK[0],
            "prefetch_share": 0.2,
            "chunk_size": _CHUNK_SIZES[1],
        }
        for name in ("threads", "io_depth", "merge_size", "cache_window_size"):
            common[name] = getattr(self.default, name)
        if self.default.accelerator:
            common |= self._split.start()
        starts = ((0.0, "decay", 0), (0.5, "decay", 1), (0.95, "lru", 1))
        seeds = [
            common | {"hot_share": share, "cache_policy": policy, "prefetch_depth": depth}
            for share, policy, depth in starts[: None if self.streams else 1]
        ]
        layout = self._fitter.memory.layout
        if self.streams and self._fitter.memory.model.rectified and layout.record == "neuron":
            small = sum(layout.bytes_of(size) < _SMALL_READ for size in self._sizes[:-1])
            scattered = {"cluster_index": small, "io_depth": _RANGES["io_depth"][1]}
            seeds.insert(0, seeds[0] | scattered | {"hot_share": 0.9})
        return [{k: v for k, v in seed.items() if k not in self._knobs.bounds} for seed in seeds]

    def _integer(self, trial: Chooser, name: str, usual: tuple[int, int] | None) -> int:
        """Without a usual range, a knob is searched only where the user gives one."""
        ends = self._knobs.bounds.get(name, usual)
        if ends is None or name in self._knobs.fixed:
            return int(getattr(self.default, name))
        low, high = map(int, ends)
        if low == high:
            return low
        return trial.suggest_int(name, low, high, log=low > 0)

    def suggest(self, trial: Chooser) -> Params | None:
        """The trial's config, or None where the user's own limits cannot be met."""
        fixed, cores = self._knobs.fixed, self.default.threads
        values: dict[str, Any] = {
            "threads": self._integer(trial, "threads", (max(cores // 4, 1), cores)),
            "chunk_size": self._integer(
                trial, "chunk_size", _CHUNK_SIZES if self._prompts else None
            ),
        }
        if "cluster_size" not in fixed and (self.streams or "cluster_size" in self._knobs.bounds):
            values["cluster_size"] = self._sizes[
                trial.suggest_int("cluster_index", 0, len(self._sizes) - 1)
            ]
        params = self.default.model_copy(update=values)
        if self.streams:
            params = self._suggest_reading(trial, params)
        if params.accelerator:
            params = self._split.suggest(trial, params)
        if self.streams:
            params = self._suggest_memory(trial, params)
        return params if self._fitter.fits(params) else None

    def _suggest_reading(self, trial: Chooser, params: Params) -> Params:
        fixed = self._knobs.fixed
        values: dict[str, Any] = {
            "prefetch_depth": self._integer(
                trial, "prefetch_depth", None if self._prompts else _RANGES["prefetch_depth"]
            ),
            "io_depth": self._integer(trial, "io_depth", _RANGES["io_depth"]),
        }
        policy = fixed.get("cache_policy") or trial.suggest_categorical(
            "cache_policy", get_args(CachePolicy)
        )
        values["cache_policy"] = policy
        if policy != "lru":
            values["cache_window_size"] = self._integer(
                trial, "cache_window_size", _RANGES["cache_window_size"]
            )

        model, layout = self._fitter.memory.model, self._fitter.memory.layout
        cluster = layout.bytes_of(self._fitter.memory.clustering(params.cluster_size).neurons)
        mergeable = 2 * cluster <= _MERGE_SIZES[1]
        values["merge_size"] = self._integer(
            trial, "merge_size", _MERGE_SIZES if mergeable else None
        )
        if "prefetch_quota" in self._knobs.bounds:
            values["prefetch_quota"] = self._integer(trial, "prefetch_quota", None)
        elif values["prefetch_depth"] and "prefetch_quota" not in fixed and not self._prompts:
            most = layout.bytes_of(layout.expert_neurons) * (model.top_k or 1)
            share = trial.suggest_float("prefetch_share", 1 / 32, 1, log=True)
            values["prefetch_quota"] = round_up(int(share * most), cluster)
        return params.model_copy(update=values)

    def _suggest_memory(self, trial: Chooser, params: Params) -> Params:
        """The threshold up to the largest that fits, then the cache as a share of what is left."""
        fixed, bounds = self._knobs.fixed, self._knobs.bounds
        least, most = map(int, bounds.get("cache_size", (fixed.get("cache_size", 0), 1 << 60)))
        if "hot_neuron_threshold" not in fixed:
            low, high = bounds.get("hot_neuron_threshold", (0, 1))
            high = min(
                high,
                self._fitter.highest_threshold(params.model_copy(update={"cache_size": least})),
            )
            low = max(low, min(self._fitter.least_threshold(params), high))
            threshold = min(
                round(low + trial.suggest_float("hot_share", 0, 1) * (high - low), 4), high
            )
            params = params.model_copy(update={"hot_neuron_threshold": max(threshold, low)})
        if "cache_size" not in fixed:
            slot = self._fitter.memory.clustering(params.cluster_size).slot_bytes
            most = min(most, self._fitter.largest_cache(params))
            slots = round(most / slot * (1 - trial.suggest_float("cache_slack", *_SLACK, log=True)))
            params = params.model_copy(
                update={"cache_size": max(min(max(slots, 1) * slot, most), least)}
            )
        return params


class Spaces:
    """The lossless space, and others for lossy options and for accelerators.

    With `shrinks`, the budget is a coordinate too.
    """

    def __init__(
        self, lossless: Space, others: Mapping[str, Space], *, shrinks: bool = False
    ) -> None:
        self.default, self.budgets = lossless.default, lossless.budgets()
        self._spaces, self._shrinks = {**others, LOSSLESS: lossless}, shrinks

    def starts(self) -> list[Coordinates]:
        spaces = self._spaces
        if self._shrinks:  # their starts must name the knobs of streaming too
            spaces = {name: one.within(sum(one.budgets()) // 2) for name, one in spaces.items()}
        each = (
            [start | {"option": name, MEMORY_SHARE: 0.5} for start in space.starts()]
            for name, space in spaces.items()
        )
        return [start for starts in zip_longest(*each) for start in starts if start]

    def suggest(self, trial: Chooser, budget_bytes: int | None = None) -> Params | None:
        names = list(self._spaces)
        space = self._spaces[
            trial.suggest_categorical("option", names) if len(names) > 1 else LOSSLESS
        ]
        if self._shrinks and not budget_bytes:
            budget_bytes = self.budget_at(trial.suggest_float(MEMORY_SHARE, 0, 1))
        try:
            return (space.within(budget_bytes) if budget_bytes else space).suggest(trial)
        except InputError:  # the option, or a knob that the user set, needs more
            return None

    def budget_at(self, share: float) -> int:
        least, most = self.budgets
        return min(round_up(int(least * (most / least) ** share), MIB), most)
