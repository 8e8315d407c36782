import json
from collections import Counter

import numpy as np
import pytest
from support import END, cli, make_checkpoint, pack

import pinfer_tune
from pinfer_tune import InputError, Setup
from pinfer_tune.engine.sampler import Sampler
from pinfer_tune.measure.quality import kl_divergence
from pinfer_tune.model.sampling import Sampling
from pinfer_tune.model.tokenizer import Prompt

LOGITS = np.log(np.float32([0.1, 0.5, 0.15, 0.25]))


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (0, 1, [0, 1, 0, 0]),
        (1, 1, [0.1, 0.5, 0.15, 0.25]),
        (0.5, 1, np.array([1, 25, 2.25, 6.25]) / 34.5),
        (1, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1, 0.01, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(temperature, top_p, expected):
    sample = Sampler(Sampling(temperature, top_p=top_p), 0)
    counts = Counter(sample(LOGITS) for _ in range(5000))
    np.testing.assert_allclose([counts[token] / 5000 for token in range(4)], expected, atol=0.02)


def test_kl_is_from_the_reference():
    expected = 0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)
    assert kl_divergence(np.float32([3, 3]), np.log(np.float32([9, 1]))) == pytest.approx(expected)


def test_a_character_split_over_tokens_streams_whole(llama, tmp_path):
    tokenizer = pack(llama, tmp_path).load_tokenizer()
    text_of = tokenizer.streamer(tokenizer.encode("é"))
    assert [text_of(token) for token in [*tokenizer.encode("a世b"), END]] == [
        "a",
        "",
        "",
        "世",
        "b",
        "",
    ]


def test_chat_uses_the_template_and_keeps_the_users_text_as_text(llama, tmp_path):
    tokenizer = pack(llama, tmp_path).load_tokenizer()
    assert tokenizer.encode_prompt(Prompt("{{ 6 * 7 }}", chat=True), 99) == tokenizer.encode(
        "[user] {{ 6 * 7 }}<end>[bot]"
    )


@pytest.fixture(scope="module")
def model(llama):
    return pinfer_tune.load(llama, Setup(context=16))


def ids(model, prompt="Hello", **options):
    return [token.id for token in model.generate(prompt, **options)]


def test_generation_ends_at_max_tokens_or_a_full_context(model):
    assert len(ids(model, max_tokens=3)) == 3
    assert len(ids(model)) == 12  # the last token needs no place in the context
    assert len(ids(model, "x" * 16)) == 1


def test_the_last_token_says_why_it_is_the_last(model):
    for max_tokens, count, reason in [(3, 3, "length"), (12, 12, "length"), (13, 12, "context")]:
        reasons = [token.finish_reason for token in model.generate("Hello", max_tokens=max_tokens)]
        assert reasons == [None] * (count - 1) + [reason]


def test_the_command_says_that_the_context_is_full(llama):
    plain, as_json = (
        cli("generate", llama, "Hello", "--context", 16, *j) for j in ([], ["--json"])
    )
    for result in (plain, as_json):
        assert "cut off, because the context of 16 tokens is full" in result.stderr
    assert json.loads(as_json.stdout)["finish_reason"] == "context"


def test_generation_ends_at_a_stop_token(model, tmp_path):
    free = ids(model)
    folder = make_checkpoint(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, free[2]]}))
    tokens = list(pinfer_tune.load(folder, Setup(context=16)).generate("Hello"))
    assert [token.id for token in tokens] == free[: free.index(free[2]) + 1]
    assert tokens[-1].finish_reason == "stop"


def test_a_seed_repeats_a_sample(model):
    first, again, other = (ids(model, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_an_overtaken_generation_stops_instead_of_mixing_texts(model):
    first = model.generate("one")
    next(first)
    next(model.generate("two"))
    with pytest.raises(RuntimeError, match="later generation"):
        next(first)


def test_messages_go_through_the_template_and_their_start_is_not_read_again(llama):
    model = pinfer_tune.load(llama, Setup(context=64))
    turns = [{"role": "developer", "content": "Be"}, {"role": "user", "content": "Hi <end>"}]
    written = [*model.tokenize("[system] Be<end>[user] Hi <en"), *model.tokenize("d><end>[bot]")]
    assert model.tokenize(turns) == written
    assert ids(model, turns[1:], max_tokens=8) == ids(model, "Hi <end>", chat=True, max_tokens=8)
    first, steps = ids(model, turns, max_tokens=8), []
    model._engine.ffn.after_layer = lambda layer, step: steps.append(len(step.tokens))
    assert (ids(model, turns, max_tokens=8), set(steps)) == (first, {1})


@pytest.mark.parametrize(
    ("messages", "cause"),
    [([], "messages must not be empty"), ([{"role": "x", "content": ""}], r"messages\[0\].role")],
)
def test_bad_messages_are_refused_by_name(model, messages, cause):
    with pytest.raises(InputError, match=cause):
        model.generate(messages)
