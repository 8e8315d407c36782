"""Runs the default config again and again, to follow the machine as it warms, heats or drifts."""

import math
from typing import Generic

from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.outcomes import C, Fault, Run
from pinfer_tune.search.runner import Runner

_STEADY = 1.05  # a run that beats all before it by less shows that warming is over
_MOST_WARM_UPS = 8
_NEW_WEIGHT = 0.35  # one run is noisy too, so it moves the estimate only this part of the way
_JUMP = math.log(1.3)  # two runs in a row that are this far off move it all the way


class Baseline(Generic[C]):
    def __init__(self, runner: Runner[C], first: Speed) -> None:
        """`first` is a run of the default, which may be cold and short."""
        self._runner, self.latest = runner, first
        self.rates: list[float] = []
        self.rate = runner.objective.rate(first)  # what the default would make now

    def _measure(self) -> float | None:
        result = self._runner.trial(self._runner.target.default)
        if isinstance(result, Fault):
            self._runner.reporter.note(f"A run of the default failed ({result}).")
            return None
        self.latest = result.measured
        self.rates.append(self._runner.rate(result))
        return self.rates[-1]

    def warm_up(self, until_s: float) -> None:
        """Runs at least once, and until runs stop getting faster or the clock reaches `until_s`."""
        best = self.rate
        for _ in range(_MOST_WARM_UPS):
            if rate := self._measure():
                steady, best, self.rate = rate < _STEADY * best, max(best, rate), rate
                if steady and len(self.rates) > 1:
                    self.rate = math.sqrt(rate * self.rates[-2])
                    return
            if self._runner.clock.elapsed_s + self._runner.run_s > until_s:
                return

    def update(self) -> None:
        changes: list[float] = []
        while len(changes) < 2 and (rate := self._measure()):
            changes.append(math.log(rate / self.rate))
            if abs(changes[-1]) < _JUMP:
                break
        if changes:
            jumped = min(changes) >= _JUMP or max(changes) <= -_JUMP
            self.rate *= math.exp((1 if jumped else _NEW_WEIGHT) * sum(changes) / len(changes))

    def value(self, run: Run) -> float:
        """How many times better a run is than the default would be now."""
        return self._runner.objective.value(
            self._runner.rate(run),
            run.measured.peak_rss_bytes,
            self.rate,
            self.latest.peak_rss_bytes,
        )
