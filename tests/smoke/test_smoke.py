"""A tiny model through the two commands that a user starts with, with nothing mocked."""

import json

from support import cli_json


def test_run_tunes_a_streamed_model_and_generate_gives_the_references_text(streaming, tmp_path):
    tuned = cli_json("run", *streaming, "--trials", 3, "--time", "5s", "--out", tmp_path)
    assert json.loads((tmp_path / "tuned.json").read_text())["params"] == tuned["params"]
    assert tuned["search"]["failed_trials"] == 0
    measured = tuned["measured"]
    assert measured["kl"] == 0
    assert measured["read_bytes_per_token"] > 0
    assert measured["peak_rss_bytes"] <= tuned["budget"]["memory_bytes"]

    prompt = ("Hello", "--max-tokens", 12)
    exact = ("--quant", "f16", "--max-kl", 0, "--context", 128, "--backend", "reference")
    expected = cli_json("generate", streaming[0], *prompt, *exact)["tokens"]
    assert len(expected) > 1
    assert cli_json("generate", tmp_path, *prompt)["tokens"] == expected
