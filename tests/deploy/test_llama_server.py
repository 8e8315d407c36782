"""Tunes the llama-server on PATH, and has it load what is exported."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from gguf_files import convert
from mock_hub import MockHub
from support import cli, cli_json, make_checkpoint, need, refusal, wait_until

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2}
KNOBS = ["threads=1", "load_mode=none", "repack=off", "poll=0", "flash_attn=on,off"]
SETUP = ["--runtime", "llama.cpp", "--context", 512, *(f"--set={knob}" for knob in KNOBS)]


def for_llama_cpp(writer):
    writer.add_value_length(SIZES["head_dim"])
    writer.add_token_merges(["< e"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    need(shutil.which("llama-server"), "needs llama.cpp's llama-server on PATH")
    folder = tmp_path_factory.mktemp("gguf") / "a b 'c' \"d\" $HOME 模型"
    return convert(make_checkpoint(folder, **SIZES), edit=for_llama_cpp)


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    env = os.environ | {"LLAMA_ARG_CACHE_TYPE_K": "no such type"}
    options = ["--memory", "2GiB", "--trials", 1, "--time", "10m", "--out", out]
    return out, cli_json("run", model, *SETUP, *options, env=env)


@contextmanager
def serving(script, cwd):
    """Gives a function that asks the server, and returns None until that answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, **body):
        assert server.poll() is None, "the server has ended"
        data = json.dumps(body).encode() if body else None
        request = Request(
            f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
        )
        with suppress(OSError), build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
            return json.load(reply)

    command = ["bash", "-c", f"{script} --host 127.0.0.1 --port {port}"]
    server = subprocess.Popen(command, cwd=cwd, start_new_session=True)
    try:
        yield ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_search_measures_the_real_server(tuned):
    _, found = tuned
    assert (found["search"]["trials"], found["search"]["failed_trials"]) == (1, 0)
    assert found["search"]["confirmed"]
    assert 0 < found["measured"]["peak_rss_bytes"] <= found["budget"]["memory_bytes"]
    assert (found["budget"]["max_kl"], found["measured"]["latency_p99_s"]) == (0, None)
    assert "without LLAMA_ARG_CACHE_TYPE_K" in " ".join(found["notes"])


def test_poll_is_searched_only_in_a_build_without_openmp(model):
    libraries = subprocess.check_output(["ldd", shutil.which("llama-server")], text=True)
    need("libggml-cpu" in libraries, "needs a llama-server that links its CPU backend")
    openmp = any(name in libraries for name in ("libgomp", "libomp", "libiomp"))
    knobs = cli_json("run", model, "--runtime", "llama.cpp", "--dry-run")["knobs"]
    assert knobs["poll"]["searched"] == ([] if openmp else [0, 50, 100])


@pytest.mark.parametrize("form", ["With the preset", "With the environment file", "Launch it with"])
def test_a_real_server_answers_with_each_export(model, tuned, tmp_path, form):
    printed = cli("export", tuned[0], "--to", "llama.cpp", "--out", tmp_path / "a $b 模").stdout
    (script,) = (line.split(": ", 1)[1] for line in printed.splitlines() if line.startswith(form))
    with serving(script, tmp_path) as ask:
        prompt = {"model": "model", "prompt": "Hello", "n_predict": 4, "ignore_eos": True}
        wait_until(lambda: ask("/health"))
        assert wait_until(lambda: ask("/completion", **prompt))["tokens_predicted"] == 4
        properties = ask("/props?model=model")
    assert properties["model_path"] == str(model)
    assert properties["default_generation_settings"]["n_ctx"] == 512


def test_a_lossy_cache_is_held_to_the_quality_budget(model, tmp_path):
    run = [
        "run",
        model,
        *SETUP,
        "--set=flash_attn=on",
        "--set=cache_type_k=q4_0",
        "--out",
        tmp_path,
    ]
    assert "over --max-kl 1e-09" in cli(*run, "--max-kl", 1e-9, check=False).stderr
    assert 0 < cli_json(*run, "--max-kl", 1, "--time", "1s")["measured"]["kl"] < 1


def test_other_weights_are_refused_and_another_device_gets_a_warning(model, tuned, tmp_path):
    found, export = tuned[1], ["export", tmp_path, "--to", "llama.cpp"]
    moved = found | {"device": found["device"] | {"cpu": "Another"}}
    (tmp_path / "tuned.json").write_text(json.dumps(moved))
    assert "another kind of device" in cli(*export).stderr
    other = convert(make_checkpoint(tmp_path / "other", seed=1))
    (tmp_path / "tuned.json").write_text(json.dumps(found | {"model": str(other)}))
    assert "other weights" in refusal(*export)


def test_two_configs_are_gated_on_the_server(tuned):
    found = cli_json("gate", tuned[0], tuned[0], "--threshold", "100000%", "--time", 0.1)
    speed, memory = found["checks"]
    assert (speed["metric"], speed["pairs"]) == ("tokens_per_s", 1)
    assert (memory["verdict"], memory["budget"]) == ("pass", 2 << 30)
    assert 0 < memory["candidate"] < memory["budget"]


def test_llama_benchs_own_results_are_gated(model, tmp_path):
    options = [
        "-m",
        model,
        "-t",
        "1",
        "-p",
        "16",
        "-n",
        "4",
        "-b",
        "32,64",
        "-r",
        "2",
        "-o",
        "json",
    ]
    (saved := tmp_path / "saved.json").write_bytes(
        subprocess.check_output(["llama-bench", *options])
    )
    checks = cli_json("gate", saved, saved)["checks"]
    assert [check["benchmark"].partition("::")[2] for check in checks] == [
        f"{test}[n_batch={batch}]" for batch in (32, 64) for test in ("pp16", "tg4")
    ]
    speeds = [row["avg_ts"] for row in json.loads(saved.read_text())]
    assert [check["baseline"] for check in checks] == pytest.approx(speeds, rel=1e-3)


def test_a_model_on_the_hub_is_planned_from_its_header_then_fetched_and_tuned(model, tmp_path):
    with MockHub(tmp_path) as hub:
        commit = hub.publish("owner/tiny", {"tiny-F16.gguf": model})
        file = str(hub.cache / "models--owner--tiny/snapshots" / commit / "tiny-F16.gguf")
        options = {"env": hub.env(), "cwd": tmp_path}
        planned = cli_json("run", "owner/tiny:f16", *SETUP, "--dry-run", **options)
        assert file in planned["launch"]["command"]
        assert hub.sent_bytes()["tiny-F16.gguf"] < model.stat().st_size / 10
        found = cli_json("run", "owner/tiny:f16", *SETUP, "--trials", 1, **options)
        assert (found["model"], found["search"]["failed_trials"]) == (file, 0)
        assert found["runtime"]["weights"]
