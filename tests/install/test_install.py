"""Installs that share nothing with the checkout."""

import json

import pytest
from install.isolation import run
from support import cli_json

from pinfer_tune.system import native


@pytest.mark.parametrize("environment", ["from_wheel", "from_git"])
def test_an_install_runs_the_native_backend_outside_the_checkout(
    request, tmp_path, llama, environment
):
    command = request.getfixturevalue(environment) / "pinfer-tune"
    tuned = json.loads(run(command, "run", llama, "--time", "5s", "--json", cwd=tmp_path).stdout)
    assert (tuned["backend"], tuned["device"]["isa"]) == ("native", native.isas()[0])
    generated = run(command, "generate", "tuned", "Hello", "--json", cwd=tmp_path).stdout
    assert json.loads(generated)["tokens"] == cli_json("generate", llama, "Hello")["tokens"]
