"""The best trials run again, and the slower half leaves after each heat."""

import math
import statistics
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Generic

from pinfer_tune.measure.paired import rounds
from pinfer_tune.search.outcomes import C, Fault, TimeIsUp, Trial
from pinfer_tune.search.runner import Runner

_MOST_FINALISTS = 32
_MOST_FAULTS = 1  # the system may kill any one process


def merits(trials: Iterable[Trial[C]]) -> dict[C, float]:
    """Each config's log value."""
    return {t.params: math.log(t.value) for t in trials if t.value and t.outcome == "ok"}


def _finalists(most: int, runs: float) -> int:
    """As many as can each run once in the first heat, with the runs shared evenly among heats."""
    counts = range(2, min(most, _MOST_FINALISTS) + 1)
    return max((n for n in counts if n * math.ceil(math.log2(n)) <= runs), default=1)


class _Race(Generic[C]):
    def __init__(self, runner: Runner[C], logs: dict[C, list[float]], until_s: float) -> None:
        self._runner, self._logs, self._until_s = runner, logs, until_s
        self._faults = dict.fromkeys(logs, 0)
        self.alive, self.out, self.runs = list(logs), list[C](), 0

    def _disqualified(self, params: C, fault: Fault) -> bool:
        self._faults[params] += 1
        self._runner.reporter.note(f"A finalist's run failed ({fault}).")
        return fault.kind == "wrong_answer" or self._faults[params] > _MOST_FAULTS

    def heat(self, count: int) -> None:
        runner, entered = self._runner, list(self.alive)

        def run(params: C) -> float | None:
            if params not in self.alive:
                return None
            self.runs += 1
            if not isinstance(result := runner.trial(params), Fault):
                return math.log(runner.rate(result))
            if self._disqualified(params, result):
                self.alive.remove(params)
            return None

        results = rounds(
            [partial(run, p) for p in entered], least=count, most=count, seed=self.runs
        )
        for _ in range(count):
            if runner.clock.elapsed_s + (len(self.alive) - 0.5) * runner.run_s > self._until_s:
                return
            with runner.clock.turn():
                ran = {
                    p: log for p, log in zip(entered, next(results), strict=True) if log is not None
                }
            # Subtracting the round's mean surprise removes the machine's drift.
            offset = sum(log - self.score(p) for p, log in ran.items()) / max(len(ran), 1)
            for params, log in ran.items():
                self._logs[params].append(log - offset)

    def score(self, params: C) -> float:
        return statistics.fmean(self._logs[params])

    def halve(self) -> None:
        self.alive.sort(key=self.score, reverse=True)
        kept = math.ceil(len(self.alive) / 2)
        self.alive, self.out = self.alive[:kept], self.alive[kept:] + self.out


def race(runner: Runner[C], merit: Mapping[C, float], until_s: float, most_runs: int) -> list[C]:
    """The configs from the best down, less any that proved faulty."""
    ranked, clock = sorted(merit, key=merit.__getitem__, reverse=True), runner.clock

    def runs_left(made: int) -> float:
        return min((until_s - clock.elapsed_s) / runner.run_s, most_runs - made)

    count = _finalists(len(ranked), planned := runs_left(0))
    state = _Race(runner, {params: [merit[params]] for params in ranked[:count]}, until_s)
    with runner.reporter.task("Racing the finalists") as update, suppress(TimeIsUp):
        while len(state.alive) > 1:
            heats = math.ceil(math.log2(len(state.alive)))
            update(state.runs / planned, f"{len(state.alive)} left")
            state.heat(max(int(runs_left(state.runs) / heats / len(state.alive)), 1))
            state.halve()
    return state.alive + state.out + ranked[count:]
