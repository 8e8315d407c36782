"""The sampler's settings, and those that a model's files recommend."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from gguf_files import convert, with_keys
from support import cli_json, make_checkpoint, pack, refusal
from tokenizer_files import read, write_json

import pinfer_tune
from pinfer_tune import InputError, Setup
from pinfer_tune.engine.memory import _BYTES_PER_LOGIT
from pinfer_tune.engine.sampler import Sampler
from pinfer_tune.model.sampling import Sampling
from pinfer_tune.serve.limits import Limits
from pinfer_tune.serve.planning import Planner
from pinfer_tune.serve.protocols.completions import Body

LOGITS = np.log(np.float32([0.1, 0.5, 0.15, 0.25]))
ADVICE = {"temperature": 1.5, "top_k": 3, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.1}


def assert_draws(sample, weights):
    counts = Counter(sample(LOGITS) for _ in range(3000))
    assert set(counts) == set(np.flatnonzero(weights))
    shares = [counts[token] / 3000 for token in range(4)]
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"top_k": 1}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 50, 15, 25]),
        ({"top_k": 9}, [10, 50, 15, 25]),
        ({"min_p": 0.25}, [0, 50, 15, 25]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"min_p": 0.2, "temperature": 0.5}, [0, 4, 0, 1]),  # the temperature comes first
        ({"top_k": 3, "top_p": 0.8}, [0, 2, 0, 1]),  # top_p is a share of what top_k leaves
        ({"top_p": 0.6, "min_p": 0.45}, [0, 2, 0, 1]),  # and not of what min_p leaves
        ({"top_p": 0.95, "min_p": 0.4}, [0, 2, 0, 1]),
    ],
    ids=str,
)
def test_sampling_follows_the_distribution(settings, weights):
    assert_draws(Sampler(Sampling(**settings), 0), weights)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.99}, {"top_p": 0.99, "top_k": 200_000}])
def test_sampling_a_large_vocabulary_stays_within_the_memory_plan(settings):
    logits = np.zeros(262_144, np.float32)  # no token can be ruled out
    tracemalloc.start()
    try:
        Sampler(Sampling(**settings))(logits)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert logits.nbytes + peak_bytes <= _BYTES_PER_LOGIT * len(logits)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (ADVICE, Sampling(**ADVICE)),
        ({"do_sample": True, "top_k": 20.0, "top_p": "0.8"}, Sampling(top_k=20, top_p=0.8)),
        (ADVICE | {"do_sample": False}, Sampling()),
        ({"temperature": 0.6, "top_k": -1, "top_p": None, "min_p": "x"}, Sampling(0.6)),
        ({"temperature": 10**400, "top_k": 0.5, "top_p": 0, "min_p": True}, Sampling()),
    ],
)
def test_a_checkpoint_recommends_by_its_generation_config(tmp_path, stated, expected):
    model = write_json(make_checkpoint(tmp_path), generation_config=stated)
    assert read(model)[1].sampling == expected


def test_a_gguf_recommends_by_its_keys(tmp_path):
    stated = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
    keys = with_keys({f"general.sampling.{name}": value for name, value in stated.items()})
    found = read(convert(make_checkpoint(tmp_path), edit=keys))[1].sampling
    assert found == Sampling(temperature=0.6, top_k=20, top_p=0.95, min_p=0.05)


def test_a_store_takes_new_advice_and_keeps_its_identity(tmp_path):
    before = pack(model := make_checkpoint(tmp_path / "model"), tmp_path)
    after = pack(write_json(model, generation_config=ADVICE), tmp_path)
    assert (after.folder, after.manifest.text.sampling) == (before.folder, Sampling(**ADVICE))


@pytest.fixture(scope="module")
def advised(tmp_path_factory):
    return write_json(make_checkpoint(tmp_path_factory.mktemp("model")), generation_config=ADVICE)


def test_generate_is_greedy_unless_it_is_asked_for_the_models_sampling(advised):
    model = pinfer_tune.load(advised, Setup(context=32))

    def ids(**options):
        return [token.id for token in model.generate("Hi", max_tokens=16, seed=1, **options)]

    assert (
        ids() == ids(temperature=0) == ids(recommended_sampling=True, top_k=1, repetition_penalty=1)
    )
    assert ids() != ids(recommended_sampling=True) == ids(**ADVICE) != ids(temperature=1.5)
    options = ["--context", 32, "--max-tokens", 16, "--seed", 1, "--recommended-sampling"]
    found = cli_json("generate", advised, "Hi", *options, "--top-k", 9)["tokens"]
    assert found == ids(**ADVICE | {"top_k": 9}) != ids(**ADVICE)


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, np.array([0, 50, 15, 25]) ** (1 / 1.5)),
        ({"temperature": 1, "top_k": None}, [0, 50, 15, 25]),
        ({"temperature": 1, "top_k": -1}, [10, 50, 15, 25]),
        ({"temperature": 1, "min_p": 0.4}, [0, 2, 0, 1]),
        ({"top_p": 0}, [0, 1, 0, 0]),
    ],
)
def test_a_request_gets_the_models_value_for_what_it_omits(advised, tmp_path, fields, weights):
    planner = Planner(pack(advised, tmp_path).load_tokenizer(), Limits(32))
    plan = planner.plan(Body.of({"prompt": "Hi"} | fields).request(), "")
    assert_draws(Sampler(plan.sampling, 0), weights)


@pytest.mark.parametrize("bad", [{"top_k": -1}, {"top_k": 1.5}, {"min_p": 2}, {"min_p": np.nan}])
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(InputError, match=f"{min(bad)} must be"):
        Sampling(**bad)


def test_the_command_refuses_a_bad_setting_before_it_looks_for_the_model():
    assert "min_p must be from 0 to 1" in refusal("generate", "/no/model", "Hi", "--min-p", 2)
