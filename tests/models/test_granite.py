"""`run` on granite in 512 MiB, with a short search, and the commands that use its result."""

import json
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from support import COMMAND, cli_json, need, page_cache_bytes, watched, weight_files

from pinfer_tune.system.units import GIB, MIB

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BUDGET = 512 * MIB


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("granite")
    setup = "--quant q4_0 --memory 512MiB --context 512 --store-dir stores --time 60s"
    process, peak = (
        psutil.Popen(
            [*COMMAND, "run", GRANITE, *setup.split()], cwd=root, stdout=subprocess.DEVNULL
        ),
        0,
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(
                peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
            )
        time.sleep(0.1)
    assert process.returncode == 0
    config = json.loads((root / "tuned" / "tuned.json").read_text())
    return SimpleNamespace(root=root, tuned=root / "tuned", config=config, peak_bytes=peak)


def test_all_of_runs_processes_together_stay_within_the_budget_and_a_gib(run):
    assert 0.9 * BUDGET < run.peak_bytes <= BUDGET + GIB


def test_the_result_streams_and_is_lossless(run):
    measured = run.config["measured"]
    assert run.config["search"]["failed_trials"] == 0
    assert measured["kl"] == 0
    assert measured["read_bytes_per_token"] > 10 * MIB
    need(measured["kernel_read_bytes_per_token"], "the temporary folder is not on a disk")
    assert measured["kernel_read_bytes_per_token"] == pytest.approx(
        measured["read_bytes_per_token"], rel=0.01
    )


def test_it_knows_the_capital_of_france(run):
    assert cli_json("generate", run.tuned, "The capital of France is")["text"].startswith(" Paris")


def test_generate_stays_within_the_budget_with_the_context_full(run):
    prompt = " one two three four five" * 96  # a token for each word
    usage = watched(
        "generate", run.tuned, prompt, "--temperature", 0.3, "--top-p", 0.9, "--seed", 0
    )
    assert 480 + len(usage.output["tokens"]) == 512 + 1
    assert 0.7 * BUDGET < usage.peak_rss_bytes <= BUDGET
    assert page_cache_bytes(*weight_files(run.root / "stores")) == 0
