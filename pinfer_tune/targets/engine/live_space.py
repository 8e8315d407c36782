"""The configs that one open engine can run: a base config, with other values of its live knobs."""

import sys
from dataclasses import dataclass

from pinfer_tune.engine.knobs import Params
from pinfer_tune.search.coordinates import Chooser, Coordinates, Point
from pinfer_tune.system.units import KIB, MIB
from pinfer_tune.targets.engine.space import Space

# A trace cannot tell what these gain. The other live knobs are counted, or are for prompts.
TIMED_KNOBS = ("prefetch_depth", "prefetch_quota", "io_depth", "merge_size", "threads")

# The seeds change one thing at a time. A prefetch is a depth, and a share of a layer's need.
_PREFETCHES = (
    (0, 1), (1, 1 / 4), (1, 1), (2, 1 / 4), (1, 1 / 8), (1, 1 / 2), (2, 1 / 8), (2, 1 / 2),
    (3, 1 / 4), (2, 1), (3, 1 / 8),
)  # fmt: skip
_IO_DEPTHS, _MERGE_SIZES = (32, 4, 16, 2, 8), (32 * KIB, MIB)


@dataclass(frozen=True)
class LiveSpace:
    space: Space
    base: Params
    with_threads: bool  # only the native backend can change them

    def _names(self) -> list[str]:
        return [name for name in TIMED_KNOBS if self.with_threads or name != "threads"]

    def suggest(self, chooser: Chooser) -> Params | None:
        return self.space.refitted(self.space.vary(chooser, self.base, self._names()))

    def __contains__(self, params: Params) -> bool:
        varied = self.base.model_copy(
            update=params.model_dump(include={*self._names(), "prefill_threads"})
        )
        return params == self.space.refitted(varied)

    @property
    def is_empty(self) -> bool:
        self.suggest(point := Point({}))
        return not point.chosen

    def largest(self) -> Params:
        """What to open the engine with, since it cannot add threads later."""
        most = dict.fromkeys(("threads", "io_depth"), sys.maxsize)
        return self.suggest(Point(self.space.coordinates(self.base) | most)) or self.base

    def seeds(self) -> list[Coordinates]:
        prefetches = [{"prefetch_depth": d, "prefetch_share": share} for d, share in _PREFETCHES]
        others: list[Coordinates] = [{"io_depth": depth} for depth in _IO_DEPTHS]
        others += ({"merge_size": size} for size in _MERGE_SIZES)
        changes = [{}, *self.space.fewer_threads(), *prefetches[:3], *others, *prefetches[3:]]
        return [self.space.coordinates(self.base) | change for change in changes]
