"""Measures the gate's error rates, beside pytest-benchmark's --benchmark-compare-fail.

Writes gate.json, from which it resumes, and gate.md. See docs/benchmarks.md for the method.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pinfer_tune
from pinfer_tune.files import atomic_file
from pinfer_tune.measure.device import this_device

HERE = Path(__file__).parent
INCLUDE = shlex.quote(sysconfig.get_path("include"))
BUILD = f"cc -O2 -shared -fPIC -I{INCLUDE} checksum.c -o checksum.so"
SLOWED = {"slow-c": "checksum.c", "slow-python": "words.py"}
PEER_FIELDS = ("min", "median", "mean")
VERDICTS = ("regression", "inconclusive", "pass", "improved")
BURST_S, CALM_S = 0.5, 1.0  # means

Result = dict[str, Any]


@dataclass(frozen=True)
class Case:
    title: str
    candidate: str
    runs: int
    bursty: bool = False


CASES = {
    "c": Case("C extension 15% slower", "slow-c", 10),
    "python": Case("Python 15% slower", "slow-python", 10),
    "idle": Case("Itself, idle", "base", 100),
    "bursty": Case("Itself, bursty load", "base", 100, bursty=True),
}


def make_repository(root: Path) -> None:
    """A branch for each candidate, and beside the repository a built copy of each for the peer."""

    def git(*arguments: str) -> None:
        author = ["-c", "user.name=gate", "-c", "user.email=gate@example.com"]
        subprocess.run(["git", *author, *arguments], cwd=repository, check=True)

    repository = shutil.copytree(HERE / "gate_project", root / "repository")
    git("init", "--quiet", "--initial-branch=base")
    git("add", ".")
    git("commit", "--quiet", "--message=Base")
    for branch, name in SLOWED.items():
        git("switch", "--quiet", "--create", branch, "base")
        source = (repository / name).read_text()
        (repository / name).write_text(re.sub(r"(WORK_PERCENT[ =]+)100", r"\g<1>115", source))
        git("commit", "--quiet", "--all", "--message=Do 15% more work")
    for branch in ("base", *SLOWED):
        git("clone", "--quiet", "--branch", branch, ".", str(root / branch))
        subprocess.run(BUILD, shell=True, cwd=root / branch, check=True)


def _bursts(seed: int) -> None:
    """Each such process draws the same times, so that they all work at once."""
    chance, block = random.Random(seed), bytearray(32 << 20)
    moment = time.monotonic()
    while True:
        moment += chance.expovariate(1 / CALM_S)
        time.sleep(max(moment - time.monotonic(), 0))
        moment += chance.expovariate(1 / BURST_S)
        while time.monotonic() < moment:
            bytes(block)


@contextmanager
def background(processes: int) -> Iterator[None]:
    seed = random.getrandbits(32)
    load = [multiprocessing.Process(target=_bursts, args=[seed]) for _ in range(processes)]
    try:
        for process in load:
            process.start()
        yield
    finally:
        for process in load:
            process.kill()
            process.join()


def ours(root: Path, case: Case) -> Result:
    command = [sys.executable, "-P", "-m", "pinfer_tune", "gate", "git:base"]
    command += [f"git:{case.candidate}", "--build", BUILD, "--json"]
    done = subprocess.run(command, cwd=root / "repository", capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    found = json.loads(done.stdout)
    kept = ("verdict", "change", "pairs")
    checks = [{key: check[key] for key in kept} for check in found["checks"]]
    return {"verdict": found["verdict"], "elapsed_s": found["elapsed_s"], "checks": checks}


def peer(root: Path, branch: str, *, compare: bool) -> Result:
    """Runs the suite with pytest-benchmark's defaults, and compares it with the run before."""
    earlier, latest = root / "earlier.json", root / "latest.json"
    command = [sys.executable, "-m", "pytest", "-q", f"--benchmark-json={latest}"]
    if compare:
        latest.replace(earlier)
        command += [f"--benchmark-compare={earlier}"]
        # Given more than once, this option keeps only its last values.
        command += ["--benchmark-compare-fail", *(f"{field}:5%" for field in PEER_FIELDS)]
    environment = os.environ | {"PYTHONSAFEPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, cwd=root / branch, env=environment, capture_output=True)
    failed = sorted(
        set(re.findall(r"Field '(\w+)' has failed", (done.stdout + done.stderr).decode()))
    )
    if bool(done.returncode) != bool(failed):
        sys.exit(done.stdout.decode() + done.stderr.decode())
    return (
        {"peer": failed, "saved": pinfer_tune.compare(earlier, latest).verdict} if compare else {}
    )


def measure(root: Path, case: Case, done: int) -> Iterator[Result]:
    with background(this_device().cores * case.bursty):
        for run in range(done, case.runs):
            if run == done or case.candidate != "base":
                peer(root, "base", compare=False)
            yield ours(root, case) | peer(root, case.candidate, compare=True)


def _table(headers: list[str], rows: list[list[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def page(results: Result) -> str:
    live, others = [], []
    for name, case in CASES.items():
        if runs := results["cases"].get(name):
            verdicts, saved = (Counter(run[key] for run in runs) for key in ("verdict", "saved"))
            times = [run["elapsed_s"] for run in runs]
            spent = f"{statistics.median(times):.0f} s, {max(times):.0f} s"
            live.append([case.title, len(runs), *(verdicts[v] for v in VERDICTS), spent])
            failed = [sum(field in run["peer"] for run in runs) for field in PEER_FIELDS]
            ours_saved = f"{saved['regression']} ({saved['inconclusive']} inconclusive)"
            others.append([case.title, len(runs), verdicts["regression"], *failed, ours_saved])
    peers = [f"`{field}:5%`" for field in PEER_FIELDS]
    parts = [
        "# The gate's error rates",
        f"On {results['cores']} cores of {results['cpu']}, with the gate's defaults: a threshold "
        "of 5%, and 60 s. The suite is **synthetic**, with two benchmarks. "
        "See [the method](../docs/benchmarks.md#the-gate).",
        _table(["Candidate", "Runs", *VERDICTS, "Median and longest time"], live),
        f"Runs that reported a regression, beside pytest-benchmark {results['peer']}'s "
        "`--benchmark-compare-fail`. The last column is our gate on the same two files.",
        _table(["Candidate", "Runs", "Ours, live", *peers, "Ours, saved"], others),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--out", type=Path, default=HERE)
    options, device = parser.parse_args(), this_device()
    stored = options.out / "gate.json"
    results = {"cpu": device.cpu, "cores": device.cores, "peer": version("pytest-benchmark")}
    results = json.loads(stored.read_text()) if stored.exists() else results | {"cases": {}}
    if (results["cpu"], results["cores"]) != (device.cpu, device.cores):
        sys.exit(f"{stored} is from another machine; remove it, or name another --out")
    with TemporaryDirectory() as folder:
        make_repository(Path(folder))
        for name in options.only:
            runs = results["cases"].setdefault(name, [])
            for result in measure(Path(folder), CASES[name], len(runs)):
                runs.append(result)
                print(name, len(runs), result, flush=True)
                with atomic_file(stored) as file:
                    file.write(json.dumps(results).encode() + b"\n")
    with atomic_file(options.out / "gate.md") as file:
        file.write(page(results).encode())


if __name__ == "__main__":
    main()
