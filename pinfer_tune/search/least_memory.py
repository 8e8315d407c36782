"""Finds the least memory that reaches a speed, by bisection on the best trial's budget."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.baseline import Baseline
from pinfer_tune.search.confirming import LEAST_PAIRS, run_pairs, summary
from pinfer_tune.search.coordinates import MEMORY_SHARE, Coordinates, Point
from pinfer_tune.search.outcomes import C, Fault, TimeIsUp, Trial, Verdict, best_trial
from pinfer_tune.search.runner import Runner

_STEPS, _MOST_RUNS = 6, 4  # of bisection, and in each step
_MARGIN = 1.05  # a speed that only just reaches the goal could not be confirmed
_ATTEMPTS = 3
# After a failed attempt, the share of memory goes this part of the way to 1, and at least so far.
_GROWTH, _LEAST_RISE = 0.3, 0.08


def find_least_memory(
    runner: Runner[C],
    baseline: Baseline[C],
    trials: Sequence[Trial[C]],
    race_ends_s: float,
    until_s: float,
    most_runs: int,
    most_pairs: int,
) -> Verdict[C]:
    """Each failed confirmation adds memory. The last has all of it, and then comes the default."""
    clock, goal = runner.clock, runner.objective.min_tokens_per_s or 0
    safe = [trial for trial in trials if not runner.target.traits(trial.params).risk]
    point, safe_point = (one.coordinates if one else {} for one in map(best_trial, (trials, safe)))
    runs = min(most_runs // _STEPS, _MOST_RUNS)
    share = _bisect(runner, point, goal, runs, (clock.elapsed_s + 2 * race_ends_s) / 3)

    default_runs, fastest = list[Speed](), 0.0
    for left in range(_ATTEMPTS, 0, -1):
        params, least_s = _verified(runner, point, share), 2 * LEAST_PAIRS * runner.run_s
        if not params and point != safe_point:
            point = safe_point
            share = _bisect(runner, point, goal, runs, (2 * clock.elapsed_s + until_s) / 3)
            params = _verified(runner, point, share)
        span_s = max((until_s - clock.elapsed_s) / (left if share < 1 else 1), least_s)
        pairs = run_pairs(runner, params, min(clock.elapsed_s + span_s, until_s), most_pairs)
        default_runs += pairs.default
        if params and (speedup := pairs.speedup(runner.objective)):
            measured, default = summary(pairs.rival), summary(pairs.default)
            if over := _over_goal(pairs.rival, goal):
                return Verdict(
                    params, measured, default, speedup, over_min_speed=over, runs=over.pairs
                )
            fastest = max(fastest, measured.tokens_per_s)
        if share == 1:
            break
        share = 1 if left == 2 else min(share + max(_GROWTH * (1 - share), _LEAST_RISE), 1)

    default = summary(default_runs or [baseline.latest])
    kept = Verdict(runner.target.default, default, default, runs=max(len(default_runs), 1))
    if over := _over_goal(default_runs, goal):
        return replace(kept, over_min_speed=over)
    fastest = max(fastest, default.tokens_per_s)
    advice = "give more --time" if fastest > goal else "lower --min-speed, or give more --memory"
    return replace(kept, notes=(f"The best made {fastest:.3g}; {advice}.",), confirmed=False)


def _bisect(
    runner: Runner[C], point: Coordinates, goal: float, most_runs: int, until_s: float
) -> float:
    """The least share of memory in which the point's knobs were seen to reach the goal."""
    low, high = 0.0, 1.0
    with runner.reporter.task("Shrinking the memory") as update, suppress(TimeIsUp):
        for step in range(_STEPS):
            if (affordable := (until_s - runner.clock.elapsed_s) / runner.run_s) < 1:
                break
            middle, runs = (low + high) / 2, min(int(affordable / (_STEPS - step)), most_runs)
            reached = _reaches(runner, _config(runner, point, middle), goal, max(runs, 1))
            low, high = (low, middle) if reached else (middle, high)
            update((step + 1) / _STEPS)
    return high


def _config(runner: Runner[C], point: Coordinates, share: float) -> C | None:
    params = runner.target.suggest(Point({**point, MEMORY_SHARE: share}))
    return params if params and runner.trusts(params) else None


def _reaches(runner: Runner[C], params: C | None, goal: float, runs: int) -> bool:
    speeds = []
    for _ in range(runs):
        if not params or isinstance(run := runner.trial(params, goal / 2), Fault):
            return False
        speeds.append(run.measured.tokens_per_s)
    return geometric_mean(speeds) >= _MARGIN * goal


def _verified(runner: Runner[C], point: Coordinates, share: float) -> C | None:
    params = _config(runner, point, share)
    verified = runner.verify(params, runner.clock.left_s) if params else None
    return None if isinstance(verified, Fault) else verified


def _over_goal(runs: Sequence[Speed], goal: float) -> Ratio | None:
    """The runs' speed over the goal, or None unless its whole interval is above 1."""
    if len(runs) < LEAST_PAIRS:
        return None
    ratio = paired_ratio([run.tokens_per_s for run in runs], [goal] * len(runs))
    return ratio if ratio.low >= 1 else None
