"""What a search needs of the thing that it tunes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pinfer_tune.engine.params import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.search.coordinates import Chooser


@dataclass(frozen=True)
class Run:
    measured: Measured
    cut_short: bool = False
    deviation: float | None = None  # of its outputs from the default's, as a relative error


class Target(Protocol):
    """A run that goes wrong raises RunError, or one of its kinds."""

    @property
    def default(self) -> Params: ...

    def suggest(self, chooser: Chooser) -> Params | None:
        """None for a point that cannot run."""

    def trial(self, params: Params, timeout_s: float, least_tokens_per_s: float) -> Run:
        """A run that helps to choose. It may be cut short if it is plainly too slow."""

    def confirm(self, params: Params, timeout_s: float) -> Run:
        """A run on text that had no part in choosing."""

    def predict(self, configs: Sequence[Params], timeout_s: float) -> Sequence[float] | None:
        """Modelled rates, if it has a model."""

    def verify(self, params: Params, timeout_s: float) -> Params:
        """Holds a config to the quality budget. It may turn a lossy knob back to do so."""

    def verifying_runs(self, params: Params) -> float:
        """About how many runs' time `verify` takes."""
