"""What a search has shown."""

from dataclasses import dataclass

from pinfer_tune.engine.params import Params
from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import Measured

NO_CLAIM = Ratio(1, 1, 1, pairs=0)


@dataclass(frozen=True)
class Verdict:
    params: Params
    measured: Measured
    default: Measured
    speedup: Ratio = NO_CLAIM
    unproven: Ratio | None = None  # the rival's speed-up, where the default was kept
    over_min_speed: Ratio | None = None
    notes: tuple[str, ...] = ()
