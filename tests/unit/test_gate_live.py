"""The statistics of live comparisons, on simulated sides."""

import math
import random
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

from pinfer_tune.gate import intervals, live
from pinfer_tune.gate.measurements import BudgetUse, Facts, Measurement, Timing
from pinfer_tune.gate.result import worst_verdict
from pinfer_tune.gate.thresholds import Thresholds, parse_thresholds
from pinfer_tune.system.progress import Reporter


class Machine:
    """Every run takes a second of its clock."""

    def __init__(self, seed=0):
        self.now, self.order, self.chance = 0.0, [], np.random.default_rng(seed)

    def awake_s(self):
        return self.now

    def watching(self):
        return nullcontext()

    def unpaused(self, measure):
        return measure()

    def side(self, role, costs, noise=lambda machine: 1, facts=lambda: Facts()):
        def run(wanted, timeout_s):
            self.now += 1
            self.order.append((role, wanted))
            return {
                name: Measurement(Timing("time_s", cost * noise(self)), facts())
                for name, cost in costs.items()
                if wanted is None or name in wanted
            }

        return run


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(live, "pauses", machine)
    monkeypatch.setattr(live, "random", random.Random(0))
    return machine


def compare_sides(baseline, candidate, *thresholds, time_s=60, timings=True):
    limits = Thresholds(*parse_thresholds(thresholds), timings=timings)
    return live.compare_live(
        live.one_after_the_other(baseline, candidate), live.RunSettings(limits, time_s, Reporter())
    )


def verdicts(machine, before, after, noise, runs):
    sides = machine.side("a", before, noise), machine.side("b", after, noise)
    return Counter(worst_verdict(compare_sides(*sides).checks) for _ in range(runs))


def normal(machine):
    return math.exp(machine.chance.normal(0, 0.02))


def bursty(machine):
    return normal(machine) * (2 if machine.chance.random() < 0.08 else 1)


def drifting(machine):
    return normal(machine) * (1.5 + math.sin(machine.now / 40))


@pytest.mark.parametrize("noise", [normal, bursty, drifting])
def test_the_same_passes_and_a_slowdown_is_caught(machine, noise):
    same = verdicts(machine, {"x": 1}, {"x": 1}, noise, 100)
    assert same["regression"] == 0
    assert same["pass"] >= 80
    assert verdicts(machine, {"x": 1}, {"x": 1.15}, noise, 100)["regression"] >= 90


@pytest.mark.parametrize("benchmarks", [1, 20])
def test_at_the_threshold_repeated_looks_and_many_benchmarks_keep_the_risk(machine, benchmarks):
    """The hardest case: every benchmark is as slow as is allowed. One side has half the risk."""
    runs, names = 1000 // (1 + benchmarks // 2), list(map(str, range(benchmarks)))
    sides = dict.fromkeys(names, 1), dict.fromkeys(names, 1.05)
    most = intervals.RISK / 2 * runs
    assert verdicts(machine, *sides, normal, runs)["regression"] <= most + 2 * most**0.5


def test_an_interval_is_students_until_pairs_are_trimmed():
    found = intervals.paired([0.1, 0.2, 0.3, 0.4, 0.5], benchmarks=1, last=True)
    assert (found.centre, found.margin) == pytest.approx((0.3, 3.495 * 0.0707), rel=1e-3)
    spoilt = intervals.paired([-3, *[0.1, 0.11] * 4, 5], benchmarks=1, last=True)
    assert spoilt.centre == pytest.approx(0.105)
    assert spoilt.margin < 0.01


def test_pairs_take_either_order_and_a_settled_benchmark_runs_no_more(machine):
    costs = {"steady": 1, "close": 1}
    sides = machine.side("a", costs, normal), machine.side("b", costs | {"close": 1.05}, normal)
    steady, close = compare_sides(*sides, "steady=50%").checks
    assert (steady.verdict, steady.pairs, close.verdict) == ("pass", 4, "inconclusive")
    assert (close.pairs, machine.now) == (29, 60)
    assert "raise --time" in close.reason
    assert Counter(role for role, _ in machine.order[::2]) == {"a": 15, "b": 15}
    assert machine.order[-1][1] == {"close"}


def test_a_gain_is_followed_until_it_is_shown(machine):
    assert verdicts(machine, {"x": 1}, {"x": 0.85}, normal, 20) == {"improved": 20}


def test_one_pair_settles_nothing(machine):
    (check,) = compare_sides(
        machine.side("a", {"x": 1}), machine.side("b", {"x": 9}), time_s=3
    ).checks
    assert (check.verdict, check.pairs, check.low) == ("inconclusive", 1, None)


def test_counters_and_budgets_need_no_statistics(machine):
    def facts(read_bytes, hit_rate, peak):
        counters = {"read_bytes": read_bytes, "hit_rate": hit_rate}
        return lambda: Facts(counters=counters, budgets={"peak": BudgetUse(value=peak, budget=10)})

    def judge(*values, thresholds=()):
        sides = (machine.side("", {"x": 1}, facts=facts(*v)) for v in ((10**9, 0.5, 5), values))
        return [check.verdict for check in compare_sides(*sides, *thresholds, timings=False).checks]

    assert judge(10**9, 0.5, 10) == ["pass"] * 3
    assert machine.now == 4
    assert judge(10**9 + 1, 0.49999, 11, thresholds=["*=50%"]) == ["regression"] * 3
    assert judge(0, 0.6, math.nan) == ["improved", "improved", "regression"]
    loosened = ["read_bytes=1%", "x:hit_rate=off", "peak=10%", "x=50%"]
    assert judge(10**9 + 1, 0.1, 11, thresholds=loosened) == ["pass", "pass"]


def test_a_counter_that_does_not_repeat_is_no_regression(machine):
    side = machine.side("", {"x": 1}, facts=lambda: Facts(counters={"n": machine.now}))
    (check,) = compare_sides(side, side, timings=False, time_s=1).checks
    assert (check.verdict, check.reason) == ("inconclusive", "it differs between runs of one side")
