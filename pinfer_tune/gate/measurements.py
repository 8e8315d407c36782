"""What was measured in each run of the baseline and the candidate, which are the two sides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.gate.result import Check, Kind, Verdict

SCHEMA_VERSION = 2
EXTRA_INFO_KEY = "pinfer_tune"

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class BudgetUse(_Stored):
    value: float
    budget: Amount


class WeightPrecision(_Stored):
    quant: str
    error: Amount | None = None  # the RMS change from packing, over the weights' RMS, if known


class Facts(_Stored):
    """The results that need no statistics. A pytest benchmark keeps them in its `extra_info`."""

    schema_version: int = SCHEMA_VERSION
    counters: dict[str, Amount] = {}
    budgets: dict[str, BudgetUse] = {}
    work: str | None = None  # a digest of the inputs, such as the weights and the tokens
    label: str | None = None  # a caveat on the speed, such as "synthetic"
    packed: WeightPrecision | None = None


@dataclass(frozen=True)
class Timing:
    metric: str
    value: float  # more than 0; NaN if a saved run was too short to give one
    higher_is_better: bool = False
    best: float | None = None  # the value in the fastest round of a saved run
    turns: tuple[float, ...] = ()  # the value in each turn, if the sides took turns


@dataclass(frozen=True)
class Measurement:
    """One benchmark in one run."""

    timing: Timing
    facts: Facts = field(default_factory=Facts)
    quality_failure: str | None = None  # why another runtime failed its own quality check
    kv_cache_bits: float | None = None  # per value, from llama-bench


Run = dict[str, Measurement]  # by benchmark name


@dataclass(frozen=True)
class Benchmark:
    """All the measurements of one benchmark, on each side."""

    name: str
    baseline: list[Measurement]
    candidate: list[Measurement]

    @property
    def sides(self) -> tuple[list[Measurement], list[Measurement]]:
        return self.baseline, self.candidate

    @property
    def timing_metric(self) -> str:
        return (self.baseline or self.candidate)[0].timing.metric

    @property
    def why_incomparable(self) -> str | None:
        if not self.candidate:
            return "it is missing from the candidate"
        if len({one.facts.work for one in self.baseline + self.candidate} - {None}) > 1:
            return "the two sides ran on other weights or tokens"
        return None

    def counter_values(self, metric: str) -> list[set[float]]:
        """The distinct values of a counter, on each side."""
        return [
            {one.facts.counters[metric] for one in side if metric in one.facts.counters}
            for side in self.sides
        ]

    def check(self, metric: str, kind: Kind, verdict: Verdict, **details: Any) -> Check:
        return Check(benchmark=self.name, metric=metric, kind=kind, verdict=verdict, **details)

    def untimed(self, reason: str, verdict: Verdict = "incomparable") -> Check:
        """The check for a timing that could not be compared."""
        return self.check(self.timing_metric, "timing", verdict, reason=reason)


def group_by_benchmark(baseline: Sequence[Run], candidate: Sequence[Run]) -> dict[str, Benchmark]:
    benchmarks = {name: Benchmark(name, [], []) for run in (*baseline, *candidate) for name in run}
    for side, runs in enumerate((baseline, candidate)):
        for run in runs:
            for name, measurement in run.items():
                benchmarks[name].sides[side].append(measurement)
    return benchmarks
