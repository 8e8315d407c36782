"""Settles what a trace can count exactly: the cache's policy, its half-life, and the hot set.

These knobs change only which clusters are missed, so the fewest bytes are the best. A short run
could not tell, since a few percent are lost in its noise.
"""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from pinfer_tune.cost.replay import replay
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import REPLAYED_TOKENS
from pinfer_tune.engine.trace import Trace
from pinfer_tune.search.coordinates import Coordinates, Point
from pinfer_tune.search.target import Screening
from pinfer_tune.targets.engine.variants import Variants

_POLICIES: list[Coordinates] = [
    *({"cache_policy": "decay", "cache_window_size": size} for size in (64, 32, 16, 8, 4)),
    *({"cache_policy": "window", "cache_window_size": size} for size in (64, 16)),
    {"cache_policy": "lru"},
]
_HOT_SHARES: list[Coordinates] = [{"hot_share": share} for share in (0, 0.9, 0.6, 0.3)]
# The share of the bytes that a change must save. A hot set also suits other text less well.
_POLICY_SAVING, _HOT_SAVING = 0.005, 0.03
_MOST_CLUSTER_STEPS = 4


def missed_bytes(fitter: Fitter, trace: Trace, params: Params) -> float:
    """For each token once the cache has warmed, by replaying a trace through the cache's code."""
    if trace.width == 1:  # single neurons take far longer to replay
        trace = trace.first(REPLAYED_TOKENS)
    size, params = params.cluster_size, params.model_copy(update={"prefetch_depth": 0})
    work = replay(trace, fitter.memory.clustering(size), fitter.ranking(size), params)
    by_token = work.read_bytes.sum(axis=1)
    return float(by_token[len(by_token) // 4 :].mean())


class _Counter:
    """Counts the bytes that configs miss, each of them once."""

    def __init__(self, variants: Variants, seconds: float) -> None:
        self._variants, self.spaces = variants, variants.spaces()
        self._parts: dict[tuple[str, str], tuple[Fitter, Trace]] = {}
        self.counted: dict[Params, float] = {}
        self._deadline = time.monotonic() + seconds

    def missed_bytes(self, params: Params) -> float:
        if params.hot_neuron_threshold == 1:
            return 0
        params = params.model_copy(update={"prefetch_depth": 0})
        if params not in self.counted:
            self.counted[params] = missed_bytes(*self._part(params), params)
        return self.counted[params]

    def _part(self, params: Params) -> tuple[Fitter, Trace]:
        prepared = self._variants.prepared_for(params)
        key = prepared.store.folder.name, params.selector
        if key not in self._parts:
            self._parts[key] = prepared.fitter(), prepared.trace_for(params.selector)
        return self._parts[key]

    def _bytes_at(self, start: Coordinates, change: Coordinates) -> float:
        params = self.spaces.suggest(Point(start | change))
        pins_more = change.get("hot_share", 0) > start["hot_share"]
        if not params or (pins_more and self._starves_reads(params)):
            return math.inf
        return self.missed_bytes(params)

    def _starves_reads(self, params: Params) -> bool:
        """Without room for two layers' needs, reads cannot overlap compute. No count shows it."""
        packing = self._variants.prepared.store.packing
        layer_bytes = packing.active_record_bytes / len(packing.layouts)
        return params.cache_size < 2 * layer_bytes and not packing.model.rectified

    def best(
        self, start: Coordinates, changes: Sequence[Coordinates], saving: float
    ) -> Coordinates:
        """The start with the change that saves most, if that saves enough and time is left."""
        if time.monotonic() > self._deadline:
            return start
        best, least = start, (1 - saving) * self._bytes_at(start, {})
        for change in changes:
            if time.monotonic() < self._deadline and self._bytes_at(start, change) < least:
                best, least = start | change, self._bytes_at(start, change)
        return best

    def settle(self, start: Coordinates) -> Coordinates:
        point = self.best(start, _POLICIES, _POLICY_SAVING)
        pinned = self.best(point, _HOT_SHARES, _HOT_SAVING)
        return point if pinned == point else self.best(pinned, _POLICIES, _POLICY_SAVING)


def _other_cluster_sizes(start: Coordinates) -> Iterator[Coordinates]:
    """Which is best depends on the disk's speed at each size of read, so real runs must tell."""
    for step in range(1, _MOST_CLUSTER_STEPS + 1):
        for index in (start["cluster_index"] - step, start["cluster_index"] + step):
            if index >= 0:
                yield start | {"cluster_index": index}


def screen(variants: Variants, seconds: float) -> Screening:
    started, counter = time.monotonic(), _Counter(variants, seconds)
    spaces = counter.spaces
    improved = counter.settle(spaces.default_point())
    policy = {name: improved[name] for name in ("cache_policy", "cache_window_size")}

    starts = [start | policy for start in spaces.starts()]
    firsts = [counter.best(one, _HOT_SHARES, _HOT_SAVING) for one in starts[: len(spaces)]]
    sizes = (counter.best(x, _HOT_SHARES, _HOT_SAVING) for x in _other_cluster_sizes(firsts[-1]))
    mixed = zip_longest(starts[len(spaces) :], sizes)
    seeds = firsts + [seed for pair in mixed for seed in pair if seed]

    best = spaces.suggest(Point(improved)) or spaces.default
    before = counter.missed_bytes(spaces.default)
    return Screening(
        seeds=seeds,
        settled=policy,
        improved=improved,
        missing=counter.missed_bytes(best) / before if before else 1,
        configs=len(counter.counted),
        elapsed_s=time.monotonic() - started,
    )
