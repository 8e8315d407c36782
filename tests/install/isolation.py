"""Environments that share nothing with the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import need

ROOT = Path(__file__).parents[2]
_OURS = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")


def run(*command, cwd, code=0):
    environment = {name: value for name, value in os.environ.items() if name not in _OURS}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result


def copy_repository(folder):
    """The files that git would take from the checkout, committed somewhere else."""
    need(shutil.which("git") and (ROOT / ".git").exists(), "needs git, and a checkout")
    copy = folder / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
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


def new_environment(folder, *sources):
    """Returns the folder of its programs."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "env/bin/python")
    run(*pip, "install", "--quiet", "--no-compile", *sources, cwd=folder)
    # Compiling these inside the process that measures the footprint would make that too large.
    modules = (
        "pinfer_tune.cli.bench, pinfer_tune.cli.generate, pinfer_tune.cli.serve, jinja2.sandbox"
    )
    run(folder / "env/bin/python", "-c", f"import {modules}", cwd=folder)
    return folder / "env/bin"
