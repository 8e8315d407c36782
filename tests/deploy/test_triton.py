"""Has the tritonserver on PATH load what is exported, and asks it over HTTP and gRPC.

For a Triton that predates NumPy 2, TRITON_NUMPY names a folder with NumPy 1.
"""

import http.client
import json
import os
import queue
import shutil
import signal
import socket
import string
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
from damage import hide
from pinfer_tune.plugins.triton.repository import model_name
from support import END, cli, cli_json, make_checkpoint, need, refusal, streaming_setup, wait_until

from pinfer_tune.system.process import peak_bytes_of

AWKWARD = "a b 'c' \"d\" } $HOME\\n"
NAME = "a_b_c_d_HOME_n"
PROMPT, TOKENS, CONTEXT = "Héllo", 24, 16384
LOADING_S = 90
OLD_NUMPY = os.environ.get("TRITON_NUMPY", "")
QUICK = ("--trials", 1, "--time", "1s")
COUNTS = {f"return_{name}": True for name in ("num_input_tokens", "num_output_tokens")}


class Triton:
    def __init__(self, process, http_port, grpc_port, log):
        self.process, self.http_port, self.grpc_port, self.log = process, http_port, grpc_port, log

    def send(self, method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=120)) as link:
            link.request(method, path, body and json.dumps(body))
            reply = link.getresponse()
            return reply.status, reply.read().decode()

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError):
            return self.send("GET", f"/v2/models/{NAME}/ready")[0] == 200

    def post(self, endpoint, **body):
        usual = {"text_input": PROMPT, "max_tokens": TOKENS, "exclude_input_in_output": True}
        given = {name: value for name, value in (usual | body).items() if value is not None}
        return self.send("POST", f"/v2/models/{NAME}/{endpoint}", given)

    def generate(self, **body):
        status, text = self.post("generate", **body)
        assert status == 200, text
        return json.loads(text)

    def events(self, **body):
        lines = self.post("generate_stream", stream=True, **body)[1].split("\n")
        return [json.loads(line.removeprefix("data:")) for line in lines if line]


def programs_with(numpy_folder, home):
    """The stub takes the environment of the python3 on PATH, and ignores PYTHONPATH."""
    if not numpy_folder:
        return Path(sys.executable).parent
    venv.create(home, symlinks=True)
    ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "layers.pth").write_text(f"{numpy_folder}\n{ours}\n")
    return home / "bin"


@contextmanager
def launched(repository, command, numpy_folder=OLD_NUMPY):
    need(program := shutil.which("tritonserver"), "needs Triton's tritonserver on PATH")
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        ports = [one.getsockname()[1] for one in free]
    options = [f"--http-port={ports[0]}", f"--grpc-port={ports[1]}", "--allow-metrics=false"]
    options.append(f"--backend-directory={Path(program).resolve().parents[1] / 'backends'}")
    programs = programs_with(numpy_folder, repository.with_name("python"))
    env = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with (log := repository.with_name("triton.log")).open("w") as file:
        # The stub imports from its working folder, where the sources must not be.
        place = {"cwd": repository.parent, "stdout": file, "stderr": file}
        process = subprocess.Popen([*command, *options], env=env, process_group=0, **place)
    try:
        yield Triton(process, *ports, log)
    finally:
        process.terminate()  # it removes its shared memory
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def never_stops(tensors):
    tensors["lm_head.weight"][END:] = 0


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A mixture in a budget that holds a part of it."""
    folder = tmp_path_factory.mktemp("triton") / AWKWARD
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_local_experts": 16}
    sizes |= {"max_position_embeddings": CONTEXT}
    model = make_checkpoint(folder / AWKWARD, "mixtral", edit=never_stops, **sizes)
    setup = streaming_setup(model, 14, "--context", CONTEXT, "--store-dir", folder / "stores")
    cli("run", *setup, *QUICK, "--out", folder / "tuned")
    return folder / "tuned"


@pytest.fixture(scope="module")
def expected(tuned):
    return cli_json("generate", tuned, PROMPT, "--max-tokens", TOKENS)["text"]


@pytest.fixture(scope="module")
def triton(tuned, tmp_path_factory):
    """The repository has moved, and the folder that it was exported from is gone."""
    folder = tmp_path_factory.mktemp("served")
    copy = shutil.copytree(tuned, folder / f"{AWKWARD} copy")
    command = cli_json("export", copy, "--to", "triton")["command"]
    repository = shutil.move(copy / "triton", folder / f"{AWKWARD} 模型")
    shutil.rmtree(copy)
    command = [word.replace(str(copy / "triton"), str(repository)) for word in command]
    with launched(repository, command) as server:
        wait_until(server.is_ready, LOADING_S)
        yield server


def exported(tuned, out, **settings):
    command = cli_json("export", tuned, "--to", "triton", "--out", out)["command"]
    text = (config := out / NAME / "config.pbtxt").read_text()
    for name, value in settings.items():
        before = f'"{name}", value {{ string_value: "'
        text = text.replace(before, before + value)
    config.write_text(text)
    return out, command


@contextmanager
def grpc_stream(triton, **parameters):
    """Sends one request that streams. Gives the client, and a queue of results and errors."""
    need(find_spec("tritonclient"), "needs tritonclient[grpc]")
    from tritonclient import grpc

    values = {"text_input": PROMPT, "stream": True, "sampling_parameters": json.dumps(parameters)}
    inputs = []
    for name, value in values.items():
        kind, dtype = ("BOOL", bool) if value is True else ("BYTES", object)
        inputs.append(grpc.InferInput(name, [1], kind))
        inputs[-1].set_data_from_numpy(np.array([value], dtype))
    results = queue.Queue()
    address = f"127.0.0.1:{triton.grpc_port}"
    client = grpc.InferenceServerClient(address, channel_args=[("grpc.enable_http_proxy", 0)])
    with client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer(NAME, inputs)
        yield client, results


def test_the_greedy_text_is_that_of_generate(triton, expected):
    answer = triton.generate(return_finish_reason=True, **COUNTS)
    assert (answer["text_output"], answer["finish_reason"]) == (expected, "length")
    assert answer["num_input_tokens"] == len(PROMPT.encode())
    assert answer["num_output_tokens"] == TOKENS


def test_by_default_only_a_whole_answer_repeats_the_prompt(triton, expected):
    answer = triton.generate(exclude_input_in_output=None, return_finish_reason=False)
    assert (answer["text_output"], "finish_reason" in answer) == (PROMPT + expected, False)
    events = triton.events(exclude_input_in_output=None, return_finish_reason=True, **COUNTS)
    assert "".join(event["text_output"] for event in events) == expected
    assert sum(event["num_output_tokens"] for event in events) == TOKENS
    *before, last = (event["finish_reason"] for event in events)
    assert (set(before), last) == ({"None"}, "length")


def test_grpc_streams(triton, expected):
    pieces, is_last = [], False
    with grpc_stream(triton, max_tokens=str(TOKENS)) as (_, results):
        while not is_last:
            result = results.get(timeout=120)
            pieces.append(result.as_numpy("text_output")[0].decode())
            is_last = result.get_response().parameters["triton_final_response"].bool_param
    assert len(pieces) > 1
    assert "".join(pieces) == expected


def test_sampling_and_chat_are_those_of_generate(triton, tuned):
    given = {"temperature": 0.8, "top_p": 0.9, "seed": 3, "max_tokens": 9}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    text = cli_json("generate", tuned, PROMPT, "--chat", *options)["text"]
    given |= {"chat": True, "top_k": -1}
    assert triton.generate(sampling_parameters=json.dumps(given))["text_output"] == text
    assert triton.generate(parameters=given, max_tokens=None)["text_output"] == text


def test_a_stop_string_ends_the_text(triton, expected):
    stop = expected[-6:-3]
    given = json.dumps({"max_tokens": TOKENS, "stop": [stop]})
    events = triton.events(sampling_parameters=given, return_finish_reason=True)
    assert "".join(event["text_output"] for event in events) == expected[: expected.index(stop)]
    assert events[-1]["finish_reason"] == "stop"
    never_whole = json.dumps({"max_tokens": TOKENS, "stop": f"{expected[-2:]} and more"})
    assert triton.generate(sampling_parameters=never_whole)["text_output"] == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"sampling_parameters": "{"}, "not valid JSON"),
        ({"sampling_parameters": "[" * 100_000}, "not valid JSON"),
        ({"sampling_parameters": "[]"}, "must be a JSON object"),
        ({"sampling_parameters": '{"stop": [""]}'}, "stop"),
        ({"sampling_parameters": '{"\\ud800": 1}'}, "sampling_parameters"),
        ({"temprature": 1}, "did you mean temperature?"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"max_tokens": 0}, "max_tokens must be 1 or more"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"text_input": ""}, "empty"),
        ({"text_input": "x" * 2 * CONTEXT}, "context"),
    ],
)
def test_a_bad_request_gets_an_error_and_the_next_an_answer(triton, expected, body, cause):
    status, text = triton.post("generate", **body)
    assert (status, cause in json.loads(text)["error"]) == (400, True), text
    assert triton.generate()["text_output"] == expected


def test_a_cancelled_request_frees_the_model(triton, expected):
    started = time.monotonic()
    triton.generate(max_tokens=CONTEXT // 16)
    part_s = time.monotonic() - started
    with grpc_stream(triton, max_tokens=CONTEXT) as (client, results):
        assert results.get(timeout=120).as_numpy("text_output")[0]
        client.stop_stream(cancel_requests=True)
    started = time.monotonic()
    assert triton.generate()["text_output"] == expected
    assert time.monotonic() - started < 4 * part_s  # the whole answer would take over 16


def test_the_stub_keeps_the_budget(triton, tuned):
    triton.generate(text_input="Many words. " * 100, max_tokens=300, temperature=2)
    (stub,) = psutil.Process(triton.process.pid).children()
    budget = json.loads((tuned / "tuned.json").read_text())["budget"]["memory_bytes"]
    assert 0 < peak_bytes_of(stub.pid) <= budget


def test_a_failed_model_is_loaded_again(triton, tuned, expected):
    (records,) = tuned.parent.glob("stores/*/records.bin")
    hide(model := tuned.with_name(AWKWARD))  # so that nothing can repair the store
    os.truncate(records, 0)
    failures = [triton.post("generate", text_input=string.printable) for _ in range(2)]
    (model / "hidden").rename(model / "model.safetensors")
    errors = [json.loads(text).get("error") for _, text in failures]
    assert errors == 2 * ["the model failed; see the server's log"]
    assert "is damaged" in triton.log.read_text()
    assert triton.generate()["text_output"] == expected


def test_a_bundle_can_take_the_configs_place_and_the_context_can_be_set(tuned, expected, tmp_path):
    repository, command = exported(tuned, tmp_path / "repository", context="64")
    shutil.rmtree(config := repository / NAME / "1/tuned")
    cli("export", tuned, "--to", "bundle", "--out", config)
    with launched(repository, command) as triton:
        wait_until(triton.is_ready, LOADING_S)
        answer = triton.generate(max_tokens=99, return_finish_reason=True, **COUNTS)
    assert answer["text_output"].startswith(expected)
    assert answer["num_input_tokens"] + answer["num_output_tokens"] == 64 + 1
    assert answer["finish_reason"] == "length"


def failed_load(tuned, folder, numpy_folder=OLD_NUMPY, **settings):
    with launched(*exported(tuned, folder / "repository", **settings), numpy_folder) as triton:
        assert triton.process.wait(LOADING_S)
    return triton.log.read_text()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"memory": "1MiB"}, "the minimum is"), ({"context": "long"}, "must be a whole number")],
)
def test_a_bad_setting_fails_the_load(tuned, tmp_path, settings, cause):
    assert cause in failed_load(tuned, tmp_path, **settings)


@pytest.mark.skipif(not OLD_NUMPY, reason="needs a Triton that predates NumPy 2")
def test_a_stub_that_would_misread_tensors_fails_the_load(tuned, tmp_path):
    assert "misreads the arrays of NumPy 2" in failed_load(tuned, tmp_path, numpy_folder=None)


@pytest.mark.skipif(
    not OLD_NUMPY or sys.version_info >= (3, 12), reason="needs a stub that ignores the locale"
)
def test_a_path_that_the_stub_cannot_open_fails_the_load(tuned, tmp_path):
    assert "reads paths as ascii" in failed_load(tuned, tmp_path, store_dir="模型")


def test_the_store_dir_of_the_export_is_kept(tuned, tmp_path):
    cli("export", tuned, "--to", "triton", "--out", "out", "--store-dir", "stores", cwd=tmp_path)
    config = json.loads((tmp_path / "out" / NAME / "1/tuned/tuned.json").read_text())
    assert config["store"]["folder"] == str(tmp_path / "stores")


def test_a_replay_and_a_config_without_its_profile_are_refused(tuned, tmp_path):
    shutil.copy(tuned / "tuned.json", tmp_path)
    assert ".npz is missing" in refusal("export", tmp_path, "--to", "triton")
    cli("run", "builtin-small", "--max-error", 0, *QUICK, "--out", tmp_path / "replay")
    assert "FFN layers only" in refusal("export", tmp_path / "replay", "--to", "triton")


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("org/Model-1.5B", "Model-1.5B"),
        ("/models/big-00001-of-00003.GGUF", "big"),
        ("/models/.hidden%2F.gguf", "hidden_2F"),
        ("/models/模型", "model"),
    ],
)
def test_the_name_suits_a_url(model, name):
    assert model_name(model) == name
