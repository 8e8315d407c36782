"""Measures the gate's error rates, beside pytest-benchmark's --benchmark-compare-fail.

Writes gate.json, from which it resumes, and gate.md. With --saved, it measures the rates on saved
files instead, and keeps the rest. See docs/benchmarks.md for the method.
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

import gate_saved
from gate_saved import VERDICTS, Plan, table

from pinfer_tune.measure.device import this_device
from pinfer_tune.system.atomic import atomic_file

HERE = Path(__file__).parent
INCLUDE = shlex.quote(sysconfig.get_path("include"))
BUILD = f"cc -O2 -shared -fPIC -I{INCLUDE} checksum.c -o checksum.so"
SLOWED = {"slow-c": "checksum.c", "slow-python": "words.py"}
PEER_FIELDS = ("min", "median", "mean")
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
    return {"peer": failed}


def measure(root: Path, case: Case, done: int) -> Iterator[Result]:
    with background(this_device().cores * case.bursty):
        for run in range(done, case.runs):
            if run == done or case.candidate != "base":
                peer(root, "base", compare=False)
            yield ours(root, case) | peer(root, case.candidate, compare=True)


def page(results: Result) -> str:
    live, others = [], []
    for name, case in CASES.items():
        if runs := results["cases"].get(name):
            verdicts = Counter(run["verdict"] for run in runs)
            times = [run["elapsed_s"] for run in runs]
            spent = f"{statistics.median(times):.0f} s, {max(times):.0f} s"
            live.append([case.title, len(runs), *(verdicts[v] for v in VERDICTS), spent])
            failed = [sum(field in run["peer"] for run in runs) for field in PEER_FIELDS]
            others.append([case.title, len(runs), verdicts["regression"], *failed])
    peers = [f"`{field}:5%`" for field in PEER_FIELDS]
    parts = [
        "# The gate's error rates",
        "With the gate's default threshold of 5%. The suite is **synthetic**, with two benchmarks. "
        "See [the method](../docs/benchmarks.md#the-gate).",
        "## Live revisions",
        f"On {results['cores']} cores of {results['cpu']}, with the default of 60 s.",
        table(["Candidate", "Runs", *VERDICTS, "Median and longest time"], live),
        f"Runs that reported a regression, beside pytest-benchmark {results['peer']}'s "
        "`--benchmark-compare-fail`.",
        table(["Candidate", "Runs", "Ours, live", *peers], others),
        *(gate_saved.section(results["saved"]) if "saved" in results else ()),
    ]
    return "\n\n".join(parts) + "\n"


def check_machine(about: Result, source: Path) -> None:
    device = this_device()
    if (about["cpu"], about["cores"]) != (device.cpu, device.cores):
        sys.exit(f"{source} is from another machine; remove it, or name another folder")


def write(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def measure_live(results: Result, names: list[str], stored: Path) -> None:
    check_machine(results, stored)
    with TemporaryDirectory() as folder:
        make_repository(Path(folder))
        for name in names:
            runs = results["cases"].setdefault(name, [])
            for result in measure(Path(folder), CASES[name], len(runs)):
                runs.append(result)
                print(name, len(runs), result, flush=True)
                write(stored, json.dumps(results) + "\n")


def measure_saved(runs: Path, wanted: Plan) -> Result:
    """Records only the rounds that the folder lacks, and then judges them all."""
    about = gate_saved.begin(runs, wanted)
    plan = Plan(**about["plan"])
    if missing := gate_saved.missing_rounds(runs, plan):
        check_machine(about, runs)
        with TemporaryDirectory() as folder:
            make_repository(Path(folder))
            for round_ in missing:
                gate_saved.record(Path(folder), runs, plan, round_)
                print(f"round {round_ + 1} of {plan.rounds}", flush=True)
    return about | {"verdicts": gate_saved.judge(runs, plan)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--out", type=Path, default=HERE)
    saved = parser.add_argument_group("saved files")
    saved.add_argument("--saved", type=Path, metavar="FOLDER", help="where the runs are kept")
    saved.add_argument("--unchanged", type=int, default=100, help="trials")
    saved.add_argument("--slowed", type=int, default=20, help="trials")
    saved.add_argument("--step", type=int, default=1, help="with 5, no two trials share a run")
    saved.add_argument("--max-time", type=float, default=0.7, help="seconds for each benchmark")
    options, device = parser.parse_args(), this_device()
    stored = options.out / "gate.json"
    results = {"cpu": device.cpu, "cores": device.cores, "peer": version("pytest-benchmark")}
    results = json.loads(stored.read_text()) if stored.exists() else results | {"cases": {}}
    if options.saved:
        plan = Plan(options.unchanged, options.slowed, options.step, options.max_time)
        results["saved"] = measure_saved(options.saved, plan)
        write(stored, json.dumps(results) + "\n")
    else:
        measure_live(results, options.only, stored)
    write(options.out / "gate.md", page(results))


if __name__ == "__main__":
    main()
