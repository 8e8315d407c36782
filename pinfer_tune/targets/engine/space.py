"""The search space, in coordinates that keep every point inside the memory budget."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.engine.knobs import BYTES_LIMIT, KNOBS, MAX_PARALLEL, USUAL_PARALLEL, Params
from pinfer_tune.engine.sequence import Phase
from pinfer_tune.hooks import registry
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.objective import WORKLOAD_OBJECTIVES, Objective
from pinfer_tune.search.coordinates import MEMORY_SHARE, Chooser, Coordinates
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import KIB, MIB, round_up

LOSSLESS = "lossless"
_MAX_CLUSTERS = 1 << 20  # past this, the bookkeeping is a cache's worth of memory
# These are searched in coordinates of their own. For any other, the table of knobs says how.
_OWN_COORDINATES = {
    "cluster_size", "cache_size", "hot_neuron_threshold", "vram_size", "shared_size", "split",
    "prefill_split", "work_group_size", "vram_cache_size",
}  # fmt: skip
_SMALL_READ = 16 * KIB  # few of a ReLU's cold neurons fire, so a larger read is mostly waste
# The cache takes what the hot set leaves, less this share. Nearly all is nearly always best.
_SLACK = (0.001, 0.9)
_ADAPTIVE, _FIXED = "adaptive", "fixed"
_LEAST_VRAM_SHARE = 0.02
_LONGEST_SEARCHED_CHUNK = 2048


@dataclass(frozen=True)
class TimedWork:
    """What the objective's runs spend their time on, which decides the knobs that matter."""

    phases: tuple[Phase, ...] = ("decode",)
    workload: Workload | None = None

    @classmethod
    def of(cls, objective: Objective, workload: Workload | None) -> "TimedWork":
        if objective.name in WORKLOAD_OBJECTIVES:
            return cls(("prefill", "decode"), workload)
        return cls(("prefill",) if objective.name == "ttft" else ("decode",), workload)

    @property
    def clients(self) -> int:
        """That could run together."""
        return min(self.workload.concurrency, MAX_PARALLEL) if self.workload else 1


DECODING = TimedWork()


@dataclass(frozen=True)
class SplitSpace:
    """The part of a space that an accelerator adds."""

    fitter: Fitter
    knobs: RequestedKnobs
    default: Params
    streams: bool
    phases: tuple[Phase, ...]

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
            "vram_cache_share": default.vram_cache_size / max(default.vram_size, 1),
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
        for name in ("split", "prefill_split"):
            timed = KNOBS[name].phase in self.phases
            if name in bounds or (timed and not adaptive and name not in fixed):
                low, high = bounds.get(name, (0, 1))
                values[name] = min(max(round(trial.suggest_float(name, low, high), 2), low), high)
        return values

    def _size(self, trial: Chooser, name: str, least: int, most: int) -> int:
        low, high = self.knobs.bounds.get(name, (least, most))
        share = trial.suggest_float(name.replace("size", "share"), 0, 1)
        return int(low + share * (max(min(high, most), low) - low))

    def _with_cache(self, trial: Chooser, params: Params) -> Params:
        """Where the host has room for every cluster, a hot set on the device would gain nothing."""
        is_open = self.streams and self.default.vram_cache_size > 0
        if "vram_cache_size" in self.knobs.fixed or not (
            is_open or "vram_cache_size" in self.knobs.bounds
        ):
            return params
        size = min(self._size(trial, "vram_cache_size", 0, params.vram_size), params.vram_size)
        return params.model_copy(update={"vram_cache_size": size})

    def suggest(self, trial: Chooser, params: Params) -> Params:
        """The accelerator's own memory is filled. How much of the host's it uses is searched."""
        fitter, bounds, sizes = self.fitter, self.knobs.bounds, dict(self.knobs.fixed)
        groups = self._work_groups()
        index = trial.suggest_int("work_group_index", 0, len(groups) - 1) if groups[1:] else 0
        params = params.model_copy(update=self._splits(trial) | {"work_group_size": groups[index]})

        records = fitter.memory.packing.record_bytes
        whole = (
            self.default.vram_size if params.whole_token else self.default.shared_size
        ) >= records
        competes = fitter.memory.offloads[params.accelerator].processor.shares_memory and not whole
        if "vram_size" not in sizes and (competes or "vram_size" in bounds):
            most = fitter.most_vram(params)
            least = max(int(_LEAST_VRAM_SHARE * most), fitter.least_vram(params))
            least_cache = bounds.get("vram_cache_size", [sizes.get("vram_cache_size", 0)])[0]
            sizes["vram_size"] = max(self._size(trial, "vram_size", least, most), int(least_cache))
        params = fitter.offloaded(params, sizes)
        if params.whole_token:
            return self._with_cache(trial, params)
        if "shared_size" not in sizes and (self.streams or "shared_size" in bounds):
            shared = self._size(trial, "shared_size", 0, self._most_shared(params))
            params = params.model_copy(update={"shared_size": shared})
        return params


def _choose(trial: Chooser, name: str, values: tuple[Any, ...]) -> Any:
    if KNOBS[name].unit == "name":
        return trial.suggest_categorical(name, values)
    low, high = values
    if low == high:
        return low
    if KNOBS[name].unit == "share":
        return trial.suggest_float(name, low, high)
    return trial.suggest_int(name, low, high, log=low > 0)


class Space:
    """The configs of one store, on one backend."""

    def __init__(self, fitter: Fitter, knobs: RequestedKnobs, work: TimedWork = DECODING) -> None:
        self._fitter, self._knobs, self._work = fitter, knobs, work
        self._sizes = self._cluster_sizes()
        self.default = self._bounded_default()
        self._in_place = fitter.memory.packing.in_place
        if self._in_place and "cluster_size" not in knobs.bounds:
            self._sizes = [self.default.cluster_size]  # a part of an expert reads all of its down
        streaming_asked = "hot_neuron_threshold" in knobs.bounds
        self.streams = self.default.hot_neuron_threshold < 1 or streaming_asked
        self._split = SplitSpace(fitter, knobs, self.default, self.streams, work.phases)

    def within(self, budget_bytes: int) -> "Space":
        return Space(self._fitter.within(budget_bytes), self._knobs, self._work)

    def budgets(self) -> tuple[int, int]:
        """The least budget that works, and the most that is of use, up to the user's."""
        fitter, fixed = self._fitter, self._knobs.fixed
        plans = [fitter.within(size).nearest(fixed) for size in (0, BYTES_LIMIT)]
        least, whole = (round_up(fitter.plan(params).total_bytes, MIB) for params in plans)
        most = min(whole, fitter.budget_bytes)
        return min(least, most), most

    def left_out(self) -> list[str]:
        """A sentence for each group of knobs that cannot matter."""
        if not self.streams:
            return ["All of it can be pinned, so the cache and prefetch knobs are left out."]
        if "decode" not in self._work.phases:
            return ["A prompt reads ahead by itself, so the prefetch knobs are left out."]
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
        if self._work.clients > USUAL_PARALLEL and "parallel" not in bounds:
            fixed.setdefault("parallel", self._work.clients)
        if "shared_size" in bounds:
            fixed.setdefault("offload", "ffn")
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

    @property
    def has_cluster_sizes(self) -> bool:
        return self.streams and len(self._sizes) > 1 and "cluster_size" not in self._knobs.fixed

    def within_bounds(self, point: Coordinates) -> Coordinates:
        """With each knob's value moved into the user's range for it."""
        bounds = {name: ends for name, ends in self._knobs.bounds.items() if name in point}
        return point | {n: int(min(max(point[n], low), high)) for n, (low, high) in bounds.items()}

    def coordinates(self, params: Params) -> Coordinates:
        """Those of a config whose cache takes all the memory that is left."""
        nearest = min(self._sizes, key=lambda size: abs(size - params.cluster_size))
        point = {name: getattr(params, name) for name, knob in KNOBS.items() if knob.searched}
        low, high = self._thresholds(params)
        return point | {
            "threads": params.threads,
            "parallel": params.parallel or min(USUAL_PARALLEL, self._work.clients),
            "cluster_index": self._sizes.index(nearest),
            "hot_share": min(max((params.hot_neuron_threshold - low) / (high - low or 1), 0), 1),
            "cache_slack": _SLACK[0],
            "prefetch_quota": params.prefetch_quota,
            "prefetch_share": min(params.prefetch_quota / self._layer_bytes() or 1, 1),
            **(self._split.start() if params.accelerator else {}),
        }

    def fewer_threads(self) -> list[Coordinates]:
        """From the most down, so that one that is too few rules out the rest."""
        counts = {max(self.default.threads * quarters // 4, 1) for quarters in (3, 2, 1)}
        return [{"threads": count} for count in sorted(counts, reverse=True)]

    def starts(self) -> list[Coordinates]:
        """Sound places to start: the default, and the memory as cache, as hot set, and as both."""
        common = self.coordinates(self.default)
        common |= {} if self._work.workload else {"chunk_size": self._chunk_sizes()[1]}
        starts = ((0.0, "decay", 0), (0.5, "decay", 1), (0.95, "lru", 1)) if self.streams else ()
        seeds = [common] + [
            common | {"hot_share": share, "cache_policy": policy, "prefetch_depth": depth}
            for share, policy, depth in starts
        ]
        seeds[1:1] = (common | change for change in self._batch_changes())
        layout = self._fitter.memory.layout
        if self.streams and self._fitter.memory.model.rectified and layout.record == "neuron":
            small = sum(layout.bytes_of(size) < _SMALL_READ for size in self._sizes[:-1])
            scattered = {"cluster_index": small, "io_depth": KNOBS["io_depth"].searched[1]}
            seeds.insert(0, seeds[-len(starts)] | scattered | {"hot_share": 0.9})
        return [{k: v for k, v in seed.items() if k not in self._knobs.bounds} for seed in seeds]

    def _batch_changes(self) -> Iterator[Coordinates]:
        """For a workload: other sizes of a prompt's chunk, and of a step of answers."""
        if self._work.clients > 1:
            yield {"parallel": self._work.clients // 2}
        if self._work.workload and "prefill" in self._work.phases:
            least, most = self._chunk_sizes()
            usual = self.default.chunk_size
            yield from ({"chunk_size": n} for n in (min(4 * usual, most), max(usual // 2, least)))

    def _chunk_sizes(self) -> tuple[int, int]:
        least, most = KNOBS["chunk_size"].searched
        if workload := self._work.workload:
            longest = min(workload.new_tokens, _LONGEST_SEARCHED_CHUNK)
            most = max(longest, self.default.chunk_size, least)
        elif self.default.whole_token:
            most = max(self.default.chunk_size, least)
        return least, most

    def suggest(self, trial: Chooser) -> Params | None:
        """The trial's config, or None where the user's own limits cannot be met."""
        params, fixed, bounds = self.default, self._knobs.fixed, self._knobs.bounds
        if "cluster_size" not in fixed and (self.streams or "cluster_size" in bounds):
            size = self._sizes[trial.suggest_int("cluster_index", 0, len(self._sizes) - 1)]
            params = params.model_copy(update={"cluster_size": size})
        params = self.vary(trial, params, KNOBS)
        if params.accelerator:
            params = self._split.suggest(trial, params)
        if self.streams:
            params = self._suggest_memory(trial, params)
        return params if self._fitter.fits(params) else None

    def vary(self, trial: Chooser, params: Params, names: Collection[str]) -> Params:
        """Chooses those of these knobs that are searched, and that do not share out the memory."""
        for name in names:
            if values := self._values_to_try(name, params):
                params = params.model_copy(update={name: _choose(trial, name, values)})
        params = self._with_usual_values(params)
        return self._suggest_quota(trial, params) if self.streams else params

    def _with_usual_values(self, params: Params) -> Params:
        """Decoding may gain from fewer threads, but a prompt is bound by compute, and keeps all."""
        given, changes = {*self._knobs.fixed, *self._knobs.bounds}, {}
        can_differ = self._fitter.memory.backend.name == "native" and not params.accelerator
        if can_differ and "decode" in self._work.phases and "prefill_threads" not in given:
            most = self.default.threads
            changes["prefill_threads"] = most if params.threads < most else 0
        if "parallel" not in given and params.parallel == self._work.clients <= USUAL_PARALLEL:
            changes["parallel"] = 0
        return params.model_copy(update=changes)

    def refitted(self, params: Params) -> Params | None:
        """With a smaller cache if its other knobs need that, or None if it cannot fit."""
        if not (self._fitter.fits(params) or "cache_size" in self._knobs.fixed):
            params = params.model_copy(update={"cache_size": self._fitter.largest_cache(params)})
        least = self._knobs.bounds.get("cache_size", (0, 0))[0]
        return params if self._fitter.fits(params) and params.cache_size >= least else None

    def _values_to_try(self, name: str, params: Params) -> tuple[Any, ...]:
        """A knob's range or names, given the knobs before it. Empty if it keeps its default."""
        knob = KNOBS[name]
        unused = {"streaming": not self.streams, "accelerator": not params.accelerator}
        if name in _OWN_COORDINATES or name in self._knobs.fixed:
            return ()
        if unused.get(knob.group) or not knob.when(params):
            return ()
        if name in self._knobs.bounds:
            return self._knobs.bounds[name]
        if knob.phase not in (None, *self._work.phases):
            return ()
        if name == "chunk_size":
            return self._chunk_sizes()
        if name == "parallel" and self._work.clients > 1:
            return 1, self._work.clients
        if name == "threads":
            return max(self.default.threads // 4, 1), self.default.threads
        if name == "merge_size" and self._in_place:
            return ()  # a cluster is several reads already
        if name == "merge_size" and 2 * self._cluster_bytes(params) > knob.searched[1]:
            return ()  # no two clusters would fit in one read
        return knob.searched

    def _cluster_bytes(self, params: Params) -> int:
        memory = self._fitter.memory
        return memory.layout.bytes_of(memory.clustering(params.cluster_size).neurons)

    def _layer_bytes(self) -> int:
        """What one token needs of a layer, at most."""
        model, layout = self._fitter.memory.model, self._fitter.memory.layout
        return layout.bytes_of(layout.expert_neurons) * (model.main_ffn.top_k or 1)

    def _suggest_quota(self, trial: Chooser, params: Params) -> Params:
        """Unless the user gave it, the prefetch quota is a share of what a layer needs."""
        given = "prefetch_quota" in {*self._knobs.fixed, *self._knobs.bounds}
        if given or "decode" not in self._work.phases or not params.prefetch_depth:
            return params
        share = trial.suggest_float("prefetch_share", 1 / 32, 1, log=True)
        quota = round_up(int(share * self._layer_bytes()), self._cluster_bytes(params))
        if quota >= self._layer_bytes() and not self.default.prefetch_quota:
            quota = 0  # which is no limit too, and keeps the default in the space
        return params.model_copy(update={"prefetch_quota": quota})

    def _cache_sizes(self) -> tuple[int, int]:
        fixed = self._knobs.fixed.get("cache_size", 0)
        least, most = self._knobs.bounds.get("cache_size", (fixed, BYTES_LIMIT))
        return int(least), int(most)

    def _thresholds(self, params: Params) -> tuple[float, float]:
        low, high = self._knobs.bounds.get("hot_neuron_threshold", (0, 1))
        smallest = params.model_copy(update={"cache_size": self._cache_sizes()[0]})
        high = min(high, self._fitter.highest_threshold(smallest))
        return max(low, min(self._fitter.least_threshold(params), high)), high

    def _suggest_memory(self, trial: Chooser, params: Params) -> Params:
        """The threshold up to the largest that fits, then the cache as a share of what is left."""
        fixed, (least, most) = self._knobs.fixed, self._cache_sizes()
        if "hot_neuron_threshold" not in fixed:
            low, high = self._thresholds(params)
            threshold = min(
                round(low + trial.suggest_float("hot_share", 0, 1) * (high - low), 4), high
            )
            params = params.model_copy(update={"hot_neuron_threshold": max(threshold, low)})
        if "cache_size" not in fixed:
            slot = self._fitter.memory.clustering(params.cluster_size).slot_bytes
            most = min(most, self._fitter.largest_cache(params))
            slack = trial.suggest_float("cache_slack", *_SLACK, log=True) - _SLACK[0]
            slots = round(most / slot * (1 - slack))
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
        self.lossless = lossless

    def __len__(self) -> int:
        return len(self._spaces)

    def default_point(self) -> Coordinates:
        """Where the budget is a coordinate, it is that of the default in a middling one."""
        space = self.lossless.within(sum(self.budgets) // 2) if self._shrinks else self.lossless
        return space.coordinates(space.default) | {"option": LOSSLESS, MEMORY_SHARE: 0.5}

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
