"""A store follows its reader, a version 1 store gains checksums, and no only copy goes unasked."""

import json
import os
import pty
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from damage import contents, flip, hide
from support import all_outputs, cli, engine_for, make_checkpoint, pack, relative_error

from pinfer_tune import InputError
from pinfer_tune.cli.cache import cache
from pinfer_tune.hooks import registry
from pinfer_tune.store import store as stores
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.packer import ensure_store
from pinfer_tune.store.repair import open_store
from pinfer_tune.system.progress import Reporter

TOKENS = [3, 250, 77]
FORMATS = Path(__file__).parents[1] / "formats"

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path / "model")


@pytest.fixture
def store(model, tmp_path):
    return pack(model, tmp_path / "stores")


def as_version_1(folder):
    manifest = json.loads((folder / "store.json").read_text()) | {"schema_version": 1}
    kept = {key: value for key, value in manifest.items() if key not in ("checksum", "integrity")}
    (folder / "store.json").write_text(json.dumps(kept))
    (folder / "checksums.bin").unlink(missing_ok=True)
    return folder


def read_only(monkeypatch):
    """Permissions would not stop root, who may be running the tests."""
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)


def packed_from(model, root, *, weights=None, **changes):
    """As if the reader had been corrected, and now described the same weights in another way."""
    reader = registry.reader(str(model))
    description = reader.describe(str(model))
    weights, description = weights or reader.weights(description), replace(description, **changes)
    packing = Packing(description.architecture, "f16", "tile")
    return ensure_store(root, description, weights, packing, Reporter())


def test_a_store_takes_its_readers_new_text_config_without_being_packed_again(model, store):
    (store.folder / "profile-0.npz").write_text("kept")
    (tokenizer := model.parent / "tokenizer.json").write_text("{}")
    text = replace(store.manifest.text, stop_tokens=(7, 256))
    written = (store.folder / "records.bin").stat().st_mtime_ns
    packed_from(model, store.folder.parent, text=text, tokenizer=tokenizer)
    found = stores.Store.open(store.folder)
    assert (found.manifest.text.stop_tokens, found.tokenizer.read_text()) == ((7, 256), "{}")
    assert (store.folder / "records.bin").stat().st_mtime_ns == written
    assert (store.folder / "profile-0.npz").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_that_cannot_be_written_gets_its_new_text_config_in_the_users_cache(
    model, store, monkeypatch, version
):
    before = contents(as_version_1(store.folder) if version == 1 else store.folder)
    read_only(monkeypatch)
    tokenizer = model.parent / "tokenizer.json"
    tokenizer.write_text(store.tokenizer.read_text().replace("<end>", "<fin>"))
    text = replace(store.manifest.text, stop_tokens=(7, 256))
    packed_from(model, store.folder.parent, text=text, tokenizer=tokenizer)
    found = stores.Store.open(store.folder).load_tokenizer()
    assert (found.config.stop_tokens, found.encode("<fin>")) == ((7, 256), [256])
    assert contents(store.folder) == before


def test_another_architecture_replaces_a_store_only_once_the_new_one_is_whole(model, store):
    class Unreadable:
        identity = store.manifest.weights

        def read(self, name, rows, cols):
            raise InputError("the disk is gone")

    (store.folder / "profile-0.npz").write_text("outdated")
    before, root = contents(store.folder), store.folder.parent
    relu = replace(store.architecture, activation="relu")
    with pytest.raises(InputError, match="the disk is gone"):
        packed_from(model, root, architecture=relu, weights=Unreadable())
    assert contents(store.folder) == before
    assert packed_from(model, root, architecture=relu).architecture.activation == "relu"
    assert list(root.iterdir()) == [store.folder]
    assert not (store.folder / "profile-0.npz").exists()


def test_a_store_follows_a_model_that_has_moved_but_not_a_copy(model, store, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    assert pack(copy, store.folder.parent).manifest.model == str(model)
    shutil.rmtree(model)
    assert pack(copy, store.folder.parent).manifest.model == str(copy)


@pytest.mark.parametrize("by", ["model", "tuned config"])
def test_a_version_1_store_is_compared_with_its_model_before_it_gets_checksums(model, store, by):
    sound = contents(store.folder)
    flip(as_version_1(store.folder) / "records.bin", 100_001)
    pack(model, store.folder.parent) if by == "model" else open_store(store.folder)
    assert contents(store.folder) == sound


def test_a_version_1_store_that_misread_its_model_is_packed_again(model, store):
    sound, relu = contents(store.folder), replace(store.architecture, activation="relu")
    misread = packed_from(model, model.parent / "misread", architecture=relu)
    open_store(as_version_1(misread.folder))
    assert contents(misread.folder) == sound


def test_checksums_that_were_made_without_the_model_are_checked_once_it_is_back(model, store):
    sound = contents(store.folder)
    flip(as_version_1(store.folder) / "records.bin", 100_001)
    hide(model)
    assert open_store(store.folder).manifest.schema_version == 4
    (model / "hidden").rename(model / "model.safetensors")
    pack(model, store.folder.parent)
    assert contents(store.folder) == sound


@pytest.mark.parametrize("writable", [True, False])
def test_a_released_store_gains_checksums_that_catch_later_damage(tmp_path, monkeypatch, writable):
    (folder,) = shutil.copytree(FORMATS / "1" / "predictor", tmp_path / "sample").glob(
        "*-frequency"
    )
    before = contents(folder)
    expected = all_outputs(engine_for(stores.Store.open(folder)), TOKENS)
    if not writable:
        read_only(monkeypatch)
    store = open_store(folder)
    np.testing.assert_array_equal(all_outputs(engine_for(store), TOKENS), expected)
    assert (contents(folder) == before) != writable

    state = (folder / "records.bin").stat()
    flip(folder / "records.bin", 5000)
    os.utime(folder / "records.bin", ns=(state.st_atime_ns, state.st_mtime_ns))  # as a disk would
    with pytest.raises(InputError, match=r"records\.bin does not match its checksums"):
        engine_for(store)


def test_the_frozen_version_2_store_passes_its_checksums_and_gives_its_logits(tmp_path):
    sample = shutil.copytree(FORMATS / "2" / "store", tmp_path / "sample")
    (folder,) = sample.glob("*-tile")
    before, store = contents(folder), open_store(folder)
    found = all_outputs(engine_for(store, "reference"), TOKENS)
    assert relative_error(found, np.load(sample / "first-logits.npy")) < 1e-3
    assert contents(folder) == before


def test_a_read_only_store_is_compared_with_its_model_and_never_written(store, monkeypatch):
    read_only(monkeypatch)
    open_store(as_version_1(store.folder))
    flip(store.folder / "records.bin", 100_001)
    before = contents(store.folder)
    with pytest.raises(InputError, match=r"records\.bin differs from its model.*--store-dir"):
        open_store(store.folder)
    assert contents(store.folder) == before


def run_cache(store, *args):
    arguments = ["--store-dir", str(store.folder.parent), *args]
    return CliRunner().invoke(cache, arguments, catch_exceptions=False).stdout


@pytest.mark.parametrize("fate", ["is not on this machine", "now has other weights or settings"])
def test_the_only_copy_of_some_weights_is_shown_and_deleted_only_on_purpose(model, store, fate):
    other = pack(make_checkpoint(model.parent / "other", seed=2), store.folder.parent)
    hide(model) if "not" in fate else make_checkpoint(model, seed=1)
    for name in ("all", store.folder.name, str(model)):
        with pytest.raises(InputError, match=f"only copy .* {fate}; nothing was deleted.*--yes"):
            run_cache(store, "--delete", name)
    listed = json.loads(run_cache(store, "--json"))["stores"]
    only_copies = {entry["name"]: entry["only_copy"] for entry in listed}
    assert only_copies == {store.folder.name: True, other.folder.name: False}
    assert f"{store.folder.name} is the only copy here: its model, {model}," in run_cache(store)
    run_cache(store, "--delete", other.folder.name)
    run_cache(store, "--delete", "all", "--yes")
    assert list(store.folder.parent.iterdir()) == []


@pytest.mark.parametrize(("answer", "kept"), [("\n", True), ("y\n", False)])
def test_on_a_terminal_deleting_the_only_copy_asks_first(model, store, answer, kept):
    hide(model)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    delete = ("cache", "--store-dir", store.folder.parent, "--delete", "all")
    done = cli(*delete, check=False, stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert "Delete it? [y/N]" in done.stderr
    assert (store.folder.exists(), done.returncode) == (kept, 2 if kept else 0)
