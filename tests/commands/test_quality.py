"""Quality budgets, from the command line."""

import json
import re
import shutil

import numpy as np
import pytest
from support import (
    all_outputs,
    cli,
    cli_json,
    install_plugin,
    make_checkpoint,
    refusal,
    streaming_setup,
)

from pinfer_tune import Setup
from pinfer_tune.deploy.load import deployment
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.system.progress import Reporter

QUICK = ("--quant", "f16", "--context", 128, "--time", 2, "--trials", 2)
LEVELS_EXPORTER = """
import json
from pinfer_tune.plugin import Export, hookimpl

class Levels:
    name = "levels"
    def export(self, job):
        return Export({"levels.json": json.dumps(job.tuned.params.sparsity).encode()})

@hookimpl
def pinfer_tune_exporters():
    return [Levels()]
"""


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, llama):
    out = tmp_path_factory.mktemp("lossy")
    lossy = ("--set", "selector=two_step", "--set", "force_full_precision_layers=1")
    printed = cli("run", llama, *QUICK, "--max-kl", 0.02, *lossy, "--out", out).stdout
    return out, json.loads((out / "tuned.json").read_text()), printed


def test_a_named_selector_spends_most_of_the_budget_and_shows_each_layer(tuned):
    _, config, printed = tuned
    assert 0.01 < config["measured"]["kl"] <= 0.02
    assert [level > 0 for level in config["params"]["sparsity"]] == [True, False, True]
    assert len(config["selector_layers"]) == 3
    for heading in ("KL divergence", "top-1 agreement", "perplexity change", "recall", "precision"):
        assert heading in printed


def test_the_figures_are_those_of_the_deployed_engine_on_held_out_text(tuned):
    def log_probabilities(**setup):
        deployed = deployment(str(tuned[0]), Setup(**setup), Reporter())
        tokens = deployed.prepared.evaluation()[0][:256]
        logits = all_outputs(open_engine(deployed.spec), tokens).astype(float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), tokens

    (found, tokens), (whole, _) = log_probabilities(), log_probabilities(max_kl=0)
    found_perplexity, perplexity = (
        np.exp(-p[range(255), tokens[1:]].mean()) for p in (found, whole)
    )
    measured = tuned[1]["measured"]
    assert measured["kl"] == pytest.approx(
        (np.exp(whole) * (whole - found)).sum(1).mean(), rel=0.01
    )
    assert measured["top1_agreement"] == np.mean(found.argmax(1) == whole.argmax(1)) < 1
    assert measured["perplexity_change"] == pytest.approx(
        found_perplexity / perplexity - 1, rel=0.01
    )


def test_a_moved_config_brings_its_calibration_to_a_new_store(tuned, tmp_path):
    moved = shutil.copytree(tuned[0], tmp_path / "moved")
    bench = cli_json("bench", moved, "--store-dir", tmp_path / "stores")
    assert (bench["kl"], bench["params"]) == (tuned[1]["measured"]["kl"], tuned[1]["params"])
    (moved / tuned[1]["calibration"]).write_bytes(b"PK")
    assert "calibration" in refusal("generate", moved, "Hi")


def test_a_tighter_budget_than_the_tuned_loss_is_refused(tuned):
    assert "over the budget of 0.001" in refusal("generate", tuned[0], "Hi", "--max-kl", 0.001)


def test_changed_knobs_are_measured_again_and_held_to_the_budget(tuned, llama):
    harsher = ("Hi", "--set", "sparsity=0.99", "--max-tokens", 1)
    assert "turned back" in cli("generate", tuned[0], *harsher).stderr
    refused = cli("generate", tuned[0], *harsher, "--max-kl", 0.02, check=False)
    assert (refused.returncode, "over the budget of 0.02" in refused.stderr) == (2, True)
    cli("generate", tuned[0], "Hi", "--set", "sparsity=0.1", "--max-kl", 0.001)
    named = ("--set", "selector=two_step", *QUICK[:4], "--max-error", 0)
    assert "budget of 0 allows no sparsity" in refusal("generate", llama, *harsher, *named)


def edited(folder, copy, section, **changes):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "tuned.json").read_text())
    config[section] |= changes
    (copy / "tuned.json").write_text(json.dumps(config))
    return copy


def test_a_knob_that_was_edited_by_hand_is_turned_back_to_the_tuned_budget(tuned, tmp_path):
    bench = cli_json("bench", edited(tuned[0], tmp_path / "harsh", "params", sparsity=[0.99]))
    assert 0.005 < bench["kl"] <= bench["limits"]["kl"] == 0.02


def test_a_budget_that_was_edited_by_hand_holds(tuned, tmp_path):
    bench = cli_json("bench", edited(tuned[0], tmp_path / "strict", "budget", max_kl=0.002))
    assert 0 < bench["kl"] <= 0.002


@pytest.mark.parametrize(
    ("section", "changes", "kept"),
    [
        ("params", {}, True),
        ("params", {"sparsity": [0.99]}, False),
        ("budget", {"max_kl": 1e-9}, False),
    ],
)
def test_an_export_without_store_or_model_keeps_only_a_recorded_loss(
    tuned, tmp_path, section, changes, kept
):
    folder = edited(tuned[0], tmp_path / "moved", section, **changes)
    config = json.loads((folder / "tuned.json").read_text()) | {"model": str(tmp_path / "gone")}
    (folder / "tuned.json").write_text(json.dumps(config))
    env = install_plugin(tmp_path, "levels", LEVELS_EXPORTER)
    result = cli("export", folder, "--to", "levels", "--store-dir", tmp_path / "none", env=env)
    exported = json.loads((folder / "levels" / "levels.json").read_text())
    assert exported == (config["params"]["sparsity"] if kept else [0] * len(exported))
    assert ("they are turned off" in result.stderr) != kept


def test_routing_slack_is_turned_back_when_the_cache_shrinks(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    experts = {"num_local_experts": 32, "num_experts_per_tok": 4}
    model, out = (
        make_checkpoint(tmp_path / "model", "mixtral", **sizes, **experts),
        tmp_path / "out",
    )
    *setup, _, memory = streaming_setup(model, 10, "--set", "hot_neuron_threshold=0")
    setup += ["--set", "routing_slack=0.3", "--memory", memory]
    budget = 1.2 * cli_json("bench", *setup, "--max-kl", 1)["kl"]
    cli("run", *setup, "--max-kl", budget, *QUICK[4:], "--out", out)

    less = f"{int(memory.split()[0]) - 8} MiB"
    assert cli_json("bench", *setup, "--max-kl", 1, "--memory", less)["kl"] > 1.5 * budget
    bench = cli_json("bench", out, "--memory", less)
    assert 0 < bench["kl"] <= budget
    assert 0 < bench["params"]["routing_slack"][0] < 0.3


def test_no_quality_is_spent_unasked(tmp_path):
    model = make_checkpoint(tmp_path / "model", hidden_act="relu")
    config = cli_json("run", model, *QUICK, "--out", tmp_path / "tuned")
    assert config["budget"]["max_kl"] == 0
    bench = cli_json("bench", model, *QUICK[:4], "--set", "selector=low_bit", "--tokens", 4)
    assert not any(bench["params"]["sparsity"])


def test_knobs_that_pass_the_budget_are_not_saved(llama, tmp_path):
    lossy = ("--set", "selector=two_step", "--set", "sparsity=0.9")
    result = cli("run", llama, *QUICK, *lossy, "--out", tmp_path / "tuned", check=False)
    assert result.returncode == 2
    assert "over the budget of 0;" in result.stderr
    assert not (tmp_path / "tuned").exists()


def test_where_sparsity_does_not_pay_the_tuner_stays_dense_and_says_why(tmp_path):
    model = make_checkpoint(tmp_path / "model", intermediate_size=32, vocab_size=4000)
    config = cli_json("run", model, *QUICK, "--max-kl", 0.01, "--out", tmp_path / "tuned")
    assert (config["params"]["selector"], config["measured"]["kl"]) == ("dense", 0)
    assert re.search(r"would save only \d.\d% of a token's bytes", config["notes"][1])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["sparsity=0.5"], "sparsity needs a lossy selector"),
        (["selector=low_rnk"], "did you mean low_rank?"),
        (["selector=gate", "sparsity=0.1,0.2"], "takes 1 value or 3"),
        (["selector=gate", "sparsity=50"], "less than or equal to 0.99"),
        (["routing_slack=0.1"], "routes a token to 2 experts"),
        (["force_full_precision_layers=3"], "has layers 0 to 2"),
        (["record=tile", "order=frequency"], "needs record=neuron"),
    ],
)
def test_a_lossy_knob_that_cannot_apply(llama, settings, cause):
    assert cause in refusal("generate", llama, "Hi", *(f"--set={one}" for one in settings))
