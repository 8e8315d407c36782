"""Each option's effect, against logits from an engine of the test's own."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from schemas import SCHEMAS
from serving import CHAT, COMPLETIONS, serving
from support import END, all_outputs, engine_for, pack

PROMPT = [39, 68, 75, 75, 78, 39, 68]
CONTEXT = 512


@pytest.fixture(scope="module")
def server(llama):
    with serving(llama, "--quant", "f16", "--context", CONTEXT, "--set", "threads=1") as served:
        yield served


@pytest.fixture(scope="module")
def logits_of(llama, tmp_path_factory):
    engine = engine_for(pack(llama, tmp_path_factory.mktemp("own")), context=CONTEXT)
    return lambda ids: all_outputs(engine, ids, 16).astype(np.float64)


@pytest.fixture(scope="module")
def ids_of(server):
    pieces = [server.ask("/detokenize", {"tokens": [token]}).json["content"] for token in range(94)]
    assert pieces == [chr(ord("!") + token) for token in range(94)]
    names = {}
    for token in range(END + 1):
        echoed = choices(server, prompt=[token], max_tokens=0, echo=True, logprobs=0)[0]
        names[echoed["logprobs"]["tokens"][0]] = token
    return lambda choice: [names[name] for name in choice["logprobs"]["tokens"]]


def choices(server, **fields):
    known = {"logit_bias": {"257": -100, "258": -100} | fields.pop("logit_bias", {})}  # no text
    answer = server.ask(
        COMPLETIONS, {"prompt": PROMPT, "temperature": 0, "logprobs": 0} | known | fields
    )
    assert answer.status == 200, answer.body
    return answer.json["choices"]


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def changed(logits, text, new, fields):
    for token, bias in ({"257": -100, "258": -100} | fields.get("logit_bias", {})).items():
        logits[int(token)] += bias
    factor = fields.get("repetition_penalty") or fields.get("repeat_penalty", 1)
    for token in set(text[-fields.get("repeat_last_n", len(text)) :]):
        logits[token] *= factor if logits[token] < 0 else 1 / factor
    for token, count in Counter(new).items():
        logits[token] -= fields.get("presence_penalty", 0) + count * fields.get(
            "frequency_penalty", 0
        )
    return logits


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 1.5},
        {"presence_penalty": -1},
        {"frequency_penalty": 0.2},
        {"repetition_penalty": 1.6},
        {"repeat_penalty": 0.6, "repeat_last_n": 3},
        {"logit_bias": {"5": 2.5, "9": 2}},
        {"logit_bias": {str(END): 100}},
        {"presence_penalty": 0.3, "frequency_penalty": 0.1, "repetition_penalty": 0.8},
    ],
    ids=str,
)
def test_penalties_and_biases_change_the_choice_as_their_formulas_say(
    server, logits_of, ids_of, fields
):
    expected = []
    for _ in range(60):
        text = PROMPT + expected
        expected.append(int(changed(logits_of(text)[-1], text, expected, fields).argmax()))
    plain, found = (
        ids_of(choices(server, max_tokens=60, ignore_eos=True, **own)[0]) for own in ({}, fields)
    )
    assert plain != found == expected


@pytest.mark.parametrize("fields", [{"top_k": 3}, {"min_p": 0.6}, {"top_p": 0.1}])
def test_n_choices_follow_the_truncated_distribution(server, logits_of, ids_of, fields):
    odds = np.exp(log_softmax(changed(logits_of(PROMPT)[-1], PROMPT, [], {})))
    order = np.argsort(-odds)
    kept = fields.get("top_k") or (odds >= fields.get("min_p", 2) * odds.max()).sum()
    kept = order[: kept or np.searchsorted(np.cumsum(odds[order]), fields["top_p"]) + 1]
    asked = {"n": 128, "max_tokens": 1, "temperature": 1, **fields}
    drawn = [one for seed in range(0, 1024, 128) for one in choices(server, seed=seed, **asked)]
    counts = Counter(ids_of(one)[0] for one in drawn)
    assert set(counts) == set(kept)
    shares = [counts[token] / len(drawn) for token in kept]
    np.testing.assert_allclose(shares, odds[kept] / odds[kept].sum(), atol=0.05)
    assert [one["index"] for one in drawn[:128]] == list(range(128))
    assert choices(server, seed=0, **asked) == drawn[:128]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_each_prompt_of_a_list(server, logits_of, ids_of, max_tokens):
    prompts = [PROMPT, np.random.default_rng(0).integers(0, 94, 300).tolist(), [7]]
    found = choices(server, prompt=prompts, echo=True, logprobs=4, max_tokens=max_tokens)
    for prompt, choice in zip(prompts, found, strict=True):
        ids, scores = ids_of(choice), choice["logprobs"]
        assert (ids[: len(prompt)], len(ids)) == (prompt, len(prompt) + max_tokens)
        assert choice["text"].startswith("".join(chr(ord("!") + token) for token in prompt))
        assert scores["text_offset"][: len(prompt)] == list(range(len(prompt)))
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        expected = log_softmax(logits_of(ids))[:-1]
        own = expected[np.arange(len(expected)), ids[1:]]
        np.testing.assert_allclose(scores["token_logprobs"][1:], own, atol=1e-5)
        for top, row in zip(scores["top_logprobs"][1:], expected, strict=True):
            assert max(top.values()) == pytest.approx(row.max(), abs=1e-5)


def test_a_chats_logprobs_are_the_models_own_whole_and_streamed(server, logits_of):
    asked = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
    asked |= {"seed": 1, "temperature": 2, "logprobs": True, "top_logprobs": 5}
    whole = server.client.chat.completions.create(**asked).choices[0]
    chunks = server.client.chat.completions.create(**asked, stream=True)
    assert [one for c in chunks for one in c.choices[0].logprobs.content] == whole.logprobs.content
    ids = server.ask("/tokenize", {"content": "[user] Hi<end>[bot]"}).json["tokens"]
    expected = np.sort(log_softmax(logits_of(ids)[-1]))[::-1][:5]
    first = whole.logprobs.content[0]
    np.testing.assert_allclose([one.logprob for one in first.top_logprobs], expected, atol=1e-5)
    spelt = bytes(byte for one in whole.logprobs.content for byte in one.bytes)
    assert spelt.decode(errors="replace").startswith(whole.message.content)


def test_no_limit_fills_the_context_and_a_stop_token_ends_it_unless_ignored(server):
    biased = {"logit_bias": {str(END): 100}, "max_tokens": -1}
    (stopped,), (ignored,) = choices(server, **biased), choices(server, **biased, ignore_eos=True)
    assert (stopped["finish_reason"], stopped["logprobs"]["tokens"]) == ("stop", ["<end>"])
    assert len(ignored["logprobs"]["tokens"]) == CONTEXT + 1 - len(PROMPT)


def test_usage_counts_each_prompt_once_and_can_come_with_every_chunk(server):
    asked = {
        "prompt": [PROMPT, [1, 2]],
        "n": 3,
        "max_tokens": 4,
        "ignore_eos": True,
        "stream": True,
    }
    options = {"include_usage": True, "continuous_usage_stats": True}
    lines = server.ask(COMPLETIONS, asked | {"stream_options": options}).body.split(b"\n\n")[:-2]
    usages = [json.loads(line.removeprefix(b"data: "))["usage"] for line in lines]
    assert (usages[-1]["prompt_tokens"], usages[-1]["completion_tokens"]) == (9, 24)
    assert usages[0]["completion_tokens"] == 1


def test_labels_and_fields_that_ask_for_nothing_are_accepted(server):
    idle = {"user": "a", "store": True, "metadata": {"a": 1}, "service_tier": "flex", "best_of": 1}
    assert choices(server, **idle, tools=[], min_tokens=0) == choices(server)


def test_tokenize_gives_pieces_and_takes_more_than_the_context(server):
    found = server.ask("/tokenize", {"content": "aé", "with_pieces": True}).json["tokens"]
    assert [one["piece"] for one in found] == ["a", [0xC3], [0xA9]]
    long = server.ask("/tokenize", {"prompt": "é" * CONTEXT}).json
    assert (long["count"], long["max_model_len"]) == (2 * CONTEXT, CONTEXT)
    assert server.ask("/detokenize", {"tokens": long["tokens"]}).json["prompt"] == "é" * CONTEXT
    assert server.ask("/detokenize", {"tokens": [259]}).status == 400


def test_200_answers_of_a_random_model_keep_to_their_schemas(server):
    def ending(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        asked = {
            "messages": [{"role": "user", "content": str(seed)}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            },
            "logit_bias": {str(ord(c) - ord("!")): 2 for c in '"]}'},
            "seed": seed,
            "max_tokens": 300,
        }
        choice = server.ask(CHAT, asked).json["choices"][0]
        if choice["finish_reason"] == "stop":
            checker = jsonschema.FormatChecker()
            jsonschema.validate(
                json.loads(choice["message"]["content"]), schema, format_checker=checker
            )
        return choice["finish_reason"]

    with ThreadPoolExecutor(6) as pool:
        endings = Counter(pool.map(ending, range(200)))
    assert endings["stop"] > 170
    assert endings["stop"] + endings["length"] == 200
