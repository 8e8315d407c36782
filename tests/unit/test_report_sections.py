"""Sections of the report, from figures that are made up."""

from types import SimpleNamespace

import pytest

from pinfer_tune.measure.speed import RequestSplit, Speed
from pinfer_tune.measure.timeline import TimeSplit
from pinfer_tune.report.advice import Diagnosis
from pinfer_tune.report.resources import token_time
from pinfer_tune.report.wording import measured_rows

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


@pytest.mark.parametrize(
    ("requests", "bits", "bottleneck", "change"),
    [
        (RequestSplit(4, 0.2, 0), 4.5, "The processor and its memory", "A faster processor"),
        (RequestSplit(1, 0.2, 0), 4.5, "Only 1 of the 4 clients run at once", "A faster processor"),
        (RequestSplit(4, 0.8, 0), 8.5, "Reading the prompt: it takes 80%", "Use more cores"),
        (
            RequestSplit(4, 0.1, 0),
            9,
            "whole model fits",
            "--quant auto: a request would be about 1.8x",
        ),
    ],
)
def test_the_advice_follows_where_a_requests_time_goes(requests, bits, bottleneck, change):
    search = SimpleNamespace(workload=SimpleNamespace(concurrency=4))
    params = SimpleNamespace(hot_neuron_threshold=1)
    tuned = SimpleNamespace(search=search, params=params, precisions=[])
    packing = SimpleNamespace(model=SimpleNamespace(transformer=True), bits=bits, quant="q8_0")
    prepared = SimpleNamespace(store=SimpleNamespace(packing=packing))
    if requests.prompts > 0.5:
        tuned.precisions = ["one", "another"]  # which were compared already
    diagnosis = Diagnosis(tuned, prepared, requests, 0, 0, 0)
    assert bottleneck in diagnosis.bottleneck
    assert change in diagnosis.change


@pytest.mark.parametrize(("seconds", "shown"), [(1234.5, "1234"), (0.5, "0.50"), (0.013, "0.0130")])
def test_a_long_or_short_request_is_shown_in_plain_digits(seconds, shown):
    measured = Speed.model_construct(tokens_per_s=1, peak_rss_bytes=1, request_latency_s=seconds)
    assert measured_rows(measured, None)["whole request (s)"] == shown
