"""`serve` on a real model, through the official client, in a budget that cannot hold it all."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import CHAT, serving
from support import cli, cli_json

from pinfer_tune.system.units import KIB, MIB

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGET, CONTEXT = 176 * MIB, 256
BODY_BYTES = 16 * KIB + 36 * CONTEXT
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("smol")
    setup = ["--quant", "q4_0", "--memory", BUDGET, "--context", CONTEXT, "--max-kl", 0]
    cli("run", SMOL, *setup, "--store-dir", "stores", "--trials", 1, "--time", "1s", cwd=root)
    return root / "tuned"


@pytest.fixture(scope="module")
def server(tuned):
    with serving(tuned, key="s3cret") as served:
        yield served


def chat(server, messages, **options):
    options = {"temperature": 0, "max_tokens": 16} | options
    return server.client.chat.completions.create(model=SMOL, messages=messages, **options)


def complete(server, prompt, **options):
    return server.client.completions.create(model=SMOL, prompt=prompt, **options)


def test_the_official_client_gets_generates_answers_whole_and_streamed(tuned, server):
    assert [model.id for model in server.client.models.list()] == [SMOL]
    assert server.client.models.retrieve(SMOL).id == SMOL
    expected = cli_json("generate", tuned, QUESTION[0]["content"], "--chat", "--max-tokens", 16)
    assert "Paris" in expected["text"]
    assert chat(server, QUESTION).choices[0].message.content == expected["text"]
    with server.client.chat.completions.stream(
        model=SMOL, messages=QUESTION, temperature=0, max_tokens=16
    ) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(pieces) == expected["text"]
    assert len(pieces) > 5

    chunks = complete(server, "1, 2, 3,", temperature=0, stop=" 7", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5, 6,"


def test_a_follow_up_turn_reuses_the_whole_conversation(server):
    first = chat(server, QUESTION)
    turns = [*QUESTION, first.choices[0].message, {"role": "user", "content": "And of Italy?"}]
    warm = chat(server, turns)
    cold = chat(server, turns, prompt_cache_key="another's")
    reused = [answer.usage.prompt_tokens_details.cached_tokens for answer in (warm, cold)]
    assert reused == [first.usage.total_tokens - 1, 0]
    assert warm.choices == cold.choices


def one_of_many(server, number):
    sampling = {"temperature": 0.7, "top_p": 0.9, "seed": number}
    messages = [{"role": "user", "content": f"Write a long story about {number} cats."}]
    if number % 50 == 0:  # a prompt that all but fills the context; each word is a token
        prompt = [" one", " two", " red", " big"][number // 50] * (CONTEXT - 1)
        assert complete(server, prompt, **sampling).usage.total_tokens >= CONTEXT
        return "full"
    if number % 4 == 1:
        with chat(server, messages, stream=True, max_tokens=None, temperature=0) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        return "left"
    if number % 4 == 2:
        *_, last = chat(server, messages, stream=True, max_tokens=3, **sampling)
        assert last.choices[0].finish_reason
        return "streamed"
    assert complete(server, f"Chapter {number}", max_tokens=3, **sampling).usage.completion_tokens
    return "whole"


def costly_refusals(server):
    """The largest body and the longest text that are looked into, and a body that is not."""
    objects = b'{"messages": [' + b"{}," * (BODY_BYTES // 3 - 10) + b"{}]}"
    assert server.ask(CHAT, objects).status == 400
    assert server.ask(CHAT, bytes(64 * MIB)).status == 413
    with pytest.raises(openai.BadRequestError, match="tokens, more than the context"):
        complete(server, "1 " * (6 * CONTEXT + KIB // 2))


def test_it_holds_its_budget_through_200_requests_of_which_some_leave(server):
    expected = chat(server, QUESTION).choices
    with ThreadPoolExecutor(8) as pool:
        ends = pool.map(lambda number: one_of_many(server, number), range(200))
        costly_refusals(server)
        assert Counter(ends) == {"full": 4, "left": 50, "streamed": 48, "whole": 98}
    server.wait_for_active(0)
    assert chat(server, QUESTION).choices == expected
    assert server.metric("requests_total", status="499") >= 25  # a few may end before they leave

    peak_bytes = server.peak_bytes()
    print(f"The peak is {peak_bytes / MIB:.1f} MiB, of {BUDGET // MIB} MiB.")
    assert 0.85 * BUDGET < peak_bytes <= BUDGET
    assert server.metric("read_bytes_total") > MIB * server.metric("generated_tokens_total")
