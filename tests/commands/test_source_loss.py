"""What packing lost is measured against the user's own file, and shown first."""

import json
import shutil

import numpy as np
import pytest
from support import all_outputs, cli, cli_json, engine_for, make_checkpoint, pack

from pinfer_tune.deploy.texts import builtin_texts

QUICK = ("--context", 64, "--tokens", 4)


def log_probabilities(store):
    """On the two passages that the loss is measured on."""
    lines = builtin_texts().evaluation.splitlines(keepends=True)
    passages = (store.load_tokenizer().encode("".join(part)) for part in (lines, lines[20:]))
    engine = engine_for(store, context=128)
    logits = np.vstack([all_outputs(engine, one[:128], step=64) for one in passages]).astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_quantised_store_is_measured_against_the_files_own_weights(kind, tmp_path):
    model = make_checkpoint(tmp_path / "model", kind)
    whole, found = (log_probabilities(pack(model, tmp_path, quant)) for quant in ("f16", "q4_0"))
    bench = cli_json("bench", model, "--quant", "q4_0", *QUICK)
    assert bench["kl"] == 0
    expected = (np.exp(whole) * (whole - found)).sum(axis=1).mean()
    assert bench["source_kl"] == pytest.approx(expected, rel=0.02)
    agreement = np.mean(found.argmax(axis=1) == whole.argmax(axis=1))
    assert bench["source_top1_agreement"] == pytest.approx(agreement, abs=0.01)
    assert agreement < 0.95


def test_unchanged_weights_lose_nothing(llama):
    bench = cli_json("bench", llama, "--quant", "f16", *QUICK)
    assert (bench["source_kl"], bench["source_top1_agreement"]) == (0, 1)


def test_the_loss_comes_first_and_outlasts_the_model(tmp_path):
    model, out = make_checkpoint(tmp_path / "model", seed=5), tmp_path / "tuned"
    search = ("--context", 64, "--time", 1, "--trials", 1, "--out", out)
    printed = cli("run", model, "--quant", "q4_0", *search).stdout
    config = json.loads((out / "tuned.json").read_text())
    loss = config["measured"]["source_kl"]
    assert config["default"]["source_kl"] == loss > 0.01
    assert printed.splitlines()[2].startswith("KL divergence from the model's file")
    opening = (out / "report.md").read_text().partition("## ")[0]
    assert f"file is {loss:.2g}" in opening.replace("\\", "")

    shutil.rmtree(model)
    first_row = cli("bench", out).stdout.splitlines()[0]
    assert first_row.split() == f"KL divergence from the model's file {loss:.2g}".split()


def test_a_damaged_figure_or_profile_in_the_store_is_made_again(llama, tmp_path):
    args = ("bench", llama, "--quant", "q4_0", *QUICK, "--store-dir", tmp_path)
    expected = cli_json(*args)["source_kl"]
    (figure,), (profile,) = tmp_path.glob("*/source-loss.json"), tmp_path.glob("*/held-out-*")
    figure.write_text(figure.read_text().replace('"source_kl": 0', '"source_kl": 1'))
    data = bytearray(profile.read_bytes())
    data[len(data) - 700] ^= 1
    profile.write_bytes(data)
    assert cli_json(*args)["source_kl"] == expected


def test_a_replay_is_measured_against_its_own_layers(request):
    replay = request.config.rootpath / "tests" / "formats" / "1" / "replay"
    eight, four = (cli_json("bench", replay, "--quant", q, *QUICK) for q in ("q8_0", "q4_0"))
    assert 0 < eight["source_error"] < 0.02 < four["source_error"] < 0.3
