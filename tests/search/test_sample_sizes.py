"""A figure is given only where its sample can carry it."""

import pytest
from support import cli_json


def test_a_p99_needs_a_hundred_tokens(llama):
    bench = cli_json("bench", llama, "--tokens", 100)
    assert bench["latency_p50_s"] <= bench["latency_p99_s"] <= 100 / bench["tokens_per_s"]


@pytest.mark.parametrize(("objective", "least"), [("speed", 32), ("p99", 100)])
def test_however_short_the_time_a_result_rests_on_enough_tokens(llama, tmp_path, objective, least):
    search = ("--time", "0.1s", "--objective", objective, "--out", tmp_path)
    measured = cli_json("run", llama, "--context", 64, *search)["measured"]
    assert measured["tokens"] >= least
    assert (measured["latency_p99_s"] is not None) == (measured["tokens"] >= 100)
