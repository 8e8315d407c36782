"""Described servers, on a mock one. Every secret here is made up."""

import gc
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from gguf_files import convert
from support import cli, cli_json, make_checkpoint, wait_until

from pinfer_tune.deploy.options import SearchOptions, Setup
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.hooks import registry
from pinfer_tune.measure.workload import Workload
from pinfer_tune.system.errors import HangError, InputError, RunError, WrongAnswerError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.build import build_target
from pinfer_tune.targets.external.described_server import open_described
from pinfer_tune.targets.external.description import read_description
from pinfer_tune.targets.external.program import Job
from pinfer_tune.targets.external.scratch import scratch_folder
from pinfer_tune.targets.external.server import _listening
from pinfer_tune.targets.external.watching import Bounds

MOCK = [sys.executable, "-S", str(Path(__file__).with_name("mock_server.py"))]
WORKLOAD = Workload("file", 300, 200, answer_tokens=16, longest_tokens=400, concurrency=2)
ALONE = Workload("file", 40, 0, answer_tokens=16, longest_tokens=400)


def describe(folder, modes="good", server="", top="", address="{port}"):
    command = json.dumps([*MOCK, address, "{folder}", "{mode}"])
    values = modes.split()
    (folder / "mock.toml").write_text(
        f"command = {command}\n{top}\n"
        f"knobs.mode = {{ default = '{values[0]}', values = {json.dumps(values)} }}\n"
        f"[server]\n{server}"
    )
    return folder / "mock.toml"


def job(workload=None, objective="speed", model="m", folder=None):
    return Job(model, folder, builtin_texts(), objective, 1024, None, None, 1, workload=workload)


def defaults(program):
    return {knob.name: knob.default for knob in program.knobs}


def run(file, workload=ALONE, timeout_s=60):
    program = open_described(file, job(workload))
    return program.run(defaults(program), Bounds(timeout_s), confirming=False)


def recorded(folder, name):
    lines = (folder / name).read_text().splitlines() if (folder / name).exists() else []
    return [json.loads(line) for line in lines]


def assert_all_ended(folder):
    pids = recorded(folder, "pids")
    assert pids
    assert not [pid for pid in pids if psutil.pid_exists(pid)]


@pytest.mark.parametrize(
    ("address", "endpoint"), [("{port}", "/v1/completions"), ("{socket}", "/v1/chat/completions")]
)
def test_prompts_have_the_servers_own_count_and_share_only_their_start(
    tmp_path, monkeypatch, address, endpoint
):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        file = describe(tmp_path, server=f"endpoint = '{endpoint}'", address=address)
        program = open_described(file, job(WORKLOAD))
        for _ in range(2):
            (tmp_path / "requests").write_text("")
            program.run(defaults(program), Bounds(60), confirming=False)
    requests = recorded(tmp_path, "requests")  # the second run has no prompts to cut
    assert [one["max_tokens"] for one in requests] == [4] * 2 + [16] * 4
    assert all(288 <= one["counted"] <= 301 for one in requests[2:])
    places = zip(*(one["prompt"].split() for one in requests), strict=False)
    shared = next(place for place, words in enumerate(places) if len(set(words)) > 1)
    assert 188 <= shared <= 194  # the template's 7 tokens come before them
    assert len({one["prompt"].split()[shared] for one in requests}) == len(requests)
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("mode", ["never_closes", "bunches", "ends_early"])
def test_the_figures_are_those_of_the_servers_pace(tmp_path, mode):
    pace = "environment = { PROMPT_S = 0.5, TOKEN_S = 0.05 }"
    file = describe(tmp_path, mode, "endpoint = '/v1/chat/completions'", pace)
    program = open_described(file, job(WORKLOAD))
    found = program.run(defaults(program), Bounds(60), confirming=False)
    latency_s = 0.5 + (12 if mode == "bunches" else 15) * 0.05
    assert found.tokens_per_s == pytest.approx(20, rel=0.2)
    assert found.time_to_first_token_s == pytest.approx(0.5, rel=0.3)
    assert found.request_latency_s == pytest.approx(latency_s, rel=0.2)
    assert found.total_tokens_per_s == pytest.approx(2 * 16 / latency_s, rel=0.2)
    notes = " ".join(program.launch_notes(defaults(program)))
    assert ("ended some answers early" in notes) == (mode == "ends_early")


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("dies_at_start", r"exit status 1\): error: no such model"),
        ("dies", r"exit status 3\): error: out of luck"),
        ("no_http", "does not answer in HTTP"),
        ("html", "no stream of completions: <html>"),
        ("no_json", "no completion: {oops"),
        ("other_json", "no completion"),
        ("error_event", "streamed an error: .*no slot"),
        ("redirect", "answered 307"),
        ("no_usage", "streams no `usage`"),
        ("one_piece", "came in one piece"),
        ("silent", "ended its text 32 times"),
        ("full", "stopped after 6 of the 16 tokens"),
        ("cuts_prompts", "counts 20 tokens at most"),
    ],
)
def test_a_failure_is_named_and_leaves_no_process(tmp_path, mode, cause):
    with pytest.raises(RunError, match=cause):
        run(describe(tmp_path, mode), WORKLOAD)
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("mode", ["never_listens", "never_ready", "hangs"])
def test_a_hang_is_ended_and_leaves_no_process(tmp_path, mode):
    with pytest.raises(HangError):
        run(describe(tmp_path, mode), timeout_s=3)
    assert_all_ended(tmp_path)


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ("health = '/ready'", "answered 404 at its health path, /ready"),
        ("setup = ['sh', '-c', 'echo no space; exit 2']", r"set-up of .* 2\): no space"),
    ],
)
def test_a_server_that_cannot_be_prepared_is_sent_no_prompt(tmp_path, server, cause):
    with pytest.raises(RunError, match=cause):
        run(describe(tmp_path, server=server))
    assert not recorded(tmp_path, "requests")
    assert_all_ended(tmp_path)


def test_another_process_that_takes_the_port_is_sent_nothing(tmp_path):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, describe(tmp_path, "waits"))
        (first,) = wait_until(lambda: recorded(tmp_path, "starts"))
        with socket.create_server(("127.0.0.1", int(first["arguments"][0]))) as other:
            other.settimeout(0.5)
            with pytest.raises(TimeoutError):
                other.accept()
            (tmp_path / "go").touch()
            assert running.result().tokens_per_s > 0
            with pytest.raises(TimeoutError):
                other.accept()
    assert len(recorded(tmp_path, "starts")) == 2


def test_knobs_reach_it_as_fields_and_in_a_file_and_the_notes_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_HIDDEN", "1")
    knobs = """
knobs.depth = { default = 2, values = [1, 2] }
knobs.cache = { default = true, values = [true, false] }
knobs.width = { values = [1, 2] }
"""
    server = """
setup = ["sh", "-c", "cp $0 $1/copy; dirname $0 > $1/scratch", "{scratch}/a.yaml", "{folder}"]
request = { model = "{model}", options = { n = "{depth}", on = "{cache}", width = "{width}" } }
files."a.yaml" = ["depth: {depth}", "width: {width}", "it's: {clients}"]
hide = ["MOCK_"]
"""
    program = open_described(describe(tmp_path, server=server, top=knobs), job())
    found = program.run(defaults(program), Bounds(60), confirming=False)
    assert (found.request_latency_s, found.total_tokens_per_s) == (None, None)
    last = recorded(tmp_path, "requests")[-1]
    assert (last["model"], json.dumps(last["options"])) == ("m", '{"n": 2, "on": true}')
    assert recorded(tmp_path, "starts")[0]["hidden"] is None
    assert "without your MOCK_HIDDEN" in program.notes[0]

    writing, _, fields = (one.partition(": ")[2] for one in program.launch_notes(defaults(program)))
    subprocess.run(["sh", "-c", writing], cwd=tmp_path, check=True)
    assert (tmp_path / "a.yaml").read_text() == "depth: 2\nit's: 1\n"
    assert (tmp_path / "copy").read_text() == "depth: 2\nit's: 1\n"
    assert json.loads(fields) == {"options": last["options"]}

    scratch = Path((tmp_path / "scratch").read_text().strip())
    assert scratch.is_dir()
    del program
    gc.collect()
    assert not scratch.exists()


def test_a_limit_reads_what_the_server_printed(tmp_path):
    limit = r"limits.loss = { pattern = 'loss ([\d.]+)', max = 0.4 }"
    with pytest.raises(WrongAnswerError, match=r"its loss is 0\.5, over the most of 0\.4"):
        run(describe(tmp_path, top=limit))


def test_a_search_outlives_bad_servers_and_stores_no_secret_or_text(tmp_path):
    secrets = ["in-a-header-Kd83j", "in-a-field-Vb27q", "in-a-file-Lm45z", "inherited-Xc91t"]
    server = f"""
headers = {{ Authorization = "Bearer {secrets[0]}", X-Other = "{{env:MOCK_KEY}}" }}
request = {{ api_key = "{secrets[1]}" }}
files."a.yaml" = ["api_key: {secrets[2]}"]
"""
    (text := tmp_path / "own.txt").write_text(" ".join(f"zebra{n} grazes" for n in range(300)))
    file, out = describe(tmp_path, "good repeats dies", server), tmp_path / "out"
    options = ["--workload", "chat", "--context", 256, "--text", text, "--out", out]
    options += ["--trials", 3, "--time", "5m", "--json"]
    ran = cli("run", "--runtime", file, *options, env=os.environ | {"MOCK_KEY": secrets[3]})
    found = json.loads(ran.stdout)
    assert (found["params"], found["search"]["failed_trials"]) == ({"mode": "good"}, 2)
    assert found["search"]["objective"] == "latency"
    assert found["measured"]["request_latency_s"] > found["measured"]["time_to_first_token_s"]
    assert recorded(tmp_path, "requests")[0]["key"] == f"Bearer {secrets[0]}"
    stored = b"".join(one.read_bytes() for one in out.rglob("*") if one.is_file())
    assert b"answered 400" in stored
    shown = stored + (ran.stdout + ran.stderr).encode()
    assert not [one for one in secrets if one[-6:].encode() in shown]
    assert b"zebra" not in stored
    assert_all_ended(tmp_path)


@pytest.mark.parametrize(("asked", "sent"), [((100, 1), (100, 8)), ((192, 64), (180, 60))])
def test_a_race_gives_both_sides_the_lengths_that_the_server_can_take(llama, tmp_path, asked, sent):
    line = dict(zip(("prompt_tokens", "output_tokens"), asked, strict=True))
    (requests := tmp_path / "requests.jsonl").write_text(json.dumps(line))
    options = ["--against", describe(tmp_path), "--against-time", "1s", "--workload", requests]
    found = cli_json("bench", llama, *options, "--context", 256)
    assert (found["first_position"], found["tokens"] + 1) == sent
    assert recorded(tmp_path, "requests")[-1]["max_tokens"] == sent[1]
    assert found["workload"]["answer_tokens"] == sent[1]
    assert found["against"]["notes"][0].startswith(f"Both had prompts of {sent[0]} tokens")


def test_a_copy_of_a_shipped_description_is_not_taken_for_the_shipped_one(llama, tmp_path):
    file, out = describe(tmp_path).rename(tmp_path / "vllm.toml"), tmp_path / "out"
    cli("run", llama, "--runtime", file, "--trials", 1, "--time", "1s", "--out", out)
    assert "your own description of vllm" in cli("gate", out, out, check=False).stderr
    assert "a description of your own" in cli("bench", llama, "--against", out, check=False).stderr


def test_a_rival_that_was_tuned_for_another_model_is_refused(llama, tmp_path):
    (server := tmp_path / "vllm").write_text(
        f"#!/bin/sh\nexec {shlex.join(MOCK)} $6 {tmp_path} good"
    )
    server.chmod(0o755)
    options = ["--runtime", "vllm", "--runtime-path", tmp_path, "--set", "kv_cache_type=fp8"]
    cli("run", llama, *options, "--trials", 1, "--time", "1s", "--out", tmp_path / "out")
    race = ["--against", tmp_path / "out", "--against-time", "1s"]
    assert "kv_cache_type=fp8, which loses quality" in cli("bench", llama, *race).stdout
    other = make_checkpoint(tmp_path / "other", intermediate_size=512)
    assert "which is another model" in cli("bench", other, *race, check=False).stderr


def test_each_workload_has_a_study_of_its_own(tmp_path):
    def identity(workload):
        options = SearchOptions(tmp_path, 1, workload=workload)
        target = build_target(str(describe(tmp_path)), None, "m", {}, Setup(), options, Reporter())
        return json.dumps(target.describe()[0])

    assert len({identity(one) for one in (None, ALONE, WORKLOAD, WORKLOAD)}) == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"address": "8000"}, "told where to listen"),
        ({"top": "speed = { pattern = '(.)' }"}, "either speed"),
        ({"server": "files.'../a' = []"}, "files"),
        ({"server": "health = 'health'"}, "health"),
        ({"server": "request = { a = '{prompt}' }"}, "is sent its prompts"),
        ({"server": "request = { a = ['{mod}'] }"}, "server.request.a: .*did you mean mode"),
        ({"top": "knobs.fast = { flag = '--fast', values = [1] }"}, "a flag is off or on"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        open_described(describe(tmp_path, **changes), job())


def test_a_program_that_is_no_server_refuses_a_workload():
    with pytest.raises(InputError, match="only a server can be sent a workload"):
        registry.runtime("powerinfer").open(job(ALONE))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder of programs that are never run, with a model."""
    folder = tmp_path_factory.mktemp("servers")
    for name in ("vllm", "sglang", "trtllm-serve", "llama-server", "ollama"):
        (folder / name).touch(0o755)
    return folder, str(convert(make_checkpoint(folder / "model")))


SHIPPED = {
    "vllm": (
        {"cpu_offload_gb": 8, "batch_tokens": 512, "sequences": 2, "kv_cache_type": "fp8"},
        "vllm serve M --host 127.0.0.1 --port 8000 --max-model-len 1024 --cpu-offload-gb 8 "
        "--max-num-batched-tokens 512 --max-num-seqs 2 --kv-cache-dtype fp8",
    ),
    "sglang": (
        {"batch_tokens": 512, "sequences": 2, "memory_share": 0.8},
        "sglang serve --model-path M --host 127.0.0.1 --port 8000 --context-length 1024 "
        "--cpu-offload-gb 0 --chunked-prefill-size 512 --max-running-requests 2 "
        "--mem-fraction-static 0.8 --kv-cache-dtype auto",
    ),
    "trtllm-serve": (
        {"batch_tokens": 2048, "sequences": 2, "chunked_prefill": "on"},
        "trtllm-serve M --host 127.0.0.1 --port 8000 --max_seq_len 1024 --max_num_tokens 2048 "
        "--max_batch_size 2 --enable_chunked_prefill",
    ),
    "ik_llama.cpp": (
        {"threads": 1, "threads_batch": 1, "parallel": 2},
        "llama-server --model M --host 127.0.0.1 --port 8000 --ctx-size 2048 --parallel 2 "
        "--threads 1 --threads-batch 1 --ubatch-size 512 --flash-attn on "
        "--cache-type-k f16 --cache-type-v f16",
    ),
    "ollama": ({"parallel": 2}, "env OLLAMA_NUM_PARALLEL=2 OLLAMA_KV_CACHE_TYPE=f16 ollama serve"),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_server_gives_its_launch(installed, name):
    (folder, model), (values, expected) = installed, SHIPPED[name]
    program = registry.runtime(name).open(job(WORKLOAD, "throughput", model, folder))
    assert program.allows(defaults(program))
    values = defaults(program) | values
    assert program.allows(values)
    launch = " ".join(program.launch(values).arguments)
    assert launch.replace(model, "M").replace(f"{folder}/", "") == expected
    assert ("untested" in " ".join(program.notes)) == (name not in ("ik_llama.cpp", "ollama"))
    warned = "loss of quality from kv_cache_type" in " ".join(program.launch_notes(values))
    assert warned == (name == "vllm")


def test_a_workload_adds_the_knobs_for_prompts_and_clients(installed):
    def searched(*options):
        folder, model = installed
        run = ["run", model, "--runtime", "ollama", "--runtime-path", folder, "--dry-run"]
        return {
            name for name, knob in cli_json(*run, *options)["knobs"].items() if knob["searched"]
        }

    assert searched("--objective", "throughput") - searched() == {"batch_size", "parallel"}


def test_ollama_is_never_given_a_name_to_download(installed):
    with pytest.raises(InputError, match=r"runs a GGUF file, and there is no whole file a\.gguf"):
        registry.runtime("ollama").open(job(model="a.gguf", folder=installed[0]))


def test_the_documented_description_parses(tmp_path):
    page = (Path(__file__).parents[2] / "docs/servers.md").read_text()
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    (tmp_path / "example.toml").write_text(example)
    assert read_description(tmp_path / "example.toml").server.files
    assert '"--host", "127.0.0.1"' in example


def test_a_probe_grows_slowly_and_one_that_is_refused_counts_as_too_long(tmp_path):
    text = ("x" * 29 + " ") * 160 + "a " * 5000  # it gets far denser after 160 words
    texts = replace(builtin_texts(), calibration=text)
    workload = Workload("file", 280, 0, answer_tokens=16, longest_tokens=400)
    file = describe(tmp_path, "short_context")
    program = open_described(file, replace(job(workload), texts=texts))
    program.run(defaults(program), Bounds(60), confirming=False)
    *_, timed = requests = recorded(tmp_path, "requests")
    assert 274 <= timed["counted"] <= 281
    assert max(one["counted"] for one in requests) > 310
    chars = [len(one["prompt"]) for one in requests if one["max_tokens"] == 1][1:]
    assert all(later <= 2 * earlier for earlier, later in pairwise(chars))


def test_a_server_that_refuses_the_workloads_length_is_not_timed_on_less(tmp_path):
    with pytest.raises(RunError, match="answered 400: error: the prompt is too long"):
        run(describe(tmp_path, "short_context"), replace(ALONE, prompt_tokens=400))


@pytest.mark.parametrize(
    "lines",
    [
        ['api_key = "Zq7x"'],
        ['api_key="Zq7x"'],
        ["api_key = Zq7x # ours"],
        ['api-key: "Zq7x"'],
        ["  - token: 'Zq7x'"],
        ["password Zq7x"],
        ['server = {{ port = 1, api_key = "Zq7x" }}'],
        ['api_keys = ["Zq7x", "Wv3k"]'],
        ["api_keys: [Zq7x, Wv3k]"],
        ['"api_keys": [', '  "Zq7x",', '  "Wv3k"', "]"],
        ["api_keys:", "- Zq7x", "", "# the other", '- "Wv3k"'],
        ["api_keys:\n  - Zq7x\n  - Wv3k"],
        ["api_keys:", "  ann: Zq7x"],
        ["api_key: |", "  Zq7x"],
        ['api_key = """', "Zq7x", '"""'],
        ['Authorization: "Bearer Zq7x"'],
    ],
)
def test_a_secret_in_a_file_is_withheld_and_the_file_can_still_be_written(tmp_path, lines):
    lines = [*lines, "models:", "  - plain", "max_tokens = 77"]
    program = open_described(describe(tmp_path, server=f"files.a = {json.dumps(lines)}"), job())
    (note,) = program.launch_notes(defaults(program))
    hidden = program._withholder.values
    assert set(hidden.values()) == {one for one in ("Zq7x", "Wv3k") if one in str(lines)}
    assert set(hidden.values()) <= set(program._bounds(Bounds(1)).secrets)
    assert not re.search("Zq7x|Wv3k", note)
    writing = note.partition(": ")[2]
    subprocess.run(["sh", "-c", writing], cwd=tmp_path, env=os.environ | hidden, check=True)
    assert (tmp_path / "a").read_text() == "\n".join([*lines, ""]).format()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_a_server_that_other_machines_can_reach_is_refused(monkeypatch, host):
    """Nothing listens: the addresses are made up."""

    def listener(ip):
        address = SimpleNamespace(ip=ip, port=8000)
        return SimpleNamespace(status=psutil.CONN_LISTEN, laddr=address, family=socket.AF_INET)

    listeners, child = [listener("127.0.0.1")], SimpleNamespace(name="mock")
    process = SimpleNamespace(net_connections=lambda _: listeners)
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "children", lambda *_, **__: [process])
        assert _listening(child, None, 8000, "").address == ("127.0.0.1", 8000)
        listeners.append(listener(host))
        with pytest.raises(RunError, match=f"mock listens on {host}, where other machines"):
            _listening(child, None, 8000, "")


def test_the_scratch_folder_of_a_killed_search_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    running, following = Reporter(), Reporter()  # any objects can own a folder
    (in_use := Path(scratch_folder(running), "model")).touch()
    script = (
        "import os; from pinfer_tune.targets.external.scratch import scratch_folder\n"
        "open(scratch_folder(os) + '/model', 'w'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script], check=False)
    assert len(list(tmp_path.glob("*/model"))) == 2
    scratch_folder(following)
    assert list(tmp_path.glob("*/model")) == [in_use]
