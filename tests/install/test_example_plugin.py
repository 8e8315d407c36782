"""The example plugin, in one new environment with the core and none of its extras."""

import ast
import configparser
import csv
import json
import re
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from install.isolation import ROOT, run

EXAMPLE = ROOT / "examples/plugin"


@pytest.fixture
def command(from_git, tmp_path):
    return partial(run, from_git / "pinfer-tune", cwd=tmp_path)


@pytest.fixture
def answer(command):
    return lambda *args: json.loads(command(*args, "--json").stdout)


@pytest.fixture
def streaming(streaming, command):
    """With the same room over the least budget, which each installation measures for itself."""
    refusal = command("run", *streaming, "--memory", "1M", code=2).stderr
    least_mib = int(re.search(r"the minimum is (\d+) MiB$", refusal)[1])
    return [*streaming, "--memory", f"{least_mib + 6} MiB"]


def test_it_imports_only_the_public_interface():
    imported = set()
    for path in EXAMPLE.glob("src/*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    free = {*sys.stdlib_module_names, "numpy", "pinfer_tune_example"}
    assert {name for name in imported if name.split(".")[0] not in free} == {"pinfer_tune.plugin"}


def test_plugins_lists_it(answer):
    plugins = {plugin["name"]: plugin for plugin in answer("plugins")["plugins"]}
    assert not any(plugin["error"] for plugin in plugins.values())
    assert plugins["example"]["package"] == "pinfer-tune-example 0.1.0"
    assert (plugins["example"]["backends"], plugins["example"]["exporters"]) == (
        ["example"],
        ["ini"],
    )


def test_its_conformance_tests_pass(from_git, tmp_path):
    copy = shutil.copytree(EXAMPLE, tmp_path / "plugin", ignore=shutil.ignore_patterns("src"))
    report = run(from_git / "pytest", "-v", cwd=copy).stdout
    assert "test_every_precision_and_activation[q4_0-neuron-silu] PASSED" in report


def test_it_tunes_a_model_and_generates_as_the_reference_does(command, answer, tmp_path, llama):
    exact = ("--quant", "f16", "--max-kl", 0)
    command("run", llama, *exact, "--backend", "example", "--time", "5s")
    assert json.loads((tmp_path / "tuned/tuned.json").read_text())["backend"] == "example"
    expected = answer("generate", llama, "Hello", *exact, "--backend", "reference")["tokens"]
    assert len(expected) > 1
    assert answer("generate", "tuned", "Hello")["tokens"] == expected


def test_it_exports_the_knobs_and_the_hot_set(answer, tmp_path, streaming):
    share, size = 0.15, 64
    knobs = ("--set", f"hot_neuron_threshold={share}", "--set", f"cluster_size={size}")
    tuned = answer("run", *streaming, *knobs, "--time", "5s")
    exported, out = answer("export", "tuned", "--to", "ini"), tmp_path / "tuned/ini"
    assert exported["files"] == [str(out / "knobs.ini"), str(out / "hot.csv")]
    assert sorted([*exported["carried"], *exported["dropped"]]) == sorted(tuned["params"])

    config = configparser.ConfigParser(interpolation=None)
    config.read(out / "knobs.ini")
    carried = set(exported["carried"]) - {"hot_neuron_threshold"}
    assert dict(config["knobs"]) == {knob: str(tuned["params"][knob]) for knob in carried}

    with np.load(tmp_path / "tuned" / tuned["profile"]) as profile:
        counts = profile["counts"]
    fired, expected = counts.reshape(-1, size).sum(axis=1).tolist(), np.zeros(counts.shape, bool)
    for cluster in sorted(range(len(fired)), key=lambda cluster: -fired[cluster]):
        if counts[expected].sum() < share * counts.sum():
            expected.reshape(-1, size)[cluster] = True
    assert 0 < expected.sum() < expected.size
    assert tuned["memory"]["hot_bytes"] == expected.sum() * 3 * 128 * 2  # three rows at f16

    found = np.zeros_like(expected)
    for row in csv.DictReader((out / "hot.csv").read_text().splitlines()):
        found[int(row["layer"]), int(row["expert"]), list(map(int, row["neurons"].split()))] = True
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["opencl", "onnx"])
def test_a_backend_without_its_extra_says_what_to_install(command, answer, llama, name):
    backends = {found["name"]: found for found in answer("devices", "--quick")["backends"]}
    assert backends["example"]["unavailable"] is None
    assert f"install pinfer-tune's {name} extra" in (reason := backends[name]["unavailable"])
    refusal = command("run", llama, "--backend", name, code=2).stderr
    assert refusal == f"pinfer-tune: error: the backend {name} is unavailable: {reason}\n"
