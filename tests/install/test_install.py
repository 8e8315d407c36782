"""Installs that share nothing with the checkout."""

import json
import shutil
import sys

import pytest
from install.isolation import copy_repository, new_environment, run
from support import cli_json

from pinfer_tune.system import native


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_install_runs_the_native_backend_outside_the_checkout(tmp_path, llama, how):
    repository = copy_repository(tmp_path)
    source = f"git+{repository.as_uri()}"
    if how == "wheel":  # built from the source distribution, so that is checked too
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=repository)
        source = next((tmp_path / "dist").glob("*.whl"))
    command = new_environment(tmp_path, source) / "pinfer-tune"
    shutil.rmtree(repository)

    tuned = json.loads(run(command, "run", llama, "--time", "5s", "--json", cwd=tmp_path).stdout)
    assert (tuned["backend"], tuned["device"]["isa"]) == ("native", native.isas()[0])
    generated = run(command, "generate", "tuned", "Hello", "--json", cwd=tmp_path).stdout
    assert json.loads(generated)["tokens"] == cli_json("generate", llama, "Hello")["tokens"]
