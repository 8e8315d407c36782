"""Installs that share nothing with the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli_json, need

from pinfer_tune import native

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE
    ).stdout


@pytest.fixture
def repository(tmp_path):
    """The files that git would take from the checkout, committed somewhere else."""
    need(shutil.which("git") and (ROOT / ".git").exists(), "needs git, and a checkout")
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).decode().splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for step in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.com commit -qm copy",
    ):
        run("git", *step.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_install_runs_the_native_backend_outside_the_checkout(tmp_path, repository, llama, how):
    source = f"git+{repository.as_uri()}"
    if how == "wheel":  # built from the source distribution, so that is checked too
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=repository)
        source = next((tmp_path / "dist").glob("*.whl"))
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run(tmp_path / "env/bin/pip", "install", "--quiet", "--no-compile", source, cwd=tmp_path)
    shutil.rmtree(repository)

    command = tmp_path / "env/bin/pinfer-tune"
    tuned = json.loads(run(command, "run", llama, "--time", "5s", "--json", cwd=tmp_path))
    assert (tuned["backend"], tuned["device"]["isa"]) == ("native", native.isas()[0])
    generated = json.loads(run(command, "generate", "tuned", "Hello", "--json", cwd=tmp_path))
    assert generated["tokens"] == cli_json("generate", llama, "Hello")["tokens"]
