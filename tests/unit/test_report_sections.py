"""Sections of the report, from figures that are made up."""

from types import SimpleNamespace

import pytest

from pinfer_tune.measure.timeline import TimeSplit
from pinfer_tune.report.resources import token_time

NATIVE, OTHER = TimeSplit(0.5, 0.4, 0.1, 0.05), TimeSplit(None, 0.2, None, None)


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (
            NATIVE,
            [
                ["computing", "50.0", "25.0"],
                ["waiting for storage", "40.0", "20.0"],
                ["overhead", "10.0", "5.0"],
            ],
        ),
        (
            OTHER,
            [["computing, with overhead", "60.0", "40.0"], ["waiting for storage", "40.0", "10.0"]],
        ),
        (None, [["the whole token", "100.0", "50.0"]]),  # a short trial, after Ctrl-C
    ],
)
def test_a_tokens_time_is_divided_only_as_far_as_both_runs_measured_it(split, expected):
    def run(tokens_per_s, split):
        return SimpleNamespace(tokens_per_s=tokens_per_s, time_split=split, read_bytes_per_token=0)

    tuned = SimpleNamespace(default=run(10, NATIVE), measured=run(20, split), label=None)
    tuned.default.params, tuned.params = "usual", "another"
    assert token_time(tuned).table.rows == expected


def test_a_kept_default_is_drawn_once_and_without_its_empty_parts():
    split = TimeSplit(0.9, 0, 0.1, 0.05)
    run = SimpleNamespace(tokens_per_s=10, time_split=split, read_bytes_per_token=0, params="usual")
    section = token_time(SimpleNamespace(default=run, measured=run, params="usual", label=None))
    assert section.table.rows == [["computing", "90.0"], ["overhead", "10.0"]]
    assert [bar.find("title").text for bar in section.charts[0].findall("rect[title]")] == [
        "computing: 90.0 ms",
        "overhead: 10.0 ms",
    ]
