"""Answers that run together, and conversations that are kept in memory and on disk."""

import resource
import signal
import stat
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from converted_models import gguf_of
from schemas import SCHEMAS
from serving import CHAT, COMPLETIONS, least_mib, serving
from support import cli, make_checkpoint, wait_until

from pinfer_tune.system.units import MIB

CONTEXT = 1024


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 94, length).tolist()


def ask(server, prompt, headers=None, **fields):
    """The tokens with their exact log probabilities, and how much of the prompt was reused."""
    asked = {"prompt": prompt, "max_tokens": 24, "seed": 1, "logprobs": 0, "ignore_eos": True}
    found = server.ask(COMPLETIONS, asked | fields, headers).json
    return found["choices"], found["usage"]["prompt_tokens_details"]["cached_tokens"]


def alone(server, prompt, **fields):
    choices, cached = ask(server, prompt, cache_prompt=False, prompt_cache_key="alone", **fields)
    assert cached == 0
    return choices


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A mixture of 90 MiB, whose KV cache takes 12 MiB."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_local_experts": 80}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    folder = make_checkpoint(tmp_path_factory.mktemp("moe"), "mixtral", **sizes, **heads)
    return [folder, "--quant", "f16", "--context", CONTEXT, "--set", "threads=1"]


@pytest.fixture(scope="module")
def tight(model):
    """Memory for one full context, and for a few experts."""
    return [*model, "--memory", f"{least_mib(*model) + 3}MiB"]


@pytest.fixture(scope="module")
def server(tight):
    with serving(*tight) as served:
        yield served


def parked_files(server):
    found = []
    for file in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # a socket that has just closed
            found += [file] * ("(deleted)" in str(file.readlink()) and int(file.name) > 2)
    return found


def test_answers_share_their_steps_and_reads_and_are_the_same_as_alone(streaming):
    prompts, names = [text(seed, 20 + seed) for seed in range(4)], ("decode_steps", "read_bytes")
    uncached = ["--context", 256, "--set", "hot_neuron_threshold=0", "--set", "cache_size=0"]

    def counted(server, work):
        before = np.array([server.metric(f"{name}_total") for name in names])
        found = [one["logprobs"] for each in work for one in alone(server, each, max_tokens=100)]
        return found, [server.metric(f"{name}_total") for name in names] - before

    with serving(streaming[0], "--quant", "f16", *uncached) as server:
        (expected, apart), (found, together) = counted(server, prompts), counted(server, [prompts])
    assert found == expected
    assert (together < [0.4, 0.9] * apart).all()


def test_a_short_request_does_not_wait_for_a_long_one(model):
    with serving(*model, "--context", 16384) as server:
        for long in (
            {"prompt": [5] * 16000, "n": 2, "max_tokens": 1},  # whose second choice waits
            {"prompt": "Hi", "max_tokens": -1, "ignore_eos": True},
        ):
            with closing(server.send(COMPLETIONS, long)):
                wait_until(lambda: server.metric("answers_running") == 1)
                ask(server, text(0, 10))
                assert server.metric("answers_running") >= 1
                assert server.metric("prompt_tokens_total") < 2 * 16000
            wait_until(lambda: server.metric("answers_running") == 0)


def test_answers_that_outgrow_the_memory_take_turns_and_stay_the_same(server):
    prompts = [text(seed, 200) for seed in (10, 11, 12)]
    expected = [alone(server, prompt, max_tokens=400) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda prompt: ask(server, prompt, max_tokens=400)[0], prompts))
    assert found == expected
    assert server.metric("preemptions_total") > 0
    assert server.peak_bytes() <= server.metric("memory_budget_bytes")


def take_turns(server, length, least_kept):
    talks = [text(20, 30) + text(seed, length - 30) for seed in (21, 22)]  # with a common start
    for turn in range(3):
        for talk in talks:
            found, cached = ask(server, talk)
            assert cached >= least_kept(len(talk)) if turn else cached <= 30
            assert found == alone(server, talk)
            ask(server, talk[:30] + text(turn, 5))  # as for a title
            talk += text(turn, 10)


def test_conversations_take_turns_from_disk_in_files_that_have_no_name(server):
    take_turns(server, 800, lambda length: length - 10)
    assert {stat.S_IMODE(file.stat().st_mode) for file in parked_files(server)} == {0o600}


def test_conversations_take_turns_in_memory(model):
    with serving(*model, "--conversation-cache", 0) as server:
        take_turns(server, 800, lambda length: length - 10)
        assert parked_files(server) == []


@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3.8", "gpt-oss", "deepseek-v3"])
def test_any_kind_of_state_comes_back_from_disk(tmp_path, name):
    options, prompt = (
        [gguf_of(name), "--context", 256, "--keep-conversations", tmp_path],
        text(0, 90),
    )
    with serving(*options) as server:
        ask(server, prompt, max_tokens=60)
        server.process.terminate()
        assert server.process.wait(60) == 0
    with serving(*options) as server:
        found, cached = ask(server, follow_up := prompt[:-3] + text(1, 20))
        assert (found, cached >= len(prompt) - 17) == (alone(server, follow_up), True)


def test_other_keys_and_other_cache_keys_share_nothing(tight):
    owners = [("a", ""), ("b", ""), ("a", "x"), ("b", "x")]
    with serving(*tight, "--api-key", "a", "--api-key", "b") as server:
        for length in (100, 700):  # in memory, and on disk
            prompt = text(length, length)
            cached = [
                ask(server, prompt, {"authorization": f"Bearer {key}"}, prompt_cache_key=name)[1]
                for key, name in owners * 2
            ]
            assert cached == [0] * 4 + [length - 1] * 4


def test_a_conversation_that_the_disk_cannot_take_stays_in_free_memory(tight):
    with serving(*tight, "--conversation-cache", "1MiB") as server:
        ask(server, prompt := text(0, 700), max_tokens=1, cache_prompt=False)
        ask(server, prompt[:5] + text(1, 20))
        assert ask(server, prompt + text(2, 9))[1] == 700


def test_parked_files_leave_descriptors_for_connections(tight):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, usual[1]))
    try:
        with serving(*tight) as server:
            for seed in range(40):
                ask(server, text(seed, 33), max_tokens=1)
            assert len(parked_files(server)) == 25
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_the_disk_holds_no_more_than_it_may(tight, tmp_path):
    with serving(
        *tight, "--conversation-cache", "20MiB", "--keep-conversations", tmp_path
    ) as server:
        for seed in range(6):
            ask(server, text(seed, 700), max_tokens=1)
        assert 10 * MIB < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 20 * MIB
        assert [ask(server, text(seed, 700), max_tokens=1)[1] for seed in (4, 0)] == [699, 0]


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def test_kept_files_are_private_and_damaged_or_foreign_ones_are_passed_over(model, tmp_path):
    kept, prompts = tmp_path / "kept", [text(seed, 100) for seed in range(6)]
    with serving(*model, "--keep-conversations", kept) as server:
        expected = [ask(server, prompt)[0] for prompt in prompts]
        server.process.send_signal(signal.SIGINT)
        server.process.wait(60)
    files = sorted(kept.iterdir())
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (kept, *files)]
    assert modes == [0o700] + [0o600] * 6
    with serving(*model, "--quant", "q8_0", "--keep-conversations", kept) as other:
        assert [ask(other, prompt)[1] for prompt in prompts] == [0] * 6

    for path, at in zip(files, (50, 100, 200_000, -1), strict=False):
        flip(path, at)
    files[4].write_bytes(files[4].read_bytes()[:-5000])
    (mine := kept / "notes.conversation").write_text("mine")
    with serving(*model, "--keep-conversations", kept) as server:
        found, cached = zip(*(ask(server, prompt) for prompt in prompts), strict=True)
    assert (list(found), sorted(cached)) == (expected, [0] * 5 + [99])
    assert mine.read_text() == "mine"


def test_the_memory_bounds_parallel_and_schemas(model, server):
    many = [*model, "--parallel", 16]
    options = ["--port", 0, "--memory", f"{least_mib(*many)}MiB"]
    assert (
        "state of 4 answers; lower --parallel"
        in cli("serve", *many, *options, check=False, timeout=120).stderr
    )
    answer = server.ask(COMPLETIONS, {"prompt": "Hi", "response_format": {"type": "json_object"}})
    assert (answer.status, "more --memory" in answer.error["message"]) == (400, True)


def one_of_many(server, number):
    rng = np.random.default_rng(number)
    words = "".join(
        map(
            chr, rng.integers(97, 123, int(rng.choice([5, 60, 300, 900], p=[0.6, 0.3, 0.07, 0.03])))
        )
    )
    chat = {"messages": [{"role": "user", "content": f"{number % 7} {words}"}], "max_tokens": 8}
    form = {"type": "json_object", "schema": SCHEMAS[number % len(SCHEMAS)]}
    path, body = [
        (CHAT, chat | {"stream": True, "prompt_cache_key": str(number % 3)}),
        (CHAT, chat | {"n": 3, "logprobs": True, "top_logprobs": 20}),
        (CHAT, chat | {"response_format": form}),
        (COMPLETIONS, {"prompt": words, "echo": True, "logprobs": 5, "max_tokens": 0}),
        ("/v1/responses", {"input": words, "max_output_tokens": 8, "stream": True}),
        ("/v1/messages", chat),
        ("/tokenize", {"content": words}),
        (CHAT, chat | {"stream": True, "max_tokens": -1, "ignore_eos": True}),
    ][number % 8]
    if number % 8 == 7 or number % 13 == 0:
        with closing(server.send(path, body)) as connection:
            if number % 2:
                connection.getresponse().close()
        return "left"
    return server.ask(path, body).status


def test_the_budget_holds_through_1000_mixed_requests_of_which_some_leave(model):
    budget = least_mib(*model, "--queue", 32) + 70
    with serving(*model, "--queue", 32, "--memory", f"{budget}MiB") as server:
        expected = alone(server, text(0, 50))
        with ThreadPoolExecutor(16) as pool:
            ends = Counter(pool.map(lambda number: one_of_many(server, number), range(1000)))
        assert set(ends) == {200, "left"}
        server.wait_for_active(0)
        assert alone(server, text(0, 50)) == expected
        assert server.peak_bytes() <= budget * MIB
        assert "failed" not in server.log
