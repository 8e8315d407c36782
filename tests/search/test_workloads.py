"""Searches for a workload, and among the precisions of one model."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from support import COMMAND, cli, cli_json, install_plugin, make_checkpoint, refusal

from pinfer_tune.measure.quality import kl_divergence

SECRET = "Zebra patients owe 4471"
SIZES = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2}
# The more bits a model has, the longer its tokens take, as they would if it were large.
SLOWING = """
import time
from pinfer_tune.engine.decoder import Engine
run = Engine._run
def slowly(self, *arguments):
    time.sleep(self.store.packing.bits / 2000)
    run(self, *arguments)
Engine._run = slowly
"""


def test_a_search_for_the_users_requests_times_them_and_keeps_their_text_private(
    streaming, tmp_path
):
    lines = [{"prompt": SECRET + end * 40, "max_tokens": 24, "concurrency": 2} for end in "abc"]
    (requests := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    out, options = tmp_path / "tuned", ["--workload", requests, "--trials", 9, "--time", "2m"]
    result = cli("run", *streaming, *options, "--out", out, "--json")
    tuned = json.loads(result.stdout)
    workload = {"prompt_tokens": 63, "shared_tokens": 23, "answer_tokens": 24, "concurrency": 2}
    assert tuned["search"]["workload"] == workload | {"name": "file", "longest_tokens": 87}
    assert tuned["search"]["objective"] == "latency"
    measured = tuned["measured"]
    assert measured["request_latency_s"] > measured["time_to_first_token_s"] > 0
    assert measured["total_tokens_per_s"] == pytest.approx(48 / measured["request_latency_s"])
    assert measured["peak_rss_bytes"] <= tuned["budget"]["memory_bytes"]

    with (out / "trials.csv").open(encoding="utf-8-sig") as file:
        trials = list(csv.DictReader(file))
    assert {trial["outcome"] for trial in trials} == {"ok"}
    for knob in ("chunk_size", "parallel", "prefetch_depth"):
        assert len({trial[knob] for trial in trials}) > 1
    assert {trial["prefill_threads"] for trial in trials if trial["threads"] == "1"} == {"2"}
    assert {bool(trial["request_latency_s"]) for trial in trials} == {True, False}  # short ones too
    assert "Whole request" in (out / "report.md").read_text()

    files = [*out.rglob("*"), *Path(os.environ["XDG_CACHE_HOME"]).rglob("*")]
    assert not [path for path in files if path.is_file() and b"Zebra" in path.read_bytes()]
    assert "Zebra" not in result.stdout + result.stderr
    assert b"requests.jsonl" not in b"".join(path.read_bytes() for path in out.iterdir())

    benched = cli_json("bench", out)
    assert (benched["first_position"], benched["tokens"]) == (63, 23)
    assert benched["request_latency_s"] > 0


def test_a_workload_from_a_pipe_leaves_the_context_that_there_would_be_without_it(tmp_path):
    model = make_checkpoint(tmp_path / "long", max_position_embeddings=8192)

    def context(*options):
        words = [*COMMAND, "run", model, "--workload", "/dev/stdin", "--dry-run", "--json"]
        printed = subprocess.check_output(
            [*words, *options], input=b'{"prompt": "Hi"}', timeout=120
        )
        return json.loads(printed)["context"]

    assert (context(), context("--serve"), context("--serve", "--context", "256")) == (
        2048,
        8192,
        256,
    )


def test_throughput_has_several_clients_and_may_take_a_smaller_kv_cache(streaming, tmp_path):
    model, *_, memory = streaming
    options = ["--quant", "f16", "--context", 128, "--memory", memory, "--max-kl", 0.05]
    options += ["--objective", "throughput", "--set", "routing_slack=0", "--trials", 3]
    tuned = cli_json("run", model, *options, "--time", "1m", "--out", tmp_path)
    assert tuned["search"]["workload"]["concurrency"] == 4
    with (tmp_path / "trials.csv").open(encoding="utf-8-sig") as file:
        assert {trial["kv_type"] for trial in csv.DictReader(file)} == {"f16", "q8_0"}


@pytest.fixture(scope="module")
def precisions(tmp_path_factory):
    """One model as three files."""
    root, files = tmp_path_factory.mktemp("precisions"), tmp_path_factory.mktemp("files")
    for kind in (Type.F16, Type.Q8_0, Type.Q4_0):
        made = convert(make_checkpoint(root / kind.name, **SIZES), lambda _, kind=kind: kind)
        made.rename(files / f"tiny-{kind.name}.gguf")
    return files


def outcomes(tuned):
    return {one["quant"]: one["outcome"] for one in tuned["precisions"]}


def test_the_fastest_precision_inside_the_budget_is_tuned(precisions, tmp_path):
    env, files = install_plugin(tmp_path, "slowing", SLOWING), sorted(precisions.iterdir())
    options = ["--context", 128, "--time", "1s", "--out", tmp_path / "tuned"]
    loose = cli_json("run", *files, "--max-source-kl", 9, *options, env=env)
    assert outcomes(loose) == {"F16": "slower", "Q8_0": "slower", "Q4_0": "chosen"}
    best, eight, four = (one["source_kl"] for one in loose["precisions"])
    assert 0 == best < 10 * eight < four == loose["measured"]["source_kl"]
    assert loose["model"].endswith("Q4_0.gguf")

    # The same output folder takes another precision of its model. A folder stands for its files.
    tight = cli_json(
        "run", precisions, "--quant", "auto", "--max-source-kl", four / 2, *options, env=env
    )
    assert outcomes(tight) == {"F16": "slower", "Q8_0": "chosen", "Q4_0": "over_budget"}
    assert tight["budget"]["max_source_kl"] == four / 2
    report = (tmp_path / "tuned/report.md").read_text()
    assert "Speed against precision" in report
    assert "At Q8_0, the KL divergence from F16 is" in report


def test_a_conversion_has_one_loss_and_its_result_needs_no_source(precisions, tmp_path):
    source, out = Path(shutil.copy(precisions / "tiny-F16.gguf", tmp_path)), tmp_path / "tuned"
    options = ["--quant", "auto", "--max-source-kl", 9, "--time", "1s", "--out", out]
    tuned = cli_json("run", source, *options, env=install_plugin(tmp_path, "slowing", SLOWING))
    chosen = tuned["precisions"][-1]
    assert (chosen["outcome"], chosen["source_kl"]) == ("chosen", tuned["measured"]["source_kl"])
    cli("export", out, "--to", "bundle", "--out", tmp_path / "bundle")
    assert str(tmp_path) not in (tmp_path / "bundle" / "tuned.json").read_text()
    source.unlink()
    assert cli_json("bench", out, "--workload", "chat")["request_latency_s"] > 0


def test_the_loss_of_a_precision_is_that_of_its_logits(precisions):
    import pinfer_tune
    from pinfer_tune.deploy.load import deployment
    from pinfer_tune.deploy.precision_loss import losses_against, scored_text
    from pinfer_tune.engine.assembly import open_engine
    from pinfer_tune.measure.quality import outputs
    from pinfer_tune.system.progress import Reporter

    setup, quiet = pinfer_tune.Setup(context=512), Reporter()
    both = [deployment(str(precisions / f"tiny-{n}.gguf"), setup, quiet) for n in ("F16", "Q4_0")]
    tokens = list(both[0].prepared.store.load_tokenizer().encode(scored_text()))[:2048]
    logits = [[one.copy() for one in outputs(open_engine(d.spec), tokens, "decode")] for d in both]
    each = np.reshape(list(map(kl_divergence, *logits)), (4, 512))
    (loss,) = losses_against(both[0].prepared, [both[1].prepared], quiet)
    assert loss.source_kl == pytest.approx(each[:, 256:511].mean(), rel=0.01)


def test_a_checkpoint_is_converted_and_held_to_the_budget(llama, tmp_path):
    options = ["--context", 128, "--time", "1s", "--out", tmp_path]
    result = cli("run", llama, "--quant", "q4_0", "--max-source-kl", 1e-9, *options, check=False)
    assert result.returncode == 2
    assert "no precision is within a --max-source-kl of 1e-09: q4_0 " in result.stderr
    four = float(result.stderr.split()[-1])
    tuned = cli_json("run", llama, "--quant", "auto", "--max-source-kl", four / 2, *options)
    assert outcomes(tuned) == {"q8_0": "chosen", "q4_0": "over_budget"}
    assert tuned["store"]["quant"] == "q8_0"


def test_what_cannot_be_compared_is_refused(precisions, llama):
    one, other, _ = sorted(precisions.iterdir())
    assert "are not one model" in refusal("run", one, llama)
    assert "give one, or leave it out" in refusal("run", one, other, "--quant", "q4_0")
    assert "give --runtime one model" in refusal("run", one, other, "--runtime", "llama.cpp")
    assert "only `run` measures precisions" in refusal("bench", one, "--quant", "auto")
    assert "no requests to tune for" in refusal("run", "--workload", "chat")
