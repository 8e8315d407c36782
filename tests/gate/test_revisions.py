"""`git:` operands. The benchmarks have a made-up clock, so no verdict depends on the machine."""

import ensurepip
import json
import os
import site
import subprocess
import sysconfig
from pathlib import Path

import pytest
from repository import Repository
from support import cli, need

from pinfer_tune.gate.revisions import _make_environment

SUITE = """
import pytest
from costs import COSTS

now = [0.0]


@pytest.mark.benchmark(timer=lambda: now[0])
@pytest.mark.parametrize("name", COSTS)
def test_it(benchmark, name):
    benchmark.pedantic(lambda: now.append(now.pop() + COSTS[name]), rounds=3)


def test_skipped(benchmark):
    pytest.skip()


def test_no_benchmark():
    raise AssertionError
"""
EXTENSION = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "costs"};
PyMODINIT_FUNC PyInit_costs(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddObject(module, "COSTS", Py_BuildValue("{s:d}", "c", %s));
    return module;
}
"""
BUILD_SYSTEM = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BUILD_BACKEND = """
from importlib.util import find_spec

raise SystemExit(f"the build sees pytest: {bool(find_spec('pytest'))}")
"""


class Gated(Repository):
    def gate(self, *options, within=".", refs=("git:HEAD~1", "git:HEAD"), **more):
        arguments = ("gate", *refs, "--time", "10m", "--json", *options)
        result = cli(*arguments, cwd=self.folder / within, check=False, **more)
        assert len(self.git("worktree", "list").splitlines()) == 1
        return result


@pytest.fixture
def repository(tmp_path):
    return Gated(tmp_path / "a 'project' 模型")


def verdicts(result):
    assert result.stdout, result.stderr
    checks = json.loads(result.stdout)["checks"]
    return {check["benchmark"].partition("[")[2][:-1]: check["verdict"] for check in checks}


def test_each_benchmark_of_two_revisions_gets_its_verdict(repository):
    before = dict.fromkeys(["same", "slower", "faster", "allowed", "lost", "dropped"], 1)
    after = {"same": 1.04, "slower": 1.06, "faster": 0.5, "allowed": 1.2, "new": 1}
    ini = "[pytest]\naddopts = -n 2 --ff --benchmark-disable\n"
    files = {"perf/test_speed.py": SUITE, "perf/pytest.ini": ini}
    repository.commit(files | {"perf/costs.py": f"COSTS = {before}"})
    repository.commit({"perf/costs.py": f"COSTS = {after}"})
    (repository.folder / "perf" / "costs.py").write_text("not committed")
    thresholds = ["--threshold", "test_it[allowed]=25%", "--threshold", "*dropped*=off"]
    in_a_worker = os.environ | {"PYTEST_XDIST_WORKER": "gw0"}
    result = repository.gate(*thresholds, within="perf", env=in_a_worker)
    assert verdicts(result) == {
        "same": "pass",
        "slower": "regression",
        "faster": "improved",
        "allowed": "pass",
        "lost": "incomparable",
    }
    assert result.returncode == 1
    assert "not compared: test_speed.py::test_it[new]" in result.stdout
    assert "on both sides, so not compared: test_speed.py::test_skipped" in result.stdout
    assert "not committed" in result.stdout
    assert repository.git("status", "--porcelain") == " M perf/costs.py\n"


def test_each_revision_builds_its_own_extension_into_its_own_environment(repository):
    repository.commit({"bench/test_speed.py": SUITE, "costs.c": EXTENSION % "1.0"})
    repository.commit({"costs.c": EXTENSION % "1.15"})
    packages = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    build = f'cc -shared -fPIC -I{sysconfig.get_path("include")} costs.c -o "{packages}/costs.so"'
    result = repository.gate("--build", build, "--suite", "bench -k 'it or nothing'")
    assert verdicts(result) == {"c": "regression"}
    assert json.loads(result.stdout)["checks"][0]["change"] == pytest.approx(0.15)


def test_our_packages_do_not_hide_those_that_a_build_asks_for(repository):
    """With the pip that Python 3.11 brings, our setuptools would replace the project's choice."""
    pip = next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*"), None)
    need(pip, "this Python brings no pip")
    repository.commit({"pyproject.toml": BUILD_SYSTEM, "backend.py": BUILD_BACKEND})
    result = repository.gate(refs=("git:HEAD",) * 2, env=os.environ | {"PYTHONPATH": str(pip)})
    assert "the build sees pytest: False" in result.stderr


def test_our_packages_are_found_under_any_name_in_any_locale(tmp_path, monkeypatch):
    (ours := tmp_path / "模型").mkdir()
    (ours / "inherited.py").write_text("print('found')")
    monkeypatch.syspath_prepend(ours)
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(ours)])
    _make_environment(tmp_path / "env")
    command = [tmp_path / "env/bin/python", "-c", "import inherited"]
    assert subprocess.check_output(command, env={"LC_ALL": "C"}) == b"found\n"


def test_a_copy_of_the_project_from_elsewhere_is_never_timed(repository):
    for cost in (1, 2):
        repository.commit({"test_speed.py": SUITE, "src/costs.py": f"COSTS = {{'x': {cost}}}"})
    result = repository.gate(env=os.environ | {"PYTHONPATH": str(repository.folder / "src")})
    assert result.returncode == 2
    assert "costs.py, which is not of that revision" in result.stderr


def test_nor_is_a_copy_that_pip_installed_from_the_checkout(repository, tmp_path):
    for cost in (1, 2):
        repository.commit({"test_speed.py": SUITE, "python/costs.py": f"COSTS = {{'x': {cost}}}"})
    info = tmp_path / "site-packages" / "costs-1.dist-info"
    info.mkdir(parents=True)
    (info.parent / "costs.py").write_text("COSTS = {'x': 2}")
    (info / "METADATA").write_text("Name: costs\nVersion: 1\n")
    (info / "RECORD").write_text("costs.py,,\n")
    (info / "direct_url.json").write_text(
        json.dumps({"dir_info": {}, "url": (repository.folder / "python").as_uri()})
    )
    result = repository.gate(env=os.environ | {"PYTHONPATH": str(info.parent)})
    assert "costs.py, which is not of that revision" in result.stderr


def test_failures_name_their_side_and_show_their_output(repository):
    repository.commit({"test_speed.py": SUITE, "costs.py": "COSTS = {'x': 1}"})
    repository.commit({"costs.py": "COSTS = {'x': None}"})
    for options, more, words in [
        ((), {}, ["the candidate: pytest failed", "TypeError"]),
        (("--build", "echo one; echo two; exit 4"), {}, ["| one", "baseline: its build failed"]),
        ((), {"refs": ("git:--help", "git:HEAD")}, ["there is no revision '--help'"]),
    ]:
        result = repository.gate(*options, **more)
        assert (result.returncode, result.stdout) == (2, "")
        assert all(word in result.stderr for word in words), result.stderr


def test_a_suite_without_benchmarks_does_not_pass(repository):
    repository.commit({"README": ""})
    repository.commit({})
    result = repository.gate()
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (2, "incomparable")


SHARED_NOISE = """
import os, pathlib, pytest
from costs import COSTS

now, log = [0.0], pathlib.Path(os.environ["ROUNDS"])


@pytest.mark.benchmark(timer=lambda: now[0])
@pytest.mark.parametrize("name", COSTS)
def test_it(benchmark, name):
    def work():  # the machine gets slower with every round that anyone runs
        with log.open("a") as file:
            file.write(name)
        now[0] += COSTS[name] * 1.01 ** log.stat().st_size

    benchmark.pedantic(work, rounds=20)
"""


@pytest.mark.parametrize("serial", [False, True])
def test_the_sides_take_turns_round_by_round_unless_serial(repository, tmp_path, serial):
    repository.commit({"test_speed.py": SHARED_NOISE, "costs.py": "COSTS = {'a': 1, 'b': 1}"})
    repository.commit({"costs.py": "COSTS = {'b': 1, 'c': 1, 'a': 1}"})
    env = os.environ | {"ROUNDS": str(tmp_path / "rounds")}
    result = repository.gate(*["--serial"] * serial, "--time", "0.1", env=env)
    changes = [abs(check["change"]) for check in json.loads(result.stdout)["checks"]]
    assert len(changes) == 2
    assert min(changes) > 0.15 if serial else max(changes) < 0.0101
    assert len((tmp_path / "rounds").read_text()) == 100


def test_a_crash_in_the_middle_of_a_benchmark_is_that_sides(repository):
    forked = "(os.abort() if os.fork() else time.sleep(600)) or"
    crashing = "import os, time" + SUITE.replace("now.pop() +", forked)
    repository.commit({"test_speed.py": crashing, "costs.py": "COSTS = {'x': 1}"})
    repository.commit({"test_speed.py": SUITE})
    assert "the baseline: pytest failed (Aborted)" in repository.gate().stderr
