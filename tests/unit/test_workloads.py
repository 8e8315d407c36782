"""Workloads: a file of requests as people save it, the presets, and what a search then varies."""

import json

import pytest

from pinfer_tune.deploy.request_log import MAX_REQUESTS, read_requests, workload_of
from pinfer_tune.deploy.workloads import open_workload, workload_for
from pinfer_tune.hooks import registry
from pinfer_tune.measure.workload import PRESETS, Workload
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

SECRET = "Zebra patients 模型 "
CACHED = {"cache_read_input_tokens": 5000, "cache_creation_input_tokens": 300}
LINES = [
    {"prompt": SECRET * 5 + "a" * 100, "max_tokens": 10},
    {"prompt": SECRET * 5 + "b" * 300, "max_tokens": 30, "concurrency": 3, "temperature": 0},
]


def read(tmp_path, content):
    """A token is a byte."""
    if isinstance(content, list):
        content = "\n".join(json.dumps(line, ensure_ascii=False) for line in content)
    (path := tmp_path / "requests.jsonl").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return workload_of(read_requests(path), lambda text: len(text.encode()))


def test_a_file_gives_its_mean_lengths_and_what_its_prompts_share(tmp_path):
    shared = 5 * len(SECRET.encode())
    assert read(tmp_path, LINES) == Workload("file", shared + 200, shared, 20, shared + 330, 3)


def test_each_conversation_shares_its_own_turns_in_any_order(tmp_path):
    turns = [{"prompt": letter * size} for size in (300, 100, 200) for letter in "ab"]
    assert read(tmp_path, turns).shared_tokens == (100 + 200) * 2 // 5


@pytest.mark.parametrize(
    ("line", "prompt", "shared", "answer"),
    [
        ({"messages": [{"role": "user", "content": "x" * 40}]}, 45, 0, 128),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "xy"}]}]}, 7, 0, 128),
        ({"custom_id": "1", "body": {"prompt": "abc", "max_completion_tokens": 7}}, 3, 0, 7),
        ({"instructions": "ab", "input": "abc", "max_output_tokens": 9}, 5, 0, 9),
        ({"prompt": [5, 6, 7, 8], "max_tokens": 99, "usage": {"completion_tokens": 4}}, 4, 0, 4),
        ({"prompt": "ab", "max_tokens": -1, "usage": {"completion_tokens": 0}}, 2, 0, 128),
        ({"prompt_tokens": 900, "shared_tokens": 800, "output_tokens": 50.0}, 900, 800, 50),
        ({"timestamp": 0, "input_length": 70, "output_length": 3, "hash_ids": [1]}, 70, 0, 3),
        ({"prompt": "x" * 90, "usage": {"prompt_tokens": 30}}, 30, 0, 128),
        ({"usage": CACHED | {"input_tokens": 12, "output_tokens": 100}}, 5312, 5000, 100),
        ({"usage": CACHED | {"input_tokens": 0}}, 5300, 5000, 128),
        ({"usage": CACHED | {"prompt_tokens": 5312}}, 5312, 5000, 128),
        ({"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 64}}, 90, 64, 128),
        ({"input_tokens": 90, "input_tokens_details": {"cached_tokens": 64}}, 90, 64, 128),
    ],
)
def test_the_usual_forms_of_a_request(tmp_path, line, prompt, shared, answer):
    assert read(tmp_path, [line]) == Workload("file", prompt, shared, answer, prompt + answer)


def test_a_text_that_was_withheld_is_neither_counted_nor_taken_to_be_shared(tmp_path):
    lines = [{"prompt": "[redacted]", "usage": {"prompt_tokens": n}} for n in (2000, 4000)]
    assert read(tmp_path, lines) == Workload("file", 3000, 0, 128, 4128)


def test_an_image_does_not_count_as_its_text(tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 9000}}
    for part in (image, {"type": "tool_result", "content": [image]}, {"type": "video_url"}):
        with pytest.raises(InputError, match=r"line 1: .*only text"):
            read(tmp_path, [{"messages": [{"role": "user", "content": [part]}]}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\n\n", " \n"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    text = "".join(json.dumps(line, ensure_ascii=False) + end for line in LINES)
    assert read(tmp_path, text.encode(encoding)) == read(tmp_path, LINES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "has no requests"),
        (f'{{"prompt": "a"}}\n{{"prompt": "{SECRET}', "line 2, is not one whole JSON object"),
        (f'["{SECRET}"]', "line 1, is not a JSON object"),
        ('{"prompt": ' + "[" * 100_000, "nested too deeply"),
        ([{"question": SECRET}], "line 1: a request needs a prompt"),
        ([{"prompt": SECRET, "max_token": 5}], "max_token.*max_tokens"),
        ([{"Prompt": SECRET}], "Prompt.*prompt"),
        ([{"prompt": SECRET, "max_tokens": "5"}], "max_tokens must be a whole number"),
        ([{"prompt_tokens": 5, "shared_tokens": 6}], "shared_tokens must be .* to 5"),
        ([{"prompt": "a", "concurrency": 0}], "concurrency must be"),
        ([{"messages": SECRET}], "messages must be an array"),
        ([{"messages": [{"from": "human", "value": SECRET}]}], "a role and a content"),
        ([{"messages": [{"content": SECRET, "images": ["AAAA"]}]}], "only text"),
        ([{"prompt": SECRET, "images": ["AAAA"]}], "only text"),
        ('{"prompt": "a", "about": {"Zebra": 1, "Zebra": 2}}', "a key more than once"),
        ([{"prompt_tokens": 1}] * (MAX_REQUESTS + 1), "more than 100000 requests"),
    ],
    ids=range(16),
)
def test_bad_input_is_named_and_never_quoted(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as raised:
        read(tmp_path, content)
    assert "Zebra" not in str(raised.value)


def test_only_a_sample_of_a_large_file_is_tokenised(tmp_path):
    lines = [json.dumps({"prompt": f"{number} " + "x" * 20_000}) for number in range(1000)]
    (tmp_path / "large").write_text("\n".join(lines))
    counted = []
    found = workload_of(
        read_requests(tmp_path / "large"), lambda t: counted.append(len(t)) or len(t) // 4
    )
    assert sum(counted) < 1.1 * 2**20
    assert found.prompt_tokens == pytest.approx(5000, rel=0.01)


def test_the_context_follows_the_workload_and_only_a_preset_gives_way(llama, tmp_path):
    description, quiet = registry.reader(str(llama)).describe(str(llama)), Reporter()
    assert workload_for(open_workload("Agent"), None, None, quiet) == (PRESETS["agent"], 8192)
    shortened, _ = workload_for(open_workload("chat"), description, 128, quiet)
    assert shortened == Workload("chat", 102, 89, 25, 128)
    (path := tmp_path / "own").write_text(json.dumps({"prompt": "é" * 100, "max_tokens": 20}))
    assert workload_for(open_workload(str(path)), description, None, quiet) == (
        Workload("file", 200, 0, 20, 220),
        2048,
    )
    with pytest.raises(InputError, match="needs --context 220"):
        workload_for(open_workload(str(path)), description, 128, quiet)
    with pytest.raises(InputError, match="no file, and none of chat, rag, agent"):
        workload_for(open_workload("caht"), description, 128, quiet)
