"""Tries many configs on the cost model, to find the few that are worth measuring first."""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.predictor import Predictor
from pinfer_tune.cost.rates import device_rates
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.offloading import sharing_of
from pinfer_tune.engine.knobs import Params
from pinfer_tune.search.coordinates import MEMORY_SHARE, Coordinates, Point
from pinfer_tune.search.target import Screening
from pinfer_tune.targets.engine.variants import Variants

Niche = tuple[object, ...]

_MOST_CONFIGS, _MOST_REPEATS = 6000, 200
_FRESH_SHARE, _PARENTS = 0.25, 24
_SEEDS = 16
_SAMENESS = 0.04  # the penalty for a repeated trait: about the cost model's error for one
_CURVE_POINTS = 9
_IO_DEPTHS = (2, 4, 8, 16, 32)


class Modelled:
    """The cost model, for any config of any variant."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._parts: dict[tuple[str, str], tuple[Fitter, Predictor]] = {}

    def _part(self, params: Params) -> tuple[Fitter, Predictor]:
        prepared = self._variants.prepared_for(params)
        store, key = prepared.store, (prepared.store.folder.name, params.selector)
        if key not in self._parts:
            trace = prepared.trace_for(params.selector)
            rates = device_rates(prepared.backend, store.layout, store.folder.parent)
            model = CostModel(store.packing, params.selector, rates)
            self._parts[key] = prepared.fitter(), Predictor(model, trace)
        return self._parts[key]

    def rate(self, params: Params) -> float:
        """As Objective.rate would measure it."""
        (fitter, predictor), objective = self._part(params), self._variants.objective.name
        ranking = fitter.ranking(params.cluster_size)
        sharing = sharing_of(fitter, params)
        if objective == "ttft":
            return 1 / predictor.prompt_seconds(params, ranking, sharing)
        seconds = predictor.token_seconds(params, ranking, sharing)
        return 1 / float(np.quantile(seconds, 0.99) if objective == "p99" else seconds.mean())

    def memory_bytes(self, params: Params) -> int:
        return self._part(params)[0].plan(params).total_bytes


def predict(variants: Variants, configs: Sequence[Params]) -> list[float]:
    return list(map(Modelled(variants).rate, configs))


def _niche(params: Params, point: Coordinates) -> Niche:
    """Configs in one niche are alike, so the cost model probably errs alike for them."""
    prefetching = min(params.prefetch_depth, 2)
    pinning, deep = point.get("hot_share", 0) > 0.5, params.io_depth > 8
    kind = point.get("option"), params.accelerator
    return params.threads, kind, params.cluster_size, prefetching, pinning, deep


class _Population:
    def __init__(self, variants: Variants, default_rate: float, seed: int) -> None:
        self._variants, self._spaces, self._model = variants, variants.spaces(), Modelled(variants)
        self._random, default = random.Random(seed), self._spaces.default
        self._default = default_rate, self._model.memory_bytes(default)
        self._scale = default_rate / self._model.rate(default)  # a goal is a real speed
        self.values: dict[Params, float] = {}
        self._niches: dict[Niche, tuple[float, Coordinates]] = {}

    def _add(self, params: Params, point: Coordinates) -> None:
        objective = self._variants.objective
        size = self._model.memory_bytes(params) if objective.name == "memory" else 0
        value = objective.value(self._scale * self._model.rate(params), size, *self._default)
        self.values[params], niche = value, _niche(params, point)
        if value > self._niches.get(niche, (0, {}))[0]:
            self._niches[niche] = value, point

    def visit_starts(self) -> None:
        """Each variant's sound starts are modelled however short the time, so each gets a seed."""
        for start in self._spaces.starts():
            self.visit(start)

    def visit(self, coordinates: Coordinates) -> bool:
        """Models a point at every io_depth, which needs no other replay. False for a repeat."""
        params = self._spaces.suggest(point := Point(coordinates, self._random))
        if not params or params in self.values:
            return False
        self._add(params, point.chosen)
        low, high = self._variants.knobs.bounds.get("io_depth", (1, math.inf))
        for depth in _IO_DEPTHS if "io_depth" in point.chosen else ():
            other = params.model_copy(update={"io_depth": depth})
            if low <= depth <= high and other not in self.values:
                self._add(other, point.chosen | {"io_depth": depth})
        return True

    def best(self, count: int) -> list[Coordinates]:
        return [point for _, point in sorted(self._niches.values(), key=lambda n: -n[0])[:count]]

    def seeds(self) -> Iterator[Coordinates]:
        """The best of each niche. A trait that earlier seeds have counts against a later one.

        Every other seed has the default's threads, since the model misjudges threads most.
        """
        left, seen = dict(self._niches), Counter[tuple[int, object]]()

        def promise(niche: Niche) -> float:
            sameness = sum(math.sqrt(seen[trait]) for trait in enumerate(niche))
            return math.log(left[niche][0]) - _SAMENESS * sameness

        for index in range(min(_SEEDS, len(left))):
            usual = [n for n in left if index % 2 and n[0] == self._spaces.default.threads]
            niche = max(usual or left, key=promise)
            seen.update(enumerate(niche))
            yield left.pop(niche)[1]

    def candidates(self) -> Iterator[Coordinates]:
        """Points at random, and good ones with a few of their coordinates drawn anew."""
        while True:
            parents = self.best(_PARENTS)
            if not parents or self._random.random() < _FRESH_SHARE:
                yield {}
                continue
            child = dict(parents[int(len(parents) * self._random.random() ** 2)])
            for name in self._random.sample(
                sorted(child), min(len(child), self._random.randint(1, 3))
            ):
                del child[name]
            yield child

    def curve(self) -> Iterator[tuple[int, float]]:
        least, most = self._spaces.budgets[0], self._variants.space().within(1 << 60).budgets()[1]
        streaming = self._variants.space().within((least + most) // 2).starts()[0]
        best = streaming | {
            k: v for seed in self.best(1) for k, v in seed.items() if k != MEMORY_SHARE
        }
        for budget in np.unique(np.linspace(least, most, _CURVE_POINTS).astype(int)).tolist():
            if params := self._spaces.suggest(Point(best), budget):
                yield budget, self._scale * self._model.rate(params)


def screen(variants: Variants, default_rate: float, seconds: float, seed: int) -> Screening:
    """`default_rate` is a measured one, which the model is scaled to."""
    population = _Population(variants, default_rate, seed)
    started, repeats = time.monotonic(), 0
    population.visit_starts()
    for coordinates in population.candidates():
        repeats = 0 if population.visit(coordinates) else repeats + 1
        elapsed_s = time.monotonic() - started
        if (
            elapsed_s > seconds
            or len(population.values) >= _MOST_CONFIGS
            or repeats == _MOST_REPEATS
        ):
            break
    return Screening(
        list(population.seeds()), len(population.values), elapsed_s, list(population.curve())
    )
