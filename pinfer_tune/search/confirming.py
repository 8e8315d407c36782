"""The last stage: one rival against the default, in fresh pairs that choose nothing else."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio, rounds
from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.config import C
from pinfer_tune.search.objective import Objective
from pinfer_tune.search.runner import Fault, Runner, TimeIsUp

LEAST_PAIRS = 3
_DEFAULT_ALONE = 4  # runs, where it has no rival
# Stopping on the interval's width, and never on its place, adds no false claims to speak of.
_NARROW, _NARROW_PAIRS = 1.04, 8
_MOST_FAULTS = 1


@dataclass
class Pairs:
    default: list[Speed] = field(default_factory=list)
    rival: list[Speed] = field(default_factory=list)  # none, or one for each of the default's
    fault: Fault | None = None  # that put the rival out

    def speedup(self, objective: Objective) -> Ratio | None:
        if self.fault or len(self.rival) < LEAST_PAIRS:
            return None
        rates = ([objective.rate(run) for run in side] for side in (self.rival, self.default))
        return paired_ratio(*rates)


def summary(runs: Sequence[Speed]) -> Speed:
    """The counters are the same in every run; times and memory are not."""
    middle = sorted(runs, key=lambda run: run.tokens_per_s)[len(runs) // 2]
    means = {
        name: geometric_mean([getattr(run, name) for run in runs])
        for name in ("tokens_per_s", "latency_p99_s", "time_to_first_token_s")
        if getattr(middle, name)
    }
    peak = max(run.peak_rss_bytes for run in runs)
    return middle.model_copy(update={**means, "peak_rss_bytes": peak})


def confirm(runner: Runner[C], rival: C | None, until_s: float, most_pairs: int) -> Pairs:
    clock, pairs, faults = runner.clock, Pairs(), 0
    sides, most = (
        [runner.target.default, *filter(None, [rival])],
        most_pairs if rival else _DEFAULT_ALONE,
    )
    results = rounds([partial(runner.confirm, side) for side in sides], least=most, most=most)
    started = clock.elapsed_s
    with runner.reporter.task("Confirming") as update, suppress(TimeIsUp):
        for done in range(most):
            if done and clock.elapsed_s + (clock.elapsed_s - started) / done > until_s:
                break
            with clock.turn():
                default, *others = next(results)
            if others and isinstance(others[0], Fault):
                faults += 1
                if faults > _MOST_FAULTS or others[0].kind == "wrong_answer":
                    pairs.fault = others[0]
                    break
            if failed := [run for run in (default, *others) if isinstance(run, Fault)]:
                runner.reporter.note(f"A confirming run failed ({failed[0]}).")
                continue
            for side, run in zip((pairs.default, pairs.rival), (default, *others), strict=False):
                assert not isinstance(run, Fault)
                side.append(run.measured)
            by_time = (clock.elapsed_s - started) / max(until_s - started, 1e-3)
            update(max(by_time, (done + 1) / most), f"round {done + 1}")
            ratio = pairs.speedup(runner.objective)
            if ratio and ratio.pairs >= _NARROW_PAIRS and ratio.high / ratio.low < _NARROW:
                break
    return pairs
