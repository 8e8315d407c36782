"""The error rates of the gate on saved runs, under seeded simulated noise."""

import json
from collections import Counter

import numpy as np
import pytest

from pinfer_tune import compare
from pinfer_tune.gate import intervals
from pinfer_tune.gate.measurements import Timing


def busy_run(chance, cost):
    """The rounds of one process. Its speed varies by 3%, and load slows most rounds far more."""
    load = chance.exponential(0.12) * (chance.random(50) < 0.8)
    return cost * np.exp(chance.normal(0, 0.03) + load + chance.exponential(0.01, 50))


@pytest.fixture
def trials(tmp_path):
    chance = np.random.default_rng(0)

    def save(path, costs, date):
        rounds = {name: busy_run(chance, cost).tolist() for name, cost in costs.items()}
        benchmarks = [
            {
                "fullname": name,
                "stats": {"median": np.median(data), "iqr": 0, "rounds": 50, "data": data},
            }
            for name, data in rounds.items()
        ]
        machine = {"cpu": {"brand_raw": "Some CPU"}}
        content = {"machine_info": machine, "datetime": date, "benchmarks": benchmarks}
        path.write_text(json.dumps(content))
        return path

    def trial(files, slowdown):
        sides = [
            [
                save(
                    tmp_path / f"{side}-{run}.json",
                    {"x": cost, "y": 1},
                    f"2026-01-01T0{run}:0{side}",
                )
                for run in range(files)
            ]
            for side, cost in enumerate((1, slowdown))
        ]
        return compare(*(side if files > 1 else side[0] for side in sides)).verdict

    return lambda count, files, slowdown: Counter(trial(files, slowdown) for _ in range(count))


def test_unchanged_code_does_not_fail_with_one_file_a_side(trials):
    assert trials(100, files=1, slowdown=1) == {"inconclusive": 100}


def test_with_five_unchanged_code_does_not_fail_and_a_slowdown_is_caught(trials):
    assert trials(100, files=5, slowdown=1)["regression"] <= 1
    assert trials(20, files=5, slowdown=1.15)["regression"] >= 16


def normal(spread):
    return lambda chance, runs: chance.normal(0, spread, runs)


def spoilt(share):
    """That share of the runs is slow from its first round to its last."""
    return lambda chance, runs: (
        chance.normal(0, 0.025, runs)
        + (chance.random(runs) < share) * chance.uniform(0.1, 0.6, runs)
    )


def regression_rate(noise, slowdown, runs=(5, 5), trials=1000):
    chance, found = np.random.default_rng(1), 0
    for _ in range(trials):
        before, after = (
            [Timing("time_s", time) for time in cost * np.exp(noise(chance, count))]
            for cost, count in zip((1, slowdown), runs, strict=True)
        )
        interval = intervals.unpaired(before, after, benchmarks=1, threshold=0.05, drift=0)
        found += interval.verdict(0.05) == "regression"
    return found / trials


@pytest.mark.parametrize(
    ("noise", "runs"),
    [(normal(0.1), (5, 5)), (normal(0.3), (5, 5)), (spoilt(0.5), (5, 5)), (normal(0.1), (2, 9))],
)
def test_no_amount_of_noise_fails_unchanged_code_more_than_once_in_a_hundred(noise, runs):
    assert regression_rate(noise, 1, runs) <= 0.01


def test_at_the_threshold_the_risk_is_as_stated():
    assert regression_rate(normal(0.02), 1.05) == pytest.approx(intervals.SAVED_RISK, abs=0.02)


def test_a_spoilt_run_does_not_hide_a_slowdown():
    assert regression_rate(spoilt(0.05), 1.15, trials=200) >= 0.9


def test_the_interval_is_welchs():
    """Equal spreads of 0.0158 give a standard error of 0.01, and t(8) at 95% is 1.860."""
    before, after = ([Timing("", np.exp(m + i / 100)) for i in range(5)] for m in (0, 0.2))
    found = intervals.unpaired(before, after, benchmarks=1, threshold=0.05, drift=0)
    assert (found.centre, found.margin) == pytest.approx((0.2, 0.0186), rel=1e-3)
