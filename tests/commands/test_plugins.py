import os

import pytest
from support import cli, cli_json

from pinfer_tune.system import native

EXTRA = """
import sys
from pinfer_tune.backends.reference import ReferenceBackend
from pinfer_tune.plugin import Stage, hookimpl

class Loud(ReferenceBackend):
    name = "loud"
    def open(self, *args):
        print("loud opened", file=sys.stderr)
        return super().open(*args)

class Absent(ReferenceBackend):
    name = "absent"
    def unavailable(self):
        return "no such card"

@hookimpl
def pinfer_tune_backends():
    return [Loud(), Absent()]
"""
SELECTOR = """
class Copy:
    name = "copy"
    def stages(self, neurons, hidden):
        return [Stage("f16", neurons)]
    def fit(self, gate, inputs):
        return [gate]

@hookimpl
def pinfer_tune_selectors():
    return [Copy()]
"""


@pytest.fixture
def env(tmp_path):
    """An installed package with a sound plugin, a broken one and one that takes a used name."""
    (tmp_path / "extra.py").write_text(EXTRA + SELECTOR)
    (tmp_path / "broken.py").write_text("raise ImportError('no driver')")
    (tmp_path / "twin.py").write_text(
        EXTRA.replace('"loud"', '"native"').replace('"absent"', '"x"')
    )
    info = tmp_path / "extra-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[pinfer_tune]\nextra = extra\nbroken = broken\ntwin = twin\n"
    )
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_plugins_are_found_and_a_faulty_one_is_named(env):
    found = {plugin["name"]: plugin for plugin in cli_json("plugins", env=env)["plugins"]}
    assert found["native"]["backends"] == ["native"]
    assert found["huggingface"]["readers"] == ["huggingface"]
    assert found["extra"]["backends"] == ["loud", "absent"]
    assert found["broken"]["error"] == "ImportError: no driver"
    assert "'native' is taken" in found["twin"]["error"]
    assert "failed to load: ImportError: no driver" in cli("plugins", env=env).stdout


def test_another_packages_backend_runs_a_model(env, llama):
    args = ("generate", llama, "Hello", "--quant", "f16", "--max-tokens", 5, "--json")
    result = cli(*args, "--backend", "loud", env=env)
    assert "loud opened" in result.stderr
    assert str(cli_json(*args[:-1])["tokens"]).replace(" ", "") in "".join(result.stdout.split())


def test_another_packages_selector_is_calibrated_and_run(env, llama):
    def divergence(selector):
        knobs = ("--set", f"selector={selector}", "--set", "sparsity=0.5")
        return cli_json("bench", llama, "--quant", "f16", "--tokens", 3, *knobs, env=env)["kl"]

    # A whole copy of the gate knows what the gate knows.
    assert divergence("copy") == pytest.approx(divergence("gate"), rel=0.1)


def test_devices_says_what_each_backend_runs_on_or_why_not(env):
    found = cli_json("devices", "--quick", env=env)
    backends = {backend["name"]: backend for backend in found["backends"]}
    assert found["device"]["isa"] == native.isas()[0]
    assert backends["native"]["runs_on"] == f"CPU, {native.isas()[0]} kernels"
    assert backends["absent"]["unavailable"] == "no such card"
