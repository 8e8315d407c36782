"""All that a report is made from, and the parts that it is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from pinfer_tune.engine.clusters import Ranking
from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.tuned import AnyTuned, Tuned
from pinfer_tune.search.objective import Objective
from pinfer_tune.search.study import Trial
from pinfer_tune.targets.engine.seeds import Screening

_LATENCIES = {"p99": "p99 latency, ms", "ttft": "first token, ms"}


@dataclass(frozen=True)
class Findings:
    tuned: AnyTuned
    out: Path
    trials: Sequence[Trial[Any]]
    controls: Sequence[float]  # the default's rates, through the search
    predicted: Mapping[Any, float]  # modelled rates, by config
    screening: Screening | None

    @property
    def metric(self) -> str:
        """The name of what `figure` gives."""
        name = _LATENCIES.get(self.tuned.search.objective, "tokens/s")
        return f"{name} ({self.tuned.label})" if self.tuned.label else name

    def of_rate(self, rate: float) -> float:
        return 1000 / rate if self.tuned.search.objective in _LATENCIES else rate

    def rate(self, measured: Speed) -> float:
        search = self.tuned.search
        return Objective(search.objective, search.min_tokens_per_s).rate(measured)

    def figure(self, measured: Speed) -> float:
        return self.of_rate(self.rate(measured))

    @property
    def runs(self) -> list[tuple[Trial[Any], Speed]]:
        return [(trial, trial.measured) for trial in self.trials if trial.measured]


@dataclass(frozen=True)
class EngineFindings(Findings):
    tuned: Tuned
    default_memory: MemoryPlan
    ranking: Ranking  # of the tuned config's clusters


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
