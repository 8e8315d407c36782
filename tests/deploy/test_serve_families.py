"""Families whose state cannot rewind, through `run` and `serve`, with their experts streamed."""

import pytest
from converted_models import gguf_of
from serving import serving
from support import cli, cli_json

STREAMED = ["--set", "hot_neuron_threshold=0", "--set", "cache_size=0", "--set", "threads=1"]
FIRST = "The tide comes in twice a day, and goes out again as often. Why is that?"
SECOND = FIRST[:-5] + "it later each day?"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_a_second_request_goes_on_from_the_checkpoint(tmp_path, name):
    tuned, search = tmp_path / "tuned", ["--trials", 1, "--time", "1s", *STREAMED]
    cli("run", gguf_of(name), "--context", 256, *search, "--store-dir", tmp_path, "--out", tuned)
    with serving(tuned) as server:
        first, second = (
            server.client.completions.create(model="", prompt=text, temperature=0, max_tokens=60)
            for text in (FIRST, SECOND)
        )
    assert first.usage.completion_tokens > 48  # which is more than a window's cache holds
    assert second.usage.prompt_tokens_details.cached_tokens == len(FIRST) - 17
    alone = cli_json("generate", tuned, SECOND, "--max-tokens", 60)
    assert second.choices[0].text == alone["text"]
