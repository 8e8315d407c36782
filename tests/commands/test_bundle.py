"""A bundle, moved to where neither its model nor its store nor a network is."""

import json
import os
import shutil

import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import convert
from support import cli, cli_json, make_checkpoint, refusal

QUICK = ("--context", 64, "--trials", 1, "--time", "1s")


@pytest.mark.parametrize("kind", ["split GGUF", "checkpoint"])
def test_it_runs_and_tunes_again_by_itself(tmp_path, kind):
    here, there = tmp_path / "here", tmp_path / "there"
    model = make_checkpoint(here / "model", "mixtral", hidden_size=64, intermediate_size=96)
    if kind == "split GGUF":
        model = convert(
            model, lambda name: Type.Q8_0 if "exps" in name else Type.F16, split_max_tensors=20
        )
    cli("run", model, *QUICK, "--store-dir", here / "stores", "--out", here / "tuned")
    expected = cli_json("generate", here / "tuned", "Hello", "--max-tokens", 6)["tokens"]
    cli("export", here / "tuned", "--to", "bundle")
    bundle = shutil.move(here / "tuned" / "bundle", there / "moved")
    shutil.rmtree(here)
    assert str(here) not in (bundle / "tuned.json").read_text()
    assert len([*bundle.rglob("records.bin"), *bundle.rglob("*00001-of*")]) == 1

    offline = {"env": os.environ | {"XDG_CACHE_HOME": str(there / "cache"), "HF_HUB_OFFLINE": "1"}}
    again = cli_json("run", bundle, *QUICK, "--out", there / "again", **offline)
    assert (
        again["store"]["weights"]
        == json.loads((bundle / "tuned.json").read_text())["store"]["weights"]
    )
    for config in (bundle, there / "again"):
        assert (
            cli_json("generate", config, "Hello", "--max-tokens", 6, **offline)["tokens"]
            == expected
        )
    assert not list((there / "cache").rglob("records.bin"))

    cli("run", bundle, *QUICK, "--out", bundle, **offline)
    for config in (bundle, bundle / "earlier-1"):
        generated = cli_json("generate", config, "Hello", "--max-tokens", 6, **offline)
        assert generated["tokens"] == expected

    if kind == "checkpoint":
        assert cli_json("run", bundle, "--dry-run", "--context", 64)["disk_needed_bytes"] == 0
        assert "stored as q8_0; for f16" in refusal("run", bundle, "--quant", "f16", cwd=there)
    shutil.rmtree(bundle / ("stores" if kind == "checkpoint" else "model"))
    assert "lacks its weights" in refusal("generate", bundle, "Hello")


def test_an_export_leaves_no_earlier_part_behind_and_never_rewrites_the_model(tmp_path):
    model = convert(make_checkpoint(tmp_path / "checkpoint"))
    (tmp_path / "own/model").mkdir(parents=True)
    model = shutil.move(model, tmp_path / "own/model/m.gguf")
    (config := model.with_name("config.json")).write_text('{"hidden_act": "relu"}')
    tuned, bundle, before = tmp_path / "tuned", tmp_path / "bundle", model.stat()
    cli("run", model, *QUICK, "--set", "layout=in_place", "--out", tuned)
    for out in (bundle, tmp_path / "own"):
        cli("export", tuned, "--to", "bundle", "--out", out)
    assert (model.stat().st_ino, model.stat().st_ctime_ns) == (before.st_ino, before.st_ctime_ns)
    assert "is a bundle" in refusal("run", model, *QUICK, "--out", bundle)

    config.unlink()
    for layout, left in (("in_place", "config.json"), ("packed", "m.gguf")):
        cli("run", model, *QUICK, "--set", f"layout={layout}", "--out", tuned)
        said = refusal("export", tuned, "--to", "bundle", "--out", bundle)
        assert f"{bundle / 'model' / left} is not a part of this bundle" in said
