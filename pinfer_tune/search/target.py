"""What a search needs of the thing that it tunes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from pinfer_tune.measure.device import disk_of, this_device
from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.tuned import AnyTuned, Search
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser, Coordinates
from pinfer_tune.search.outcomes import C, Run, Traits, Trial, Verdict
from pinfer_tune.system.units import GIB


@dataclass(frozen=True)
class Screening:
    """What counting found, without running anything."""

    seeds: list[Coordinates]  # the points to measure first
    settled: Coordinates  # the values that no trial needs to vary
    improved: Coordinates  # the default, with all that counting would change
    missing: float  # its missed bytes, over the default's
    configs: int  # how many were counted
    elapsed_s: float

    @property
    def sentence(self) -> str:
        found = f"the best misses {1 - self.missing:.1%} fewer bytes than the default"
        found = found if self.missing < 1 else "none misses fewer bytes than the default"
        return f"The trace counted {self.configs} configs in {self.elapsed_s:.1f} s: {found}."


class ShortTrials(Protocol[C]):
    """The configs around one, which a process that stays open can measure quickly."""

    def seeds(self) -> Sequence[Coordinates]: ...

    def suggest(self, chooser: Chooser) -> C | None: ...

    def covers(self, params: C) -> bool: ...

    def trial(self, params: C, timeout_s: float) -> Run:
        """The run has a `speedup`. A fault leaves the next trial unharmed."""

    def close(self) -> None:
        """Frees its memory, which any other run needs."""


class Target(Protocol[C]):
    """A space of configs, and a way to measure one. A run that goes wrong raises a RunError.

    The methods are in the order in which a search first calls them. A target that inherits from
    this class counts nothing, has no short trials and no special traits,
    unless it overrides those methods.
    """

    default: C
    # These two are known after the first run.
    fresh_share: float = 1  # of the time for choosing: for fresh runs, and not for short trials
    wanted_pairs: int = 0  # of confirming runs, for the stated speed to rest on enough work

    def first_run(self, clock: Clock) -> tuple[Speed, float]:
        """Runs and checks the default. Returns its speed, and the seconds that a run will take.

        If the default cannot run, a config that can may take its place. It may also tell the
        clock how much time the search needs.
        """

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The study's identity, and the attributes that people see in the database.

        Trials are reused only where the identity is the same. The search adds the code's digest.
        """

    def starts(self) -> Sequence[Coordinates]:
        """The points to measure first, unless `screen` finds better ones."""

    def screen(self, seconds: float, timeout_s: float) -> Screening | None:
        """Counts what it can of many configs, for about so many seconds."""
        return None

    def suggest(self, chooser: Chooser) -> C | None:
        """The config at the point that `chooser` picks, or None if it cannot run."""

    def traits(self, params: C) -> Traits:
        return Traits()

    def trial(self, params: C, timeout_s: float, least_tokens_per_s: float) -> Run:
        """A run that helps to choose. It may be cut short if it is plainly too slow."""

    def short_trials(
        self, around: C, screening: Screening | None, seconds: float
    ) -> ShortTrials[C] | None:
        """For about so many seconds in all. `around` is the default, or the fresh runs' winner.

        Speed-ups are over that config.
        """
        return None

    def verifying_runs(self, params: C) -> float:
        """About how many runs' time `verify` takes."""

    def verify(self, params: C, timeout_s: float) -> C:
        """Checks a finalist's quality. Returns it, or a more cautious config that passes."""

    def confirm(self, params: C, timeout_s: float, pair: int) -> Run:
        """A run on text that had no part in choosing. Both runs of a pair do the same work."""

    def result(
        self, verdict: Verdict[C], search: Search, trials: Sequence[Trial[C]]
    ) -> tuple[AnyTuned, Mapping[str, Path]]:
        """The contents of tuned.json, and the files that must lie beside it, by their names."""


def device_kind(folder: Path) -> dict[str, Any]:
    """The device, for a study's identity. Identical ones may report slightly different memory."""
    device = asdict(this_device())
    memory_gib = round(2 * device.pop("memory_bytes") / GIB) / 2
    return device | {"memory_gib": memory_gib, "disk": disk_of(folder)}
