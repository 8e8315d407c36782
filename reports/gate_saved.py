"""The part of gate.py that measures the gate's error rates on saved files.

It records rounds of three pytest runs: the base, the base again, and a slowed commit.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pinfer_tune
from pinfer_tune.measure.device import this_device
from pinfer_tune.system.atomic import atomic_file

FILES = 5  # a side
VERDICTS = ("regression", "inconclusive", "pass", "improved")
SLOWED_TITLES = {"slow-c": "C extension 15% slower", "slow-python": "Python 15% slower"}


@dataclass(frozen=True)
class Plan:
    unchanged: int  # trials with each number of files
    slowed: int  # trials, which take turns between the slowed commits
    step: int  # rounds from one unchanged trial of five files to the next
    max_time_s: float  # pytest-benchmark's, for each benchmark

    @property
    def rounds(self) -> int:
        return max((self.unchanged - 1) * self.step + FILES, self.slowed * FILES)

    def slowed_branch(self, trial: int) -> str:
        return list(SLOWED_TITLES)[trial % len(SLOWED_TITLES)]

    def runs_of(self, round_: int) -> dict[str, str]:
        """The name of each run of that round, and its branch."""
        runs = {"base": "base", "again": "base"}
        if (trial := round_ // FILES) < self.slowed:
            runs["slowed"] = self.slowed_branch(trial)
        return runs


def _file(folder: Path, name: str, round_: int) -> Path:
    return folder / f"{name}-{round_:04}.json"


def begin(folder: Path, plan: Plan) -> dict[str, Any]:
    """What the folder's runs are of. A folder that was begun keeps its own plan."""
    if not (path := folder / "plan.json").exists():
        device = this_device()
        about = {"cpu": device.cpu, "cores": device.cores, "plan": asdict(plan)}
        with atomic_file(path) as file:
            file.write(json.dumps(about).encode())
    return json.loads(path.read_text())


def missing_rounds(folder: Path, plan: Plan) -> list[int]:
    return [
        round_
        for round_ in range(plan.rounds)
        if not all(_file(folder, name, round_).exists() for name in plan.runs_of(round_))
    ]


def record(root: Path, folder: Path, plan: Plan, round_: int) -> None:
    """`root` has a built copy of each branch."""
    unfinished = folder.absolute() / "unfinished.json"
    command = [sys.executable, "-m", "pytest", "-q", f"--benchmark-json={unfinished}"]
    command += [f"--benchmark-max-time={plan.max_time_s}"]
    environment = os.environ | {"PYTHONSAFEPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
    for name, branch in plan.runs_of(round_).items():
        done = subprocess.run(command, cwd=root / branch, env=environment, capture_output=True)
        if done.returncode:
            sys.exit(done.stdout.decode() + done.stderr.decode())
        unfinished.replace(_file(folder, name, round_))


def judge(folder: Path, plan: Plan) -> dict[str, list[str]]:
    """The verdict of each trial, by case."""

    def verdicts(candidate: str, starts: Sequence[int], files: int) -> Iterator[str]:
        for start in starts:
            rounds = range(start, start + files)
            sides = ([_file(folder, name, r) for r in rounds] for name in ("base", candidate))
            yield pinfer_tune.compare(*sides).verdict

    return {
        "one": [*verdicts("again", range(plan.unchanged), 1)],
        "five": [*verdicts("again", range(0, plan.unchanged * plan.step, plan.step), FILES)],
        "slowed": [*verdicts("slowed", range(0, plan.slowed * FILES, FILES), FILES)],
    }


def table(headers: list[str], rows: list[list[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def section(results: dict[str, Any]) -> list[str]:
    plan, found = Plan(**results["plan"]), results["verdicts"]
    cases = [("Itself", 1, found["one"]), ("Itself", FILES, found["five"])]
    sharing = "No two trials of a row share a run."
    if plan.step < FILES:
        apart = -(-FILES // plan.step)
        cases.append(("Itself, only trials that share no run", FILES, found["five"][::apart]))
        sharing = (
            f"The second row's trials **overlap**: each takes {FILES} consecutive rounds, and "
            f"starts {plan.step} after the last. In each other row, no two trials share a run."
        )
    for branch, title in SLOWED_TITLES.items():
        own = [v for trial, v in enumerate(found["slowed"]) if plan.slowed_branch(trial) == branch]
        cases.append((title, FILES, own))
    rows = [
        [title, files, len(verdicts), *(Counter(verdicts)[verdict] for verdict in VERDICTS)]
        for title, files, verdicts in cases
    ]
    return [
        "## Saved files",
        f"On {results['cores']} idle cores of {results['cpu']}, from {plan.rounds} rounds in which "
        f"the sides took turns. Each file is one pytest process, which times each benchmark for "
        f"{plan.max_time_s:g} s. {sharing} All rows draw their baselines from the same runs.",
        table(["Candidate", "Files a side", "Trials", *VERDICTS], rows),
    ]
