"""The parts that a report is made of, and the figure that it plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.objective import WORKLOAD_OBJECTIVES, Objective
from pinfer_tune.results.tuned import AnyTuned

_NAMES = {
    "p99": "p99 latency, ms",
    "ttft": "first token, ms",
    "latency": "whole request, s",
    "throughput": "tokens/s of all clients",
}
_UNITS_PER_S = {"p99": 1000, "ttft": 1000, "latency": 1}


@dataclass(frozen=True)
class Metric:
    """The objective as a reader sees it: tokens/s, or a latency."""

    name: str
    objective: Objective

    @classmethod
    def of(cls, tuned: AnyTuned) -> "Metric":
        name = _NAMES.get(tuned.search.objective, "tokens/s")
        objective = Objective(tuned.search.objective, tuned.search.min_tokens_per_s)
        return cls(f"{name} ({tuned.label})" if tuned.label else name, objective)

    def of_rate(self, rate: float) -> float:
        units = _UNITS_PER_S.get(self.objective.name)
        return units / rate if units else rate

    def is_in(self, measured: Speed) -> bool:
        """A short trial times no whole request."""
        return self.objective.name not in WORKLOAD_OBJECTIVES or bool(measured.request_latency_s)

    def of_run(self, measured: Speed) -> float:
        return self.of_rate(self.objective.rate(measured))


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    table: Table
    charts: Sequence[Element] = ()
    wide: bool = False
