"""A tuned config in another place than it was tuned in, and what `serve` needs of the core."""

import json
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import tokenizers
from support import cli, edit_config, make_checkpoint, refusal
from tokenizers import decoders

import pinfer_tune
from pinfer_tune import InputError, Setup
from pinfer_tune.deploy.load import device_warning
from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import this_device
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.store.store import store_name
from pinfer_tune.system.progress import Reporter

# Python finds no module whose entry is None, so this also holds where the extra is installed.
WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(dict.fromkeys(["starlette", "uvicorn", "prometheus_client"]))
from pinfer_tune.__main__ import main
main()
"""


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("deploying") / "tuned"
    search = ["--set", "threads=1", "--trials", 1, "--time", "1s"]
    cli("run", llama, "--context", 64, "--max-kl", 0, *search, "--out", out)
    return out


def edited(tuned, folder, **changes):
    copy = shutil.copytree(tuned, folder / "tuned")
    config = json.loads((copy / "tuned.json").read_text())
    for name, value in changes.items():
        config[name] = config[name] | value if isinstance(value, dict) else value
    (copy / "tuned.json").write_text(json.dumps(config))
    return copy


def tokens(model):
    return [token.id for token in model.generate("Hi", max_tokens=8)]


def test_serve_without_its_extra_says_how_to_install_it():
    command = [sys.executable, "-P", "-c", WITHOUT_THE_EXTRA, "serve", "tuned"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.endswith("install pinfer-tune's serve extra\n")


def test_another_kind_of_device_gets_one_warning_and_the_same_text(tuned, tmp_path):
    with warnings.catch_warnings(action="error"):
        expected = tokens(pinfer_tune.load(tuned))
    moved = edited(tuned, tmp_path, device={"cpu": "Abacus"})
    with pytest.warns(UserWarning, match=r"another kind of device \(cpu: Abacus there") as caught:
        assert tokens(pinfer_tune.load(moved)) == expected
    assert [warning.filename for warning in caught] == [__file__]

    result = cli("generate", moved, "Hi", "--max-tokens", 8, "--json")
    assert result.stderr.count("Warning: this config was tuned on another kind of device") == 1
    assert json.loads(result.stdout)["tokens"] == expected


@pytest.mark.parametrize("name", ["cpu", "machine", "system", "isa", "cores"])
def test_the_warning_names_what_differs(name):
    here = getattr(this_device(), name)
    warning = device_warning(replace(this_device(), **{name: here * 2}))
    assert f"({name}: {here * 2} there, {here} here)" in warning


@pytest.mark.parametrize(("share", "warns"), [(0.5, True), (0.97, False), (1, False), (2, True)])
def test_memory_makes_another_kind_only_when_it_differs_by_much(share, warns):
    here = this_device()
    there = replace(here, memory_bytes=int(share * here.memory_bytes))
    assert bool(device_warning(there)) == warns


def test_load_refuses_a_model_whose_weights_have_changed(tuned, tmp_path):
    retrained = make_checkpoint(tmp_path / "model", seed=1)  # the same shapes
    moved = edited(tuned, tmp_path, model=str(retrained))
    with pytest.raises(InputError, match="other weights than it was tuned with"):
        pinfer_tune.load(moved, Setup(store_dir=tmp_path / "stores"))


def test_a_config_does_not_run_its_old_store_after_the_weights_were_replaced(tmp_path):
    model, out = make_checkpoint(tmp_path / "model", seed=2), tmp_path / "tuned"
    cli("run", model, "--context", 64, "--trials", 1, "--time", "0.1s", "--out", out)
    expected = tokens(pinfer_tune.load(out))

    make_checkpoint(model, seed=3)
    for command in (["generate", out, "Hi"], ["bench", out], ["export", out, "--to", "json"]):
        assert "other weights than it was tuned with" in refusal(*command)

    make_checkpoint(model, seed=2)  # the same content in newer files
    assert tokens(pinfer_tune.load(out)) == expected
    edit_config(model, rope_theta=500)
    assert "or other settings" in refusal("generate", out, "Hi")
    shutil.rmtree(model)
    assert tokens(pinfer_tune.load(out)) == expected


def test_a_version_1_config_of_a_misread_model_runs_the_right_one(tuned, tmp_path):
    """That release tied the head of this model, although it stores one of its own."""
    model, stores = make_checkpoint(tmp_path / "model", seed=4), tmp_path / "stores"
    edit_config(model, tie_word_embeddings=True)
    reader = registry.reader(str(model))
    right = reader.describe(str(model))
    tied = replace(right.architecture.transformer, tied_head=True)
    wrong = replace(right, architecture=replace(right.architecture, transformer=tied))
    packing = Packing(wrong.architecture, "q8_0", "tile")
    store = ensure_store(stores, wrong, reader.weights(wrong), packing, Reporter())
    key = {"weights": store.manifest.weights, "folder": str(stores)}
    old = edited(tuned, tmp_path, schema_version=1, model=str(model), store=key)
    assert tokens(pinfer_tune.load(old)) == tokens(pinfer_tune.load(model))
    assert "misread" in cli("export", old, "--to", "json", check=False).stderr


def test_a_store_of_other_weights_is_refused_under_the_tuned_name(tuned, tmp_path):
    stores = tmp_path / "stores"
    pinfer_tune.load(make_checkpoint(tmp_path / "model", seed=1), Setup(store_dir=stores))
    (other,) = (folder for folder in stores.iterdir() if folder.is_dir())
    key = json.loads((tuned / "tuned.json").read_text())["store"]
    other.rename(stores / store_name(key["weights"], key["quant"], key["record"], key["order"]))
    with pytest.raises(InputError, match="holds other weights"):
        pinfer_tune.load(tuned, Setup(store_dir=stores))


def test_a_stream_goes_on_after_bytes_that_are_no_character(tmp_path):
    """As in Llama 2 and Mistral, where a newline is a byte token too."""
    vocab, word = {f"<0x{byte:02X}>": byte for byte in range(256)} | {" a": 256}, 256
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    library.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    library.save(str(tmp_path / "tokenizer.json"))
    text_of = Tokenizer(tmp_path / "tokenizer.json", TextConfig(), len(vocab)).streamer([word])
    ids = [*b"\n\xc3", word, *"é".encode(), word]
    assert [text_of(token) for token in ids] == ["\n", "", "\ufffd a", "", "é", " a"]
