"""Finding, tuning and deploying accelerators, on made-up ones."""

import csv
import json

import made_up
import pytest
from support import (
    cli,
    cli_json,
    install_plugin,
    make_checkpoint,
    need,
    refusal,
    stored_trials,
    watched,
)

from pinfer_tune.system import native
from pinfer_tune.system.units import MIB

LOSSLESS = ("--quant", "f16", "--context", 128, "--max-kl", 0)


@pytest.fixture(scope="module")
def having(tmp_path_factory):
    env = install_plugin(tmp_path_factory.mktemp("plugin"), "made_up", made_up.source())
    return lambda names, **more: env | {"MADE_UP": names} | more


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Nearly all of its time is in the FFN."""
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 2}
    return make_checkpoint(tmp_path_factory.mktemp("wide"), **sizes)


def trials(folder):
    with (folder / "trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Its FFN takes far longer than a busy machine does to wake a thread."""
    sizes = {"hidden_size": 512, "intermediate_size": 16384, "num_hidden_layers": 1}
    return make_checkpoint(tmp_path_factory.mktemp("heavy"), **sizes)


@pytest.fixture(scope="module")
def tuned(having, heavy, tmp_path_factory):
    """On a CPU that is held to its portable kernels, beside a card that is not."""
    need(len(native.isas()) > 1, "needs a processor with vector kernels")
    out, env = tmp_path_factory.mktemp("tuned"), having("card", PINFER_TUNE_ISA="portable")
    knobs = ("--set", "threads=1", "--set", "split=1", "--set", "adaptive_split=no")
    cli("run", heavy, *LOSSLESS, *knobs, "--trials", 2, "--time", "3m", "--out", out, env=env)
    return out


def test_an_accelerator_that_measures_faster_is_found_and_chosen(tuned):
    config = json.loads((tuned / "tuned.json").read_text())
    assert (config["backend"], config["cpu_backend"]) == ("card", "native")
    assert (config["processor"]["kind"], config["label"]) == ("gpu", None)
    assert config["default"]["params"]["accelerator"] == ""
    assert config["speedup"]["low"] > 1
    assert config["measured"]["accelerator_share"] > 0.5
    assert "card" in (tuned / "report.md").read_text()


def test_its_config_runs_with_it_and_without(tuned, having, heavy):
    def generate(*options, names="card"):
        result = cli("generate", tuned, "Hello", "--json", *options, env=having(names))
        return json.loads(result.stdout)["tokens"], result.stderr

    expected = cli_json("generate", heavy, "Hello", *LOSSLESS)["tokens"]
    assert generate()[0] == expected
    assert generate("--backend", "native")[0] == expected
    tokens, said = generate(names="")
    assert tokens == expected
    assert "running without card, so not at the tuned speed" in said
    assert "unknown backend" in refusal("generate", tuned, "Hello", "--backend", "card")


def test_a_config_is_refitted_to_another_vram_or_accelerator(tuned, having):
    def bench(*options):
        return cli_json("bench", tuned, "--tokens", 4, *options, env=having("card other_card"))

    assert 0 < bench("--vram", "4MiB")["params"]["vram_size"] < 4 * MIB
    assert bench("--backend", "other_card", "--set", "split=0.05")["backend"] == "other_card"
    assert bench("--set", "accelerator=none")["accelerator_share"] is None


def test_faulty_and_slow_accelerators_are_named_and_never_win(having, wide, tmp_path):
    env = having("sluggish wrong sly full crashing")
    (tmp_path / "broken").mkdir()
    install_plugin(tmp_path / "broken", "broken", "import no_such_driver")
    env["PYTHONPATH"] += f":{tmp_path / 'broken'}"
    fixed = ("--set", "shared_size=0", "--set", "vram_size=4MiB", "--set", "adaptive_split=no")
    knobs = (*fixed, "--set", "split=1", "--set", "cpu_layers=", "--set", "threads=1")
    result = cli("run", wide, *LOSSLESS, *knobs, "--time", "2m", "--out", tmp_path, env=env)
    config = json.loads((tmp_path / "tuned.json").read_text())
    assert config["backend"] == "native"
    assert "the plugin broken failed to load (ModuleNotFoundError" in result.stderr
    notes = "\n".join(config["notes"])
    for words in (
        "Going on without crashing: on loading it, ",
        "the backend wrong gives wrong numbers",
        "the backend full ran out of device memory",
        "its outputs on the backend sly are",
        "The backend sluggish is not used, since it gave no proven gain",
    ):
        assert words in notes
    assert {row["outcome"] for row in trials(tmp_path) if row["accelerator"] == "sly"} == {
        "wrong_answer"
    }


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wrong", "the backend wrong gives wrong numbers"),
        ("sly", "on the backend sly, the default config has a KL"),
        ("full", "the backend full ran out of device memory; lower --vram"),
    ],
)
def test_a_faulty_accelerator_that_was_named_ends_the_run(having, wide, tmp_path, name, words):
    options = ("--backend", name, "--set", "shared_size=0", "--out", tmp_path)
    result = cli("run", wide, *LOSSLESS, *options, env=having(name), check=False)
    assert result.returncode == 1
    assert words in result.stderr.splitlines()[-1]
    assert not (tmp_path / "tuned.json").exists()


def test_devices_and_kernels_carry_on_past_faulty_backends(having):
    env = having("card wrong crashing")
    found = {one["name"]: one for one in cli_json("devices", "--quick", env=env)["backends"]}
    assert found["card"]["runs_on"] == "GPU, made-up"
    assert "Segmentation fault" in found["crashing"]["unavailable"]
    small = (
        "--hidden",
        64,
        "--neurons",
        64,
        "--memory",
        "1M",
        "--time",
        "0.01s",
        "--quant",
        "q8_0",
    )
    result = cli("kernels", *small, "--json", env=env)
    assert {row["backend"] for row in json.loads(result.stdout)["kernels"]} == {
        "native",
        "reference",
        "card",
    }
    assert "the backend wrong gives wrong numbers" in result.stderr


def test_a_streaming_search_with_an_accelerator_keeps_its_budgets(
    having, streaming, tmp_path, monkeypatch
):
    for name, value in having("card").items():
        monkeypatch.setenv(name, value)
    *setup, memory = streaming
    budget = (int(memory.split()[0]) + 4) * MIB
    options = (*setup, budget, "--backend", "card", "--vram", "5MiB")
    planned = cli_json("run", *options, "--dry-run")
    assert planned["backend"] == "card"
    assert planned["memory"]["accelerator_bytes"] > 0
    config = cli_json("run", *options, "--trials", 3, "--time", "2m", "--out", tmp_path)
    assert config["search"]["failed_trials"] == 0
    assert config["budget"]["vram_bytes"] == 5 * MIB
    neuron_bytes = 3 * 128 * 2
    for row in trials(tmp_path):
        assert int(row["cluster_size"]) * neuron_bytes <= int(row["vram_size"]) < 5 * MIB
    ((first, *_),) = stored_trials(f"sqlite:///{tmp_path}/study.db")
    assert {"vram_share", "shared_share"} <= first.params.keys()
    assert watched("generate", tmp_path, "Hello").peak_rss_bytes <= budget


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            ("--backend", "card", "--vram", "1KiB"),
            "too small for this setup on card: the minimum is",
        ),
        (("--backend", "card", "--set", "accelerator=none"), "disagree"),
        (("--set", "accelerator=cart"), "did you mean card?"),
        (("--backend", "card", "--set", "cpu_layers=3"), "cpu_layers names layer 3"),
        (("--backend", "card", "--set", "work_group_size=7"), "work_group_size of 0, not 7"),
        (("--backend", "card", "--set", "split=1.5"), "split"),
    ],
)
def test_bad_options_are_refused_by_name(having, llama, options, words):
    result = cli("generate", llama, "Hello", *options, env=having("card"), check=False)
    assert result.returncode == 2
    assert words in result.stderr.splitlines()[-1]


def test_knobs_for_an_accelerator_get_a_warning_without_one(llama):
    said = cli("generate", llama, "Hello", "--vram", "1G", "--set", "split=0.2").stderr
    assert "split has no effect" in said
    assert "--vram has no effect" in said
