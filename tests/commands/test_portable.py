"""The exporters `json` and `env`, read back by a JSON parser and by a real shell."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from support import cli, cli_json, make_checkpoint, refusal

AWKWARD = 'it\'s a "模型" $HOME `id` #1 \\n\nnext'
SHARE, CLUSTER_SIZE = 0.4, 32


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("portable")
    knobs = (f"hot_neuron_threshold={SHARE}", f"cluster_size={CLUSTER_SIZE}", "order=original")
    settings = [part for knob in knobs for part in ("--set", knob)]
    model = make_checkpoint(root / AWKWARD, "mixtral")
    cli("run", model, "--max-kl", 0, "--time", "1s", "--out", root / "tuned", *settings)
    return root / "tuned"


def edited(tuned, folder, model=None, **knobs):
    config = json.loads((shutil.copytree(tuned, folder) / "tuned.json").read_text())
    config |= {"model": model or config["model"], "params": config["params"] | knobs}
    (folder / "tuned.json").write_text(json.dumps(config))
    return folder


def expected_hot_set(tuned):
    with np.load(next(tuned.glob("profile-*.npz"))) as profile:
        counts = profile["counts"].astype(np.int64)
    starts, hot = range(0, counts.shape[2], CLUSTER_SIZE), np.zeros(counts.shape, bool)
    clusters = [(*at, slice(n, n + CLUSTER_SIZE)) for at in np.ndindex(3, 5) for n in starts]
    for cluster in sorted(clusters, key=lambda cluster: -counts[cluster].sum()):
        hot[cluster] = counts[hot].sum() < SHARE * counts.sum()
    assert 0 < hot.sum() < hot.size
    return [[np.flatnonzero(expert).tolist() for expert in layer] for layer in hot]


def test_json_holds_every_knob_and_the_hot_set(tuned, tmp_path):
    printed = cli_json("export", tuned, "--to", "json", "--out", tmp_path / AWKWARD)
    found = json.loads((tmp_path / AWKWARD / "pinfer-tune.json").read_bytes())
    assert (found["schema_version"], found["model"]) == (1, str(tuned.parent / AWKWARD))
    assert found["params"] == json.loads((tuned / "tuned.json").read_text())["params"]
    assert [found[key] for key in ("layers", "experts", "neurons")] == [3, 5, 150]
    assert found["hot_set"] == expected_hot_set(tuned)
    assert (printed["carried"], printed["dropped"]) == ([*found["params"]], {})


def test_a_shell_reads_env_back(tuned, tmp_path):
    config = edited(tuned, tmp_path / "tuned", cpu_layers=[0, -1])
    out = tmp_path / (AWKWARD + os.fsdecode(b"\xff"))
    cli("export", config, "--to", "env", "--out", out)
    script = ["sh", "-c", 'set -a; . "$1"; env -0', "sh", out / "pinfer-tune.env"]
    lines = os.fsdecode(subprocess.check_output(script)).split("\0")
    found = dict(line.removeprefix("PINFER_").partition("=")[::2] for line in lines)
    assert (found["SCHEMA_VERSION"], found["MODEL"]) == ("1", str(tuned.parent / AWKWARD))
    knobs = ("CLUSTER_SIZE", "HOT_NEURON_THRESHOLD", "CPU_LAYERS", "SPARSITY", "MEAN_STAND_IN")
    assert [found[knob] for knob in knobs] == ["32", "0.4", "0,-1", "", "0"]
    assert found["HOT_SET"] == str(out / "hot-set.txt")
    rows = [[*map(int, row.split())] for row in (out / "hot-set.txt").read_text().splitlines()]
    hot = expected_hot_set(tuned)
    assert rows == [[layer, expert, *hot[layer][expert]] for layer, expert in np.ndindex(3, 5)]


def test_env_refuses_what_no_variable_can_hold(tuned, tmp_path):
    config = edited(tuned, tmp_path / "tuned", model="a\0b")
    assert "model holds a NUL" in refusal("export", config, "--to", "env")
