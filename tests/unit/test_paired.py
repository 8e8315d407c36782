import time

import numpy as np
import pytest

from pinfer_tune.measure.paired import paired_ratio, rounds, student_t


@pytest.mark.parametrize(
    ("degrees", "published"), [(1, 12.706), (3, 3.182), (10, 2.228), (120, 1.980)]
)
def test_critical_values_match_the_tables(degrees, published):
    assert student_t(degrees) == pytest.approx(published, abs=1e-3)


def test_the_interval_covers_the_true_ratio_95_times_in_100_despite_drift():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        machine = np.exp(rng.normal(0, 1, 5))
        slow, fast = machine * np.exp(rng.normal(0, 0.1, (2, 5)))
        found = paired_ratio(1.2 * fast, slow)
        assert found.high / found.low < 3
        covered += found.low <= 1.2 <= found.high
    assert 930 <= covered <= 970


def test_each_contender_goes_first_equally_often_and_keeps_its_column():
    calls = []
    contenders = [lambda name=name: calls.append(name) or name for name in "ab"]
    assert list(rounds(contenders, least=8, most=8)) == [["a", "b"]] * 8
    assert calls[::2].count("a") == 4


def test_a_passed_deadline_still_gets_the_least_rounds():
    assert len(list(rounds([int], least=3, most=9, deadline=time.monotonic() - 1))) == 3
