"""The knob `layout`, and a GGUF that changes under a command."""

import json
import os
import re
import shutil

import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from support import cli, cli_json, make_checkpoint, refusal, started

QUICK = ("--context", 64, "--trials", 1, "--time", "1s")


@pytest.fixture
def file(tmp_path):
    model = make_checkpoint(tmp_path / "model", "mixtral", hidden_size=64, intermediate_size=96)
    return convert(model, lambda name: Type.Q4_0 if "exps" in name else Type.F16)


def test_a_gguf_is_packed_only_when_asked_and_is_the_same_model_either_way(tmp_path, file):
    stores = ("--store-dir", tmp_path / "stores")
    said = cli("run", file, *QUICK, *stores, "--out", tmp_path / "in_place").stdout
    assert "packing it would gain nothing" in said
    assert not list(tmp_path.rglob("records.bin"))
    packed = cli_json(
        "run", file, *QUICK, *stores, "--set", "layout=packed", "--out", tmp_path / "packed"
    )
    assert packed["store"]["layout"] == "packed"
    assert len(list(tmp_path.rglob("records.bin"))) == 1

    compared = cli("gate", tmp_path / "packed", tmp_path / "in_place", "--time", "1s", check=False)
    assert "decode" in compared.stdout, compared.stderr
    runs = []
    for layout, profile in (("packed", "in_place"), ("in_place", "packed")):
        options = ("--set", f"layout={layout}", "--profile", tmp_path / profile, "--context", 64)
        runs.append(
            cli_json("generate", file, "Hi", "--max-tokens", 5, *stores, *options)["tokens"]
        )
    assert runs[0] == runs[1]
    assert "tuned for in_place" in refusal(
        "generate", tmp_path / "in_place", "Hi", "--set", "layout=packed"
    )
    assert "without --quant" in refusal(
        "generate", file, "Hi", "--set", "layout=in-place", "--quant", "f16"
    )


def test_a_moved_file_is_tuned_again_into_its_folder_in_the_other_layout(tmp_path, file):
    cli("run", file, *QUICK, "--set", "layout=packed", "--out", tmp_path / "tuned")
    moved = file.rename(file.with_name("moved.gguf"))
    (link := tmp_path / "link.gguf").symlink_to(moved)
    stores = ("--store-dir", tmp_path / "stores")
    tuned = cli_json("run", link, *QUICK, *stores, "--out", tmp_path / "tuned")
    assert tuned["store"]["layout"] == "in_place"
    assert len(cli_json("cache", "--delete", link, *stores)["deleted"]) == 1


def test_a_budget_below_a_dense_layer_is_told_how_much_more_it_reads(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 2}
    file = convert(make_checkpoint(tmp_path / "model", **sizes))
    least = int(
        re.search(r"(\d+) MiB$", refusal("bench", file, "--context", 64, "--memory", "1M"))[1]
    )
    setup = (file, "--context", 64, "--memory", f"{least + 4} MiB", "--set", "prefetch_depth=0")
    in_place = cli("bench", *setup, "--json")
    factor = float(re.search(r"read ([\d.]+) times their bytes.*layout=packed", in_place.stderr)[1])
    layers_bytes = 2 * 3 * 256 * 8192 * 2
    read_bytes = json.loads(in_place.stdout)["read_bytes_per_token"]
    assert read_bytes / layers_bytes == pytest.approx(factor, rel=0.2)
    assert any(
        "times their bytes" in note for note in cli_json("run", *setup, "--dry-run")["notes"]
    )


def test_a_tuned_config_follows_a_touched_file_and_refuses_another(tmp_path, file):
    cli("run", file, *QUICK, "--out", tmp_path / "tuned")
    generate = ("generate", tmp_path / "tuned", "Hi", "--max-tokens", 5)
    expected = cli_json(*generate)["tokens"]
    file.touch()
    assert cli_json(*generate)["tokens"] == expected
    other = make_checkpoint(
        tmp_path / "other", "mixtral", hidden_size=64, intermediate_size=96, seed=1
    )
    shutil.copy(convert(other, lambda name: Type.Q4_0 if "exps" in name else Type.F16), file)
    assert "now has other weights" in refusal(*generate)
    file.unlink()
    assert f"cannot read {file}" in refusal(*generate)
    assert len(cli_json("cache", "--delete", file)["deleted"]) == 1  # it held no weights


def test_a_file_cut_short_ends_a_generation_with_its_cause(tmp_path):
    never_stops = {"edit": lambda tensors: tensors["lm_head.weight"][128:].fill(0)}
    file = convert(make_checkpoint(tmp_path / "model", "mixtral", **never_stops))
    process = started("generate", file, "Hi", "--context", 100_000, "--max-tokens", 99_000)
    assert process.stdout.read(1)
    os.truncate(file, 20_000)
    errors = process.communicate()[1]
    assert process.returncode == 2
    assert f"the model's file {file} was cut short while in use" in errors.splitlines()[-1]
