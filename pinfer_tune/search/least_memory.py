"""The least memory that reaches a speed: bisection on the best trial's knobs, then a proof."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.config import C
from pinfer_tune.search.confirming import LEAST_PAIRS, confirm, summary
from pinfer_tune.search.coordinates import MEMORY_SHARE, Coordinates, Point
from pinfer_tune.search.runner import Fault, Runner, TimeIsUp
from pinfer_tune.search.verdict import Verdict
from pinfer_tune.system.errors import DamagedStoreError, RunError

_STEPS, _MOST_RUNS = 6, 4  # of bisection, and in each
_MARGIN = 1.05  # a speed that only just reaches the goal could not be proved to
_ATTEMPTS = 3
_LEAST_RISE = 0.08  # of the memory share, after a failed proof
_GROWTH = 0.3  # of the way to the most


@dataclass
class Shrinking(Generic[C]):
    runner: Runner[C]
    goal: float  # tokens/s
    coordinates: Coordinates
    lossless: Coordinates  # for when those fail the quality budget

    def _at(self, share: float) -> C | None:
        params = self.runner.target.suggest(Point({**self.coordinates, MEMORY_SHARE: share}))
        return params if params and self.runner.trusts(params) else None

    def _reaches(self, share: float, runs: int) -> bool:
        speeds = []
        for _ in range(runs):
            params = self._at(share)
            if not params or isinstance(run := self.runner.trial(params, self.goal / 2), Fault):
                return False
            speeds.append(run.measured.tokens_per_s)
        return geometric_mean(speeds) >= _MARGIN * self.goal

    def bisect(self, until_s: float) -> float:
        runner, low, high = self.runner, 0.0, 1.0
        with runner.reporter.task("Shrinking the memory") as update, suppress(TimeIsUp):
            for step in range(_STEPS):
                if (affordable := (until_s - runner.clock.elapsed_s) / runner.run_s) < 1:
                    break
                middle, runs = (low + high) / 2, min(int(affordable / (_STEPS - step)), _MOST_RUNS)
                low, high = (low, middle) if self._reaches(middle, max(runs, 1)) else (middle, high)
                update((step + 1) / _STEPS)
        return high

    def _over_goal(self, runs: Sequence[Speed]) -> Ratio | None:
        """None unless the whole interval is above the goal."""
        if len(runs) < LEAST_PAIRS:
            return None
        ratio = paired_ratio([run.tokens_per_s for run in runs], [self.goal] * len(runs))
        return ratio if ratio.low >= 1 else None

    def _verified(self, share: float) -> C | None:
        try:
            with self.runner.clock.turn():
                params = self._at(share)
                return params and self.runner.target.verify(params, self.runner.clock.left_s)
        except DamagedStoreError:
            raise
        except RunError:
            return None

    def prove(self, share: float, until_s: float, most_pairs: int, control: Speed) -> Verdict[C]:
        """Each failure adds memory. The last attempt has all of it, and then comes the default."""
        runner, clock, defaults, best = self.runner, self.runner.clock, list[Speed](), 0.0
        for left in range(_ATTEMPTS, 0, -1):
            params, least_s = self._verified(share), 2 * LEAST_PAIRS * runner.run_s
            if not params and self.coordinates != self.lossless:
                self.coordinates = self.lossless
                share = self.bisect((2 * clock.elapsed_s + until_s) / 3)
                params = self._verified(share)
            span_s = max((until_s - clock.elapsed_s) / (left if share < 1 else 1), least_s)
            pairs = confirm(runner, params, min(clock.elapsed_s + span_s, until_s), most_pairs)
            defaults += pairs.default
            if params and (speedup := pairs.speedup(runner.objective)):
                measured, default = summary(pairs.rival), summary(pairs.default)
                if over := self._over_goal(pairs.rival):
                    return Verdict(params, measured, default, speedup, over_min_speed=over)
                best = max(best, measured.tokens_per_s)
            if share == 1:
                break
            share = 1 if left == 2 else min(share + max(_GROWTH * (1 - share), _LEAST_RISE), 1)
        default = summary(defaults or [control])
        kept = Verdict(runner.target.default, default, default)
        if over := self._over_goal(defaults):
            return replace(kept, over_min_speed=over)
        best = max(best, default.tokens_per_s)
        advice = (
            "give more --time" if best > self.goal else "lower --min-speed, or give more --memory"
        )
        return replace(kept, notes=(f"The best made {best:.3g}; {advice}.",), confirmed=False)
