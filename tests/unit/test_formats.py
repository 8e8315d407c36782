"""Files of every released format version must open whole. Add to tests/formats; never change it."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import all_outputs, cli, cli_json, engine_for, in_place, pack, refusal, relative_error

from pinfer_tune import Setup, Tuned
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.source_loss import source_loss
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import Profile
from pinfer_tune.results.tuned import RuntimeTuned, find_any_tuned
from pinfer_tune.results.written import WrittenFiles
from pinfer_tune.search.storage import Database
from pinfer_tune.search.study import Study
from pinfer_tune.store.store import Store
from pinfer_tune.system.progress import Reporter

TESTS = Path(__file__).parents[1]
SAMPLES = sorted(path.parent for path in TESTS.glob("formats/*/*/logits.npy"))


def as_stored(tuned):
    """Without the defaults of keys that its file lacks."""
    found = tuned.model_dump(mode="json", exclude_unset=True)
    if tuned.schema_version == 1:
        assert found["memory"].pop("accelerator_bytes") == 0
    return found


def restore_study(sample, out):
    with closing(sqlite3.connect(out / "study.db")) as database:
        database.executescript((sample / "study.sql").read_text())


def test_there_is_a_sample_of_each_kind():
    kinds = {"tile", "neuron", "gguf", "predictor", "threshold", "lossy", "unlike", "windows"}
    kinds |= {"recurrent", "latent", "sinks", "norms"}
    assert {sample.name for sample in SAMPLES} == kinds


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_config_store_and_profile_give_their_recorded_logits(sample, tmp_path):
    sample = shutil.copytree(sample, tmp_path / "sample")  # opening a store may upgrade it
    deployed = deployment(str(sample), Setup(store_dir=sample), Reporter())
    stored = json.loads((sample / "tuned.json").read_text())
    assert as_stored(deployed.tuned) == stored
    profile = Profile(deployed.spec.profile)
    assert any(layer.any() for layer in profile.counts(deployed.prepared.store))
    ahead = min(len(deployed.prepared.store.architecture.layers) - 1, 1)
    assert len(profile.trace(deployed.prepared.store).units(token=5, layer=0, ahead=ahead)) > 0
    logits = all_outputs(open_engine(deployed.spec), profile.evaluation()[:4])
    assert relative_error(logits, np.load(sample / "logits.npy")) < 2e-2


@pytest.mark.parametrize(
    "path", sorted(TESTS.glob("formats/*/*/counters.json")), ids=lambda p: p.parent.name
)
def test_a_sample_streams_with_the_counters_that_its_release_recorded(path, tmp_path):
    sample = shutil.copytree(path.parent, tmp_path / "sample")
    spec = deployment(str(sample), Setup(store_dir=sample), Reporter()).spec
    tokens = Profile(spec.profile).evaluation()
    for recorded in json.loads(path.read_text()):
        engine = open_engine(replace(spec, params=spec.params.model_copy(update=recorded["knobs"])))
        engine.prefill(tokens[:8])
        for token in tokens[8:24]:
            engine.decode(token)
        assert asdict(engine.counters()) == recorded["counters"]


def test_a_stored_bundle_gives_its_recorded_logits():
    deployed = deployment(str(TESTS / "formats" / "4" / "bundle"), Setup(), Reporter())
    logits = all_outputs(open_engine(deployed.spec), [1, 2, 3, 4])
    assert relative_error(logits, np.load(TESTS / "formats" / "4" / "bundle-logits.npy")) < 2e-2


def test_a_stored_map_of_a_gguf_is_the_one_that_is_made_today(tmp_path):
    stored = Store.open(TESTS / "formats" / "4" / "in_place")
    new = in_place(TESTS / "formats" / "4" / "bundle" / "model" / "model.gguf", tmp_path)
    assert stored.manifest.weights == new.manifest.weights
    assert stored.manifest.in_place.matrices == new.manifest.in_place.matrices
    np.testing.assert_array_equal(stored.read("1.ffn_norm"), new.read("1.ffn_norm"))


def test_a_stored_source_loss_and_result_are_read_without_the_model(tmp_path):
    sample = shutil.copytree(TESTS / "formats" / "2" / "lossy", tmp_path / "sample")
    deployed = deployment(str(sample), Setup(store_dir=sample), Reporter())
    assert source_loss(deployed.prepared, Reporter()).source_kl == deployed.tuned.measured.source_kl
    saved = TESTS / "formats" / "2" / "results" / "bench.json"
    first = cli_json("gate", saved, saved, "--counters-only")["checks"][0]
    assert (first["metric"], first["baseline"]) == ("source_kl", deployed.tuned.measured.source_kl)


def test_a_runtimes_stored_config_keeps_its_references_to_variables():
    folder = TESTS / "formats" / "2" / "runtime"
    tuned, _ = find_any_tuned(str(folder))
    assert tuned.model_dump(mode="json", exclude_unset=True) == json.loads(
        (folder / "tuned.json").read_text()
    )
    assert "${SERVICE_KEY:?}" in str(tuned.runtime.launch)


def test_a_stored_record_of_written_files_knows_its_config():
    assert WrittenFiles(TESTS / "formats" / "2" / "runtime").is_unchanged("tuned.json")


def test_a_stored_replay_gives_its_layers_outputs(tmp_path):
    folder = TESTS / "formats" / "1" / "replay"
    stored = load_file(folder / "inputs.safetensors") | load_file(folder / "layer-0.safetensors")
    x, up, down = (stored[name].astype(float) for name in ("inputs", "up", "down"))
    expected = np.maximum(x @ up.T + stored["gate_bias"], 0) @ down.T + stored["down_bias"]
    found = all_outputs(engine_for(pack(folder, tmp_path)), range(96))
    assert relative_error(found[:, 0], expected) < 1e-3


def test_a_stored_study_gives_its_trials_and_its_result(tmp_path):
    restore_study(TESTS / "formats" / "1" / "study", tmp_path)
    with closing(sqlite3.connect(tmp_path / "study.db")) as database:
        query = "select value_json from {}_attributes where key like '%result'"
        (result,), results = (
            [json.loads(row) for (row,) in database.execute(query.format(table))]
            for table in ("study_system", "trial_user")
        )
    with Database.of(None, tmp_path).open() as storage:
        (study,) = Study.every(storage, lambda about: Params)
        trials, tuned = study.trials(), study.result()
    assert as_stored(tuned) == result
    found = [trial.measured.model_dump(mode="json", exclude_unset=True) for trial in trials]
    assert found == [one["measured"] for one in results]
    (best,) = cli_json("report", tmp_path)["best"]
    assert (best["model"], best["trials"]) == ("example/moe", 4)


def test_stored_results_keep_their_workload_precisions_and_long_prompt(tmp_path):
    folder = TESTS / "formats" / "2" / "choices"
    for path in (folder / "long-prompt.json", folder / "tuned.json"):
        stored = json.loads(path.read_text())
        assert as_stored(find_any_tuned(str(path))[0]) == stored
    restore_study(folder, tmp_path)
    with Database.of(None, tmp_path).open() as storage:
        (study,) = Study.every(storage, lambda about: Params)
        (trial,), tuned = study.trials(), study.result()
    assert as_stored(tuned) == stored
    assert trial.measured.request_latency_s == pytest.approx(0.0995, rel=1e-3)


def test_a_stored_device_and_workload_give_a_plan(tmp_path):
    folder, model = TESTS / "formats" / "1" / "device", TESTS / "formats/4/bundle/model/model.gguf"
    device = folder / "device.json"
    plan = cli_json("plan", model, "--device", device, "--workload", folder / "requests.jsonl")
    assert plan["memory_bytes"] == pytest.approx(0.8 * 24.609e9, rel=1e-3)
    assert plan["disk_bytes_per_s"] == pytest.approx(7.62e9, rel=1e-3)
    lengths = [plan["workload"][key] for key in ("prompt_tokens", "answer_tokens", "concurrency")]
    assert lengths == [50, 20, 2]
    newer = json.loads(device.read_text()) | {"schema_version": 99}
    (tmp_path / "newer.json").write_text(json.dumps(newer))
    assert "upgrade pinfer-tune" in refusal("plan", model, "--device", tmp_path / "newer.json")


def test_a_runtimes_stored_description_config_and_study_open(tmp_path):
    folder = TESTS / "formats" / "1" / "runtime"
    stored = json.loads((folder / "tuned.json").read_text())
    assert find_any_tuned(str(folder))[0].model_dump(mode="json", exclude_unset=True) == stored
    restore_study(folder, tmp_path)
    (best,) = cli_json("report", tmp_path)["best"]
    assert (best["params"], best["trials"]) == (stored["params"], 5)
    planned = cli("run", "--runtime", folder / "example.toml", "--dry-run").stdout
    assert "echo 10 0" in planned


@pytest.mark.parametrize(("name", "kind"), [("tuned", Tuned), ("tuned-runtime", RuntimeTuned)])
def test_the_published_schema_is_the_current_one(name, kind):
    published = TESTS.parent / "docs" / f"{name}.schema.json"
    assert json.loads(published.read_text()) == kind.model_json_schema()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            lambda text: text.replace('"schema_version": 1', '"schema_version": 99'),
            "upgrade pinfer-tune",
        ),
        (lambda text: text.replace('"threads"', '"treads"'), "did you mean threads?"),
        (lambda text: text.replace('"profile-', '"../profile-'), "profile: String should match"),
        (lambda text: text.replace('"profile-', '"profile-lost'), "cannot read the profile"),
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "{}", "did not write it"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(tmp_path, edit, cause):
    folder = shutil.copytree(TESTS / "formats" / "1" / "neuron", tmp_path / "tuned")
    (folder / "tuned.json").write_text(edit((folder / "tuned.json").read_text()))
    assert cause in refusal("generate", folder, "Hi", "--store-dir", folder)
