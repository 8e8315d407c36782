"""The GitHub Actions workflow that users copy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from repository import Repository
from support import need

WORKFLOW = Path(__file__).resolve().parents[2] / "examples" / "github" / "perf.yml"
SUITE = """
import pytest

now = [0.0]

@pytest.mark.benchmark(timer=lambda: now[0])
def test_it(benchmark):
    benchmark.pedantic(lambda: now.append(now.pop() + {}), rounds=3)
"""


def test_actionlint_finds_nothing():
    need(shutil.which("actionlint"), "needs actionlint on PATH")
    result = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_its_gate_step_finds_the_base_in_a_shallow_clone_of_a_merge(tmp_path):
    origin = Repository(tmp_path / "origin")
    origin.commit({"test_it.py": SUITE.format(1)})
    origin.git("switch", "--quiet", "--create", "proposed")
    origin.commit({"test_it.py": SUITE.format(2)})
    origin.commit({"README": ""})
    origin.git("switch", "--quiet", "-")
    origin.git("merge", "--quiet", "--no-ff", "--no-edit", "proposed")

    job = yaml.safe_load(WORKFLOW.read_text())["jobs"]["gate"]
    depth, clone = job["steps"][0]["with"]["fetch-depth"], tmp_path / "clone"
    origin.git("clone", "--quiet", f"--depth={depth}", origin.folder.as_uri(), clone)
    (script,) = (step["run"] for step in job["steps"] if step.get("name") == "Gate")
    env = os.environ | job["env"] | {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    assert subprocess.run(["bash", "-e", "-c", script], cwd=clone, env=env).returncode == 1
    assert "Verdict: regression" in (tmp_path / "summary").read_text()
    assert "<failure" in (clone / job["steps"][-1]["with"]["path"]).read_text()
