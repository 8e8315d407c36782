"""A GGUF cannot say its activation, so the wrong one is caught by what the model predicts."""

import json
import re

import numpy as np
import pytest
from gguf_files import convert
from support import cli_json, make_checkpoint, pack, refusal, write_tokenizer
from tokenizers import Tokenizer

from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.texts import builtin_texts
from pinfer_tune.system.errors import InputError

HIDDEN, VOCAB = 128, 259


def bigram_model(folder, activation):
    """One layer that predicts English from the last letter, if it has the right activation.

    Its FFN adds noise, except that the right activation gives 0 or cancels it.
    """
    folder.mkdir()
    write_tokenizer(folder)
    text = (
        Tokenizer.from_file(str(folder / "tokenizer.json")).encode(builtin_texts().evaluation).ids
    )
    counts = np.full((VOCAB, HIDDEN), 0.01)
    np.add.at(counts, (text[1:], np.array(text[:-1]) % HIDDEN), 1)
    noise = np.random.default_rng(0).standard_normal((HIDDEN, HIDDEN))
    one = np.eye(HIDDEN) / HIDDEN**0.5  # the norm makes a one-hot state this much longer
    # Two neurons for each letter: their gates, their ups, and their shares of the noise.
    gates, ups, shares = {
        "relu": ((-1, -1), (1, 1), (1, 1)),
        "drelu": ((1, 1), (-1, -1), (1, 1)),
        "silu": ((1, -1), (1, 1), (1, np.e)),  # silu(1) = -e silu(-1)
        "gelu": ((1, -1), (1, 1), (1, 5.3)),  # gelu(1) = -5.3 gelu(-1)
    }[activation]

    def edit(tensors):
        layer = "model.layers.0"
        for name, values in tensors.items():
            values[:] = "norm" in name
        tensors["model.embed_tokens.weight"][:] = np.eye(HIDDEN)[np.arange(VOCAB) % HIDDEN]
        tensors["lm_head.weight"][:] = np.log(counts / counts.sum(axis=0)) / HIDDEN**0.5
        tensors[f"{layer}.mlp.gate_proj.weight"][:] = np.vstack([x * one for x in gates])
        tensors[f"{layer}.mlp.up_proj.weight"][:] = np.vstack([x * one for x in ups])
        tensors[f"{layer}.mlp.down_proj.weight"][:] = np.hstack([x * noise for x in shares])

    sizes = {"hidden_size": HIDDEN, "intermediate_size": 2 * HIDDEN, "num_hidden_layers": 1}
    return convert(make_checkpoint(folder, edit=edit, **sizes)).rename(folder.parent / "model.gguf")


def check(file):
    store = pack(file, file.parent / "stores")
    Prepared(str(file), store, "native", 256, 512 << 20, 100 << 20).check_activation()


def test_a_relu_llama_is_refused_until_a_config_says_so(tmp_path):
    file = bigram_model(tmp_path / "model", "relu")
    args = ("generate", file, "h", "--max-tokens", 1)
    complaint = refusal(*args)
    assert "its activation is ReLU" in complaint
    assert "NAME.config.json" in complaint
    (tmp_path / "model.config.json").write_text(re.search(r"\{.*\}", complaint)[0])
    assert cli_json(*args)["text"] == "e"


@pytest.mark.parametrize(
    ("activation", "stated", "found"),
    [
        ("drelu", "silu", "a ReLU on both gate and up"),
        ("silu", "relu", "SiLU"),
        ("gelu", "silu", "GELU.*not supported"),
    ],
)
def test_any_wrong_activation_is_named(tmp_path, activation, stated, found):
    file = bigram_model(tmp_path / "model", activation)
    (tmp_path / "config.json").write_text(json.dumps({"hidden_act": stated}))
    with pytest.raises(InputError, match=f"its activation is {found}"):
        check(file)


def test_a_sound_model_and_a_random_one_pass_and_are_checked_once(tmp_path, monkeypatch):
    files = bigram_model(tmp_path / "model", "silu"), convert(make_checkpoint(tmp_path / "random"))
    for file in files:
        check(file)
    monkeypatch.setattr("pinfer_tune.system.worker.call", lambda job: pytest.fail("checked again"))
    for file in files:
        check(file)
