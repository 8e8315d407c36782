"""No damaged byte of a store reaches an output: it is repaired from the model, or the work ends."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from damage import contents, flip, hide
from pinfer_tune.plugins.powerinfer.forward import slabs
from simulation import Simulated, explored, new_study
from support import (
    all_outputs,
    cli,
    cli_json,
    engine_for,
    make_checkpoint,
    make_params,
    pack,
    stored_trials,
)

from pinfer_tune import InputError, RunError, Setup, load
from pinfer_tune.cost.typical import dense_trace
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.profile import Profile
from pinfer_tune.sparsity.sample import LayerWeights
from pinfer_tune.store.reorder import by_frequency
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.progress import Reporter

TOKENS = [3, 250, 77, 3]
STREAMED = {"hot_neuron_threshold": 0, "cache_size": 100_000, "prefetch_depth": 1}


def in_tensor(name, offset=1):
    return lambda s: flip(s.folder / "tensors.bin", s.manifest.tensors[name].offset + offset)


def edited(name, old, new):
    def edit(store):
        text = (store.folder / name).read_text()
        assert old in text
        (store.folder / name).write_text(text.replace(old, new, 1))

    return edit


DAMAGE = {
    "a record": lambda store: flip(store.folder / "records.bin", 100_001),
    "attention": in_tensor("1.qkv"),
    "an embedding row": in_tensor("embedding"),
    "the tokenizer": edited("tokenizer.json", "<end>", "<ene>"),
    "the manifest": edited("store.json", '"residual_scale": 1.0', '"residual_scale": 3.0'),
    "the version": edited("store.json", '"schema_version": 4', '"schema_version": 5'),
    "a checksum": lambda store: flip(store.folder / "checksums.bin", 9),
    "cut records": lambda store: os.truncate(store.folder / "records.bin", 5000),
    "longer tensors": lambda store: os.truncate(store.folder / "tensors.bin", 1 << 22),
    "no tensors": lambda store: (store.folder / "tensors.bin").unlink(),
    "no checksums": lambda store: (store.folder / "checksums.bin").unlink(),
}


@pytest.fixture
def model(tmp_path):
    return make_checkpoint(tmp_path / "model")


@pytest.fixture
def store(model, tmp_path):
    return pack(model, tmp_path / "stores")


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("knobs", [{}, STREAMED], ids=["pinned", "streamed"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_an_engine_repairs_its_store_and_gives_the_right_answer(store, damage, knobs):
    sound, expected = contents(store.folder), all_outputs(engine_for(store), TOKENS)
    DAMAGE[damage](store)
    np.testing.assert_array_equal(all_outputs(engine_for(store, **knobs), TOKENS), expected)
    assert contents(store.folder) == sound


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("knobs", [{}, STREAMED], ids=["pinned", "streamed"])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("fate", ["is not on this machine", "now has other weights"])
def test_without_its_model_a_damaged_store_is_refused_and_kept(model, store, damage, knobs, fate):
    hide(model) if "not" in fate else make_checkpoint(model, seed=1)
    DAMAGE[damage](store)
    before = contents(store.folder)
    with pytest.raises(InputError, match=f"is damaged .* cannot be repaired: its model, .* {fate}"):
        all_outputs(engine_for(store, **knobs), TOKENS)
    assert contents(store.folder) == before


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_running_engine_goes_on_once_its_model_is_back(model, store, backend):
    expected = all_outputs(engine_for(store, backend), TOKENS, step=2)
    engine = engine_for(store, backend, **STREAMED)
    engine.prefill(TOKENS[:2])
    hide(model)
    for name in ("records.bin", "tensors.bin"):  # the repair must reach files that are open
        os.truncate(store.folder / name, 0)
        (store.folder / name).unlink()
    with pytest.raises(RunError, match="cannot be repaired"):
        engine.prefill(TOKENS[2:])
    (model / "hidden").rename(model / "model.safetensors")
    engine.prefill(TOKENS[2:])
    np.testing.assert_array_equal(engine.output(), expected[-1])


@pytest.mark.usefixtures("in_process")
def test_a_repair_packs_only_what_is_damaged(tmp_path, monkeypatch):
    from pinfer_tune.store.conversion import Packer

    model = make_checkpoint(tmp_path / "model", num_hidden_layers=4, intermediate_size=4096)
    store, packed, expert = pack(model, tmp_path), set(), Packer.expert

    def noting(packer, layer, number):
        yield from expert(packer, layer, number)
        packed.add(layer)

    monkeypatch.setattr(Packer, "expert", noting)
    flip(store.folder / "records.bin", 7)
    engine_for(store)
    assert packed == {0}


def ordered(model, root):
    """A store in frequency order, with the profile that ordered it, as `pack` leaves them."""
    store = pack(model, root, "q8_0", "neuron")
    counts = np.random.default_rng(0).integers(0, 999, (3, 1, 150), np.uint32)
    store = by_frequency(store, counts, Reporter())
    profile = Profile(store.folder / "profile-0.npz")
    profile.write(store.manifest.weights, counts, dense_trace(store.packing), [0])
    return store


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "damage", [in_tensor("order"), *map(DAMAGE.get, ["cut records", "no tensors", "the manifest"])]
)
def test_a_store_in_frequency_order_is_repaired_in_that_order(model, tmp_path, damage):
    store = ordered(model, tmp_path)
    sound = contents(store.folder)
    damage(store)
    engine_for(store)
    assert contents(store.folder) == sound


@pytest.mark.usefixtures("in_process")
def test_a_store_whose_order_is_lost_for_good_is_packed_again(model, tmp_path):
    store = ordered(model, tmp_path)
    expected = all_outputs(engine_for(store), TOKENS)
    (store.folder / "profile-0.npz").unlink()
    in_tensor("order")(store)
    np.testing.assert_allclose(all_outputs(engine_for(store), TOKENS), expected, atol=0.05)


@pytest.mark.usefixtures("in_process")
def test_reordering_copies_no_damage(model, tmp_path):
    sound = contents(ordered(model, tmp_path / "sound").folder)
    source = pack(model, tmp_path, "q8_0", "neuron")
    DAMAGE["a record"](source)
    found = contents(ordered(model, tmp_path).folder)
    assert found["records.bin"] == sound["records.bin"]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("damage", ["a record", "attention"])
def test_an_export_reads_no_damage(store, damage):
    def exported():
        return np.vstack([*slabs(store, "1.query"), LayerWeights(store, 1).gate(0)])

    expected, sound = exported(), contents(store.folder)
    DAMAGE[damage](store)
    np.testing.assert_array_equal(exported(), expected)
    assert contents(store.folder) == sound


def test_generate_repairs_outside_its_own_process(model, store):
    options = ("Hi", "--quant", "f16", "--max-tokens", 6, "--store-dir", store.folder.parent)
    loaded = load(model, Setup(quant="f16", store_dir=store.folder.parent))
    expected, sound = [t.id for t in loaded.generate("Hi", max_tokens=6)], contents(store.folder)
    DAMAGE["a record"](store)
    command = [sys.executable, "-X", "importtime", "-P", "-m", "pinfer_tune", "generate", model]
    done = subprocess.run(
        [*map(str, (*command, *options)), "--json"], capture_output=True, text=True
    )
    assert json.loads(done.stdout)["tokens"] == expected
    assert contents(store.folder) == sound
    assert "records.bin does not match its checksums); repairing it from" in done.stderr
    assert "pinfer_tune.engine.decoder" in done.stderr
    assert "pinfer_tune.plugins.huggingface.weights" not in done.stderr


def test_damage_is_no_fault_of_a_config_and_never_passes_a_benchmark(model, store, tmp_path):
    out, stores, sound = tmp_path / "tuned", store.folder.parent, contents(store.folder)
    tune = ("run", model, "--quant", "f16", "--context", 32, "--store-dir", stores, "--out", out)
    DAMAGE["a record"](store)
    cli(*tune, "--trials", 1, "--time", 5)
    assert contents(store.folder).items() >= sound.items()
    (trials,) = stored_trials(f"sqlite:///{out}/study.db")
    assert trials
    assert 0 not in {trial.value for trial in trials}  # the value of a fault

    DAMAGE["a record"](store)
    assert cli_json("bench", out, "--tokens", 4)["tokens"] >= 4
    assert contents(store.folder).items() >= sound.items()

    DAMAGE["a record"](store)
    shutil.rmtree(model)
    for command in (("bench", out), ("gate", out, out)):
        done = cli(*command, check=False)
        assert (done.returncode, done.stdout) == (2, "")
        assert "records.bin does not match its checksums" in done.stderr


def test_damage_that_cannot_be_repaired_ends_a_search_and_is_not_recorded(model, store):
    class OnADamagedStore(Simulated):
        def trial(self, params, timeout_s, least_tokens_per_s):
            if params != self.default:
                call_worker(partial(open_engine, spec))
            return super().trial(params, timeout_s, least_tokens_per_s)

    spec, study = EngineSpec(store.folder, None, "native", 8, make_params()), new_study()
    os.truncate(store.folder / "records.bin", 0)
    hide(model)
    with pytest.raises(InputError, match="is damaged"):
        explored(OnADamagedStore(), trials=3, study=study)
    assert {trial.outcome for trial in study.trials() if not trial.value} == {"lost"}
