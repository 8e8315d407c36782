"""The parts that a report is made of, and the figure that it plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.objective import Objective
from pinfer_tune.results.tuned import AnyTuned

_LATENCIES = {"p99": "p99 latency, ms", "ttft": "first token, ms"}


@dataclass(frozen=True)
class Metric:
    """The objective as a reader sees it: tokens/s, or a latency in milliseconds."""

    name: str
    objective: Objective

    @classmethod
    def of(cls, tuned: AnyTuned) -> "Metric":
        name = _LATENCIES.get(tuned.search.objective, "tokens/s")
        objective = Objective(tuned.search.objective, tuned.search.min_tokens_per_s)
        return cls(f"{name} ({tuned.label})" if tuned.label else name, objective)

    def of_rate(self, rate: float) -> float:
        return 1000 / rate if self.objective.name in _LATENCIES else rate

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
