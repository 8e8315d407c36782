"""Nothing that people copy around may give the text of --text back."""

import shutil

import numpy as np
import pytest
from support import cli, cli_json

from pinfer_tune import Setup
from pinfer_tune.deploy.load import deployment
from pinfer_tune.engine.profile import Profile
from pinfer_tune.system.progress import Reporter

SEARCH = ("--quant", "f16", "--context", 64, "--time", 1, "--trials", 1)
SEARCH += ("--set", "hot_neuron_threshold=0.5")  # a model that fits would not be profiled
NOTES = "".join(f"Patient {number} has diagnosis {number * 7919}.\n" for number in range(120))


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    """A folder that holds a tuned config and its store, the text, and the profile of that text."""
    folder, text = tmp_path_factory.mktemp("copied"), tmp_path_factory.mktemp("own") / "notes.txt"
    text.write_text(NOTES)
    cli("run", llama, *SEARCH, "--text", text, "--out", folder, "--store-dir", folder / "stores")
    private = deployment(str(folder), Setup(text=text), Reporter()).prepared
    return folder, text, private


def held_out(profile, store):
    with np.load(profile) as arrays:
        return "".join(map(store.load_tokenizer().streamer([]), arrays["evaluation"].tolist()))


def test_neither_the_folder_nor_its_store_has_the_tokens_or_their_trace(tuned):
    folder, _, private = tuned
    assert held_out(private.profile, private.store).count("diagnosis") > 10
    assert folder not in private.profile.parents
    assert private.profile.parents[1].stat().st_mode & 0o077 == 0

    (shared,) = folder.rglob("*.npz")
    assert "diagnosis" not in held_out(shared, private.store)
    assert not any(b"diagnosis" in path.read_bytes() for path in folder.rglob("*.*"))
    with np.load(shared) as found, np.load(private.profile) as own:
        np.testing.assert_array_equal(found["counts"], own["counts"])  # so the hot set is the same


def test_the_folder_is_measured_on_the_builtin_text_unless_it_is_given_the_users(tuned, llama):
    folder, text, _ = tuned
    model = (llama, *SEARCH[:4])
    shared, builtin, own = (
        cli_json("bench", *target, "--tokens", 4)["work"]
        for target in ([folder], model, [folder, "--text", text])
    )
    assert shared == builtin != own


def test_a_model_that_fits_is_not_profiled_and_gives_no_text_away(tuned, llama, tmp_path):
    _, text, private = tuned
    places = ("--out", tmp_path, "--store-dir", tmp_path / "stores")
    assert "Profiling" not in cli("run", llama, *SEARCH[:-2], "--text", text, *places).stderr
    for path in (shared := list(tmp_path.rglob("*.npz"))):
        assert not Profile(path).has_counts()
        assert "diagnosis" not in held_out(path, private.store)
    assert len(shared) == 2  # the folder's, and the store's that it is a copy of


def test_a_given_profile_that_holds_a_users_text_is_not_passed_on(tuned, llama, tmp_path):
    private = tuned[2]
    given = shutil.copy(private.profile, tmp_path / "profile-old.npz")
    cli("run", llama, *SEARCH, "--profile", given, "--out", tmp_path / "tuned")
    (shared,) = (tmp_path / "tuned").glob("*.npz")
    assert "diagnosis" not in held_out(shared, private.store)
