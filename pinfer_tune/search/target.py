"""What a search needs of the thing that it tunes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.config import C
from pinfer_tune.search.coordinates import Chooser


@dataclass(frozen=True)
class Run:
    measured: Speed
    cut_short: bool = False
    deviation: float | None = None  # of its outputs from the default's, as a relative error


class Target(Protocol[C]):
    """A run that goes wrong raises RunError, or one of its kinds."""

    @property
    def default(self) -> C: ...

    def suggest(self, chooser: Chooser) -> C | None:
        """None for a point that cannot run."""

    def trial(self, params: C, timeout_s: float, least_tokens_per_s: float) -> Run:
        """A run that helps to choose. It may be cut short if it is plainly too slow."""

    def confirm(self, params: C, timeout_s: float) -> Run:
        """A run on text that had no part in choosing."""

    def predict(self, configs: Sequence[C], timeout_s: float) -> Sequence[float] | None:
        """Modelled rates, if it has a model."""

    def verify(self, params: C, timeout_s: float) -> C:
        """Holds a config to the quality budget. It may turn a lossy knob back to do so."""

    def verifying_runs(self, params: C) -> float:
        """About how many runs' time `verify` takes."""
