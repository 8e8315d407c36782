"""The whole path, on a model of 110 MiB in a budget that holds about a third of it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from pinfer_tune.plugins.synthetic import WORKLOAD
from support import (
    TEMPLATE,
    cli,
    cli_json,
    make_checkpoint,
    need,
    page_cache_bytes,
    refusal,
    watched,
    weight_files,
)

from pinfer_tune.store.layout import Packing
from pinfer_tune.system.memo import cache_folder
from pinfer_tune.system.units import MIB

SCHEMA = Path(__file__).parents[2] / "docs" / "tuned.schema.json"
CONTEXT = 512


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 24, "head_dim": 64}
    model = make_checkpoint(
        root / "model", "mixtral", num_hidden_layers=6, eos_token_id=None, **sizes
    )
    # The tokenizer names no stop token either, so that a sampled answer always fills the context.
    template = TEMPLATE.replace("{{ eos_token }}", "<end>")
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    setup = ["--quant", "f16", "--context", CONTEXT, "--store-dir", root / "stores"]
    minimum = int(re.search(r"(\d+) MiB$", refusal("bench", model, *setup, "--memory", "1M"))[1])
    setup += ["--memory", f"{minimum + 36} MiB"]
    result = cli(
        "run", model, *setup, "--max-kl", 0, "--trials", 5, "--time", "20s", "--out", root / "tuned"
    )
    config = json.loads((root / "tuned" / "tuned.json").read_text())
    return SimpleNamespace(
        root=root, model=model, setup=setup, result=result, tuned=root / "tuned", config=config
    )


def generated(*args):
    return cli_json("generate", *args, "Once upon a time", "--max-tokens", 12)["tokens"]


def test_run_writes_a_config_that_follows_the_published_schema(run):
    jsonschema.validate(run.config, json.loads(SCHEMA.read_text()))
    measured, speedup = run.config["measured"], run.config["speedup"]
    assert list(run.config["params"])[:4] == [
        "cluster_size",
        "cache_size",
        "hot_neuron_threshold",
        "prefetch_depth",
    ]
    assert run.config["backend"] == "native"
    assert run.config["search"]["failed_trials"] == 0
    assert measured["kl"] == 0
    assert 0 < measured["hit_rate"] < 1
    assert measured["peak_rss_bytes"] <= run.config["budget"]["memory_bytes"]
    assert 1 <= speedup["low"] <= speedup["ratio"] <= speedup["high"]
    assert speedup["ratio"] == pytest.approx(
        measured["tokens_per_s"] / run.config["default"]["tokens_per_s"]
    )


def test_run_prints_a_table_and_keeps_progress_on_standard_error(run):
    is_kept = run.config["params"] == run.config["default"]["params"]
    headers = run.result.stdout.splitlines()[0].split()
    assert headers == (["default"] if is_kept else ["default", "tuned"])
    assert re.search(
        rf"tokens/s .* {run.config['measured']['tokens_per_s']:.2f}\n", run.result.stdout
    )
    assert "ETA" in run.result.stderr
    assert "ETA" not in run.result.stdout


@pytest.mark.parametrize("tuned", [True, False])
def test_generate_stays_within_its_budget_with_the_context_full(run, tuned):
    target = [run.tuned] if tuned else [run.model, *run.setup]
    usage = watched("generate", *target, "word " * 90, "--chat", "--temperature", 1, "--top-p", 0.9)
    prompt = len("[user] " + "word " * 90 + "[bot]") + 1
    assert prompt + len(usage.output["tokens"]) == CONTEXT + 1
    assert 0.6 < usage.peak_rss_bytes / run.config["budget"]["memory_bytes"] <= 1


def test_the_store_stays_out_of_the_page_cache_and_the_kernel_counts_the_same_bytes(run):
    benches = [watched("bench", run.tuned, "--tokens", tokens) for tokens in (300, 300)]
    measured = benches[1].output
    need(measured["kernel_read_bytes_per_token"], "the temporary folder is not on a disk")
    assert measured["read_bytes_per_token"] == benches[0].output["read_bytes_per_token"]
    assert measured["kernel_read_bytes_per_token"] == pytest.approx(
        measured["read_bytes_per_token"], rel=0.01
    )
    assert benches[1].storage_read_bytes > 300 * measured["read_bytes_per_token"] > 100 * MIB
    assert page_cache_bytes(*weight_files(run.root / "stores")) == 0


def test_bench_repeats_the_tuned_counters(run):
    bench = cli_json("bench", run.tuned / "tuned.json")
    for key in ("hit_rate", "read_bytes_per_token", "kl", "tokens"):
        assert bench[key] == run.config["measured"][key]
    assert bench["params"] == run.config["params"]


def test_streamed_text_is_the_json_text(run):
    args = ("generate", run.tuned, "Hello", "--max-tokens", 20)
    streamed = subprocess.check_output([sys.executable, "-P", "-m", "pinfer_tune", *map(str, args)])
    assert streamed.decode() == cli_json(*args)["text"] + "\n"


def test_a_moved_folder_runs_with_only_the_store_or_only_the_model(run, tmp_path):
    expected = generated(run.model, "--quant", "f16", "--store-dir", run.root / "stores")
    moved = shutil.copytree(run.tuned, tmp_path / "mo ved")
    assert generated(moved, "--store-dir", tmp_path / "rebuilt") == expected
    run.model.rename(tmp_path / "away")
    try:
        assert generated(moved) == expected
        assert "cannot be packed again" in refusal(
            "generate", moved, "Hi", "--store-dir", tmp_path / "none"
        )
    finally:
        (tmp_path / "away").rename(run.model)


def test_a_config_is_refused_for_other_weights(run, tmp_path):
    moved = shutil.copytree(run.tuned, tmp_path / "tuned")
    config = run.config | {"model": str(make_checkpoint(tmp_path / "other"))}
    (moved / "tuned.json").write_text(json.dumps(config))
    assert "other weights" in refusal("generate", moved, "Hi", "--store-dir", tmp_path / "stores")


def test_a_smaller_budget_refits_a_tuned_config(run):
    budget = run.config["budget"]["memory_bytes"] - 25 * MIB
    bench = cli_json("bench", run.tuned, "--memory", budget, "--tokens", 30)
    assert bench["peak_rss_bytes"] <= budget
    assert bench["params"]["cluster_size"] == run.config["params"]["cluster_size"]


def test_a_config_from_a_lighter_installation_is_refitted_to_its_budget(run, tmp_path):
    moved, config = (
        shutil.copytree(run.tuned, tmp_path / "tuned"),
        json.loads(json.dumps(run.config)),
    )
    config["memory"]["process_bytes"] -= 25 * MIB
    config["budget"]["memory_bytes"] -= 25 * MIB
    (moved / "tuned.json").write_text(json.dumps(config))
    assert watched("generate", moved, "Hi").peak_rss_bytes <= config["budget"]["memory_bytes"]


def test_a_huge_text_does_not_break_the_budget(run, tmp_path):
    (tmp_path / "text").write_text("".join(f"{n} \N{GRINNING FACE} " for n in range(2_000_000)))
    usage = watched("generate", run.tuned, "Hi", "--text", tmp_path / "text")
    assert usage.peak_rss_bytes <= run.config["budget"]["memory_bytes"]


def test_other_text_gives_new_held_out_tokens_on_the_same_store(run, tmp_path):
    text = "".join(f"Row {n} holds {n**3} apples.\n" for n in range(99))
    (tmp_path / "plain").write_text(text)
    (tmp_path / "windows").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    private = cache_folder() / "private"
    before = len(list(private.glob("*/held-out-*")))
    for name in ("plain", "windows"):
        cli("bench", run.model, *run.setup, "--text", tmp_path / name, "--tokens", 3)
        assert len(list(private.glob("*/held-out-*"))) == before + 1
    assert len(list(run.root.glob("stores/*"))) == 1


def test_generate_imports_neither_optuna_nor_the_hub(run):
    result = cli(
        "generate",
        run.tuned,
        "Hi",
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        errors="replace",
    )
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "numpy" in imported
    assert not imported & {"optuna", "torch", "huggingface_hub", "gguf", "rich"}


def test_a_bare_run_is_of_the_built_in_workload(tmp_path):
    planned = cli_json("run", "--dry-run", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (planned["model"], planned["search_s"]) == ("builtin", 60)
    records_bytes = Packing(WORKLOAD, planned["quant"], "neuron").record_bytes
    assert planned["store_bytes"] > records_bytes > planned["memory_bytes"]


def test_a_built_in_workload_is_tuned_offline(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    config = cli_json(
        "run", "builtin-small", "--trials", 2, "--time", 10, cwd=tmp_path, env=offline
    )
    assert config == json.loads((tmp_path / "tuned" / "tuned.json").read_text())
    assert config["label"] == "synthetic, FFN-only"
    assert config["measured"]["error"] <= (0.05 if config["calibration"] else 1e-3)
    records = Path(config["store"]["folder"]).glob(f"{config['store']['weights']}*/records.bin")
    for_weights = config["budget"]["memory_bytes"] - config["memory"]["process_bytes"]
    assert next(records).stat().st_size > for_weights
    assert (
        "tokens/s (synthetic, FFN-only)"
        in cli("bench", "tuned", "--tokens", 3, cwd=tmp_path).stdout
    )
    assert "cannot read or write text" in refusal("generate", "tuned", "Hi", cwd=tmp_path)


def test_options_come_from_a_toml_file_and_the_command_line_wins(tmp_path, llama):
    config = 'memory = "1 GiB"\nstore_dir = "stores"\ntime = "5m"\ntokens = 9\n'
    config += "[set]\nio_depth = '2..4'\nthreads = 1\nchunk_size = 5\n"
    (tmp_path / "options.toml").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    bench = cli_json(
        "bench",
        llama,
        "--config",
        tmp_path / "options.toml",
        "--tokens",
        4,
        "--set",
        "chunk_size=7",
    )
    assert (bench["budget"]["memory_bytes"], bench["tokens"]) == (1024 * MIB, 4)
    assert (bench["params"]["threads"], bench["params"]["chunk_size"]) == (1, 7)
    assert (tmp_path / "stores").is_dir()
    (tmp_path / "options.toml").write_text("memmory = 1")
    assert "did you mean memory?" in refusal("bench", llama, "--config", tmp_path / "options.toml")


def test_cache_lists_and_deletes_stores_and_nothing_else(tmp_path, llama):
    (tmp_path / "photos").mkdir()
    for quant in ("f16", "q4_0"):
        generated(llama, "--quant", quant, "--store-dir", tmp_path)
    stores = cli_json("cache", "--store-dir", tmp_path)["stores"]
    assert [store["model"] for store in stores] == [str(llama)] * 2
    assert "no store or model" in refusal("cache", "--store-dir", tmp_path, "--delete", "photos")
    assert (
        cli_json("cache", "--store-dir", tmp_path, "--delete", stores[0]["name"])["stores"]
        == stores[1:]
    )
    assert stores[1]["name"] in cli("cache", "--store-dir", tmp_path, "--delete", "all").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]
