"""Real clients against real models, on loopback."""

import json
from typing import Literal

import httpx
import numpy as np
import pytest
import torch
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from serving import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the capital of France?"
WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
ASKED = {"model": GRANITE, "temperature": 0}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


class Capital(BaseModel):
    """A country's capital."""

    city: str
    continent: Literal["Africa", "America", "Asia", "Europe"]
    letters: int = Field(ge=1, le=30)


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def server():
    with serving(GRANITE, "--quant", "q8_0", "--context", 1024, key="s3cret") as served:
        yield served


def test_openai_chats_completes_and_responds(server):
    client = server.client
    chat = client.chat.completions.create(messages=[user(QUESTION)], max_tokens=20, **ASKED)
    response = client.responses.create(input=QUESTION, max_output_tokens=20, **ASKED)
    assert "Paris" in chat.choices[0].message.content == response.output_text
    completion = client.completions.create(prompt="1, 2, 3,", stop=" 7", **ASKED)
    assert completion.choices[0].text == " 4, 5, 6,"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_openai_makes_a_tool_round_trip(server, choice):
    create, tools = (
        server.client.chat.completions.create,
        [{"type": "function", "function": WEATHER}],
    )
    messages = [user("What is the current weather in Oslo?")]
    asked = ASKED | {"tools": tools, "max_tokens": 60}
    message = create(messages=messages, tool_choice=choice, **asked).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Oslo"},
    )
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees, sunny"}]
    assert "17" in create(messages=messages, **asked).choices[0].message.content


def test_openai_parses_into_a_pydantic_model(server):
    client = server.client
    chat = client.chat.completions.parse(
        messages=[user(QUESTION)], response_format=Capital, **ASKED
    )
    response = client.responses.parse(input=QUESTION, text_format=Capital, **ASKED)
    assert chat.choices[0].message.parsed == response.output_parsed
    assert (response.output_parsed.city, response.output_parsed.continent) == ("Paris", "Europe")


def test_anthropic_streams_continues_an_answer_and_forces_a_tool(server):
    messages = server.anthropic.messages
    asked = {"model": GRANITE, "max_tokens": 40, "extra_body": {"temperature": 0}}
    with messages.stream(messages=[user(QUESTION)], system="Be brief.", **asked) as stream:
        assert "Paris" in "".join(stream.text_stream)
    begun = [user(QUESTION), {"role": "assistant", "content": "The capital of France is"}]
    assert messages.create(messages=begun, **asked).content[0].text.startswith(" Paris")
    tool = {"name": WEATHER["name"], "input_schema": WEATHER["parameters"]}
    forced = {"tools": [tool], "tool_choice": {"type": "tool", "name": tool["name"]}}
    (call,) = messages.create(messages=[user("The weather in Oslo?")], **forced, **asked).content
    assert call.input == {"city": "Oslo"}


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(server, method):
    with httpx.Client(trust_env=False) as http:
        model = ChatOpenAI(base_url=server.url, api_key="s3cret", http_client=http, **ASKED)
        assert model.with_structured_output(Capital, method=method).invoke(QUESTION).city == "Paris"


FACTS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Berlin"]),
    ("Water freezes when it gets very", ["cold", "loud", "expensive to buy"]),
    ("Zoë counted: one, two, three,", ["four", "naïve café", "seven"]),
    ("A dog has four", ["legs", "wings", "telephones and a hat"]),
]


def test_lm_evals_log_likelihoods_are_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    import datasets
    import lm_eval

    rows = datasets.Dataset.from_list([{"start": start, "endings": ends} for start, ends in FACTS])
    task = {
        "task": "facts",
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    with serving(SMOL, "--quant", "f16", "--context", 512) as server:
        options = {"model": SMOL, "base_url": f"{server.url}/completions", "batch_size": 4}
        found = lm_eval.simple_evaluate("local-completions", options, [task], bootstrap_iters=0)

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    samples = sorted(found["samples"]["facts"], key=lambda sample: sample["doc_id"])
    for (start, endings), sample in zip(FACTS, samples, strict=True):
        for ending, (likelihood, is_greedy) in zip(endings, sample["filtered_resps"], strict=True):
            ids, given = tokenizer.encode(f"{start} {ending}"), len(tokenizer.encode(start))
            with torch.no_grad():
                scores = (
                    model(torch.tensor([ids])).logits[0, given - 1 : -1].log_softmax(-1).numpy()
                )
            own = scores[np.arange(len(scores)), ids[given:]]
            assert likelihood == pytest.approx(own.sum(), abs=0.03)
            assert is_greedy == (scores.argmax(-1) == ids[given:]).all()
    assert found["results"]["facts"]["acc,none"] == 1
