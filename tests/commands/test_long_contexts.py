"""`bench --prompt-tokens`, a full context inside the budget, and the smaller KV cache."""

import json
import re

import pytest
from support import cli, cli_json, make_checkpoint, refusal, watched

from pinfer_tune.system.units import MIB

CONTEXT = 4096
SHAPE = {
    "num_hidden_layers": 8,
    "num_local_experts": 16,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
}
Q8_0 = ["--set", "kv_type=q8_0"]


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    model = make_checkpoint(tmp_path_factory.mktemp("long"), "mixtral", **SHAPE)
    return [model, "--quant", "f16", "--context", CONTEXT]


@pytest.fixture(scope="module")
def least_mib(setup):
    return int(re.search(r"(\d+) MiB$", refusal("bench", *setup, "--memory", "1M"))[1])


def test_a_full_context_stays_inside_the_budget(setup, least_mib):
    budget = least_mib + 12
    options = ["--memory", f"{budget}MiB", "--tokens", 30, "--prompt-tokens", CONTEXT - 40]
    used = watched("bench", *setup, *options)
    assert used.output["params"]["hot_neuron_threshold"] < 1
    assert (used.output["prompt_tokens"], used.output["first_position"]) == (4056, 4066)
    assert used.output["prompt_read_bytes"] > 0
    assert (budget - 16) * MIB < used.peak_rss_bytes <= budget * MIB


def test_a_prompt_that_leaves_no_room_to_decode_is_refused(setup):
    message = refusal("bench", *setup, "--tokens", 30, "--prompt-tokens", CONTEXT)
    assert "add --context 4136" in message


@pytest.mark.parametrize("command", [["bench"], ["run", "--dry-run"], ["run", "--out", "unused"]])
def test_a_q8_0_kv_cache_needs_a_quality_budget(setup, command):
    assert "needs a quality budget" in refusal(*command, *setup, *Q8_0)


def test_a_q8_0_kv_cache_fits_where_f16_does_not_and_keeps_its_budget(setup, least_mib):
    small = [*setup, "--memory", f"{least_mib - 8}MiB"]
    assert "--set kv_type=q8_0" in refusal("bench", *small)
    found = cli_json("bench", *small, *Q8_0, "--max-kl", 0.05, "--tokens", 30)
    assert 0 < found["kl"] < 0.05
    assert found["peak_rss_bytes"] <= (least_mib - 8) * MIB
    assert "over the budget" in refusal("generate", *small, "Hi", *Q8_0, "--max-kl", 1e-12)


def test_profiling_stays_inside_a_budget_that_only_q8_0_fits(setup, least_mib, tmp_path):
    small = ["--memory", f"{least_mib - 12}MiB", *Q8_0, "--max-kl", 0.05, "--store-dir", tmp_path]
    used = watched("bench", *setup, *small, "--set", "hot_neuron_threshold=0.001", "--tokens", 30)
    assert list(tmp_path.glob("*/profile-*.npz"))
    assert used.peak_rss_bytes <= (least_mib - 12) * MIB


def test_a_tuned_q8_0_cache_gives_way_to_a_budget_of_zero(setup, least_mib, tmp_path):
    memory = ["--memory", f"{least_mib + 4}MiB"]
    cli("run", *setup, *memory, *Q8_0, "--max-kl", 0.05, "--trials", 1, "--out", tmp_path)
    path = tmp_path / "tuned.json"
    tuned = json.loads(path.read_text())
    assert tuned["params"]["kv_type"] == "q8_0"
    asked = cli_json("bench", tmp_path, "--max-kl", 0, "--tokens", 30)
    path.write_text(json.dumps(tuned | {"budget": tuned["budget"] | {"max_kl": 0}}))
    for found in (asked, cli_json("bench", tmp_path, "--tokens", 30)):
        assert found["params"]["kv_type"] == "f16"
        assert found["peak_rss_bytes"] <= (least_mib + 4) * MIB
