"""Runs the pytest-benchmark suites of two revisions, which take turns of a few milliseconds.

A shared machine can halve its speed and recover within a second, and each core does so on its own.
Turns this short, on one core, see the same speed, and whole runs one after the other do not.
suite_plugin.py is the other end, inside each pytest process.
"""

import json
import os
import random
import select
import signal
import socket
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pinfer_tune.gate.commands import report_failure
from pinfer_tune.gate.live import Wanted, errors_of
from pinfer_tune.gate.measurements import Run
from pinfer_tune.gate.saved_formats import read_pytest_run
from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.watching import Bounds, Child, watched

PLUGIN_MODULE = "_pinfer_tune_gate"  # the name of suite_plugin.py in a revision's environment
# Short runs leave time for many pairs, and it is the pairs that show the noise.
_PYTEST = (
    "-m", "pytest", "-q", "-x", "--assert=plain", "-p", PLUGIN_MODULE,
    "--benchmark-only", "--benchmark-enable", "--benchmark-max-time=0.15",
    "--benchmark-min-rounds=3",
)  # fmt: skip
# If a test calls the gate, pytest-benchmark would inherit this variable and turn itself off.
_HIDDEN_VARIABLES = ("PYTEST_XDIST_WORKER=",)
_TURN_S, _SLOW_TURN_S = 0.004, 60
_ALL_ROUNDS = 0  # for a process that has no other to take turns with


@dataclass(frozen=True)
class Suite:
    """A revision that is built and ready to run."""

    role: str
    root: Path  # the scratch folder that holds its work tree, environment and results
    project: Path
    user_checkout: str
    environment: dict[str, str]
    arguments: Sequence[str]
    checkout_modules: Sequence[str]  # what pip installed from the user's checkout
    skipped: set[str] = field(default_factory=set)  # the benchmarks that gave no result

    @property
    def results_file(self) -> Path:
        return self.root / "results.json"


class _EarlyExitError(Exception):
    """The process that is its argument ended before its last turn."""


class _PytestProcess:
    """A running suite. It is stopped between its turns, so that none of its threads can spin."""

    def __init__(self, suite: Suite, child: Child, channel: socket.socket) -> None:
        self.suite, self.child = suite, child
        self._channel, self._lines = channel, channel.makefile("rb")
        self.benchmarks: list[str] = []
        self.turn_times_s: dict[str, list[float]] = {}  # the median round of each turn

    def receive(self, warn_slow: Callable[[], None]) -> Any:
        """Polls the process too, because a fork of it may hold the channel open after it dies."""
        waited_s = 0
        while not select.select([self._channel], [], [], 1)[0]:
            if self.child.process.poll() is not None:
                raise _EarlyExitError(self)
            if (waited_s := waited_s + 1) == _SLOW_TURN_S:
                warn_slow()
        with suppress(ConnectionError):
            if line := self._lines.readline():
                self.child.process.send_signal(signal.SIGSTOP)
                return json.loads(line)
        raise _EarlyExitError(self)

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")
        self.child.process.send_signal(signal.SIGCONT)

    def read_results(self) -> Run:
        path = self.suite.results_file
        if not path.exists() or not path.stat().st_size:
            return {}
        content = read_json(path)
        if foreign := content.get("foreign_modules"):
            raise InputError(
                f"its suite imported {foreign[0]}, which is not of that revision; "
                "have --build install or compile the project"
            )
        run = read_pytest_run(content, Path("its results"))
        for name, one in run.items():
            turns = tuple(self.turn_times_s.get(name, ()))
            run[name] = replace(one, timing=replace(one.timing, turns=turns))
        return run


@contextmanager
def _start(suite: Suite, wanted: Wanted, timeout_s: float) -> Iterator[_PytestProcess]:
    suite.results_file.unlink(missing_ok=True)
    settings_file, python = suite.root / "settings.json", suite.root / "env" / "bin" / "python"
    outputs = f"--benchmark-json={suite.results_file}", "-o", f"cache_dir={suite.root / 'cache'}"
    launch = Launch(
        (str(python), *_PYTEST, *suite.arguments, *outputs),
        suite.environment | {"PINFER_TUNE_GATE_SETTINGS": str(settings_file)},
    )
    with ExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        settings = {
            "only": None if wanted is None else sorted(wanted),
            "user_checkout": suite.user_checkout,
            "checkout_modules": suite.checkout_modules,
            "channel": theirs.fileno(),
        }
        settings_file.write_text(json.dumps(settings))
        with theirs, chdir(suite.project):
            bounds = Bounds(timeout_s, hidden=_HIDDEN_VARIABLES, descriptors=(theirs.fileno(),))
            child = stack.enter_context(watched(launch, bounds, "pytest"))
        yield _PytestProcess(suite, child, ours)


def _take_turns(processes: Sequence[_PytestProcess], reporter: Reporter) -> None:
    """Runs the benchmarks of one or two processes to their end, in the order of the first."""

    def warn_slow(step: str) -> None:
        if len(processes) > 1:
            reporter.note(
                f"{step} has taken a minute. If it waits for a lock or a port that the other "
                "revision's suite holds, use --serial."
            )

    for process in processes:
        process.benchmarks = process.receive(partial(warn_slow, "Starting pytest"))
    names = list(dict.fromkeys(name for process in processes for name in process.benchmarks))
    for process in processes:
        process.send(names)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    core = random.choice(cores) if cores and len(processes) > 1 else None
    for name in names:
        # Both do the same number of rounds in a turn, so a cold cache costs each the same share.
        running, rounds = [process for process in processes if name in process.benchmarks], 1
        while running:
            is_paired, longest_round_s = len(running) > 1, 0.0
            for process in list(running):
                process.send({"rounds": rounds if is_paired else _ALL_ROUNDS, "core": core})
                turn = process.receive(partial(warn_slow, name))
                if is_paired and len(turn["times"]) == rounds:
                    median_s = statistics.median(turn["times"])
                    process.turn_times_s.setdefault(name, []).append(median_s)
                longest_round_s = max(longest_round_s, turn["round_s"])
                if turn["done"]:
                    running.remove(process)
            if rounds == 1 and longest_round_s:
                rounds = max(round(_TURN_S / longest_round_s), 1)
    for process in processes:
        process.child.process.send_signal(signal.SIGCONT)


def run_together(
    suites: Sequence[Suite], wanted: Wanted, timeout_s: float, reporter: Reporter
) -> dict[str, Run]:
    """Runs one suite, or two that take turns, and returns the runs by role."""
    with ExitStack() as stack:
        processes, exited_early, runs = [], None, {}
        for suite in suites:
            with errors_of(suite.role):
                processes.append(stack.enter_context(_start(suite, wanted, timeout_s)))
        try:
            _take_turns(processes, reporter)
        except _EarlyExitError as error:
            exited_early = error.args[0]
        for process in [exited_early] if exited_early else processes:
            with errors_of(process.suite.role):
                if process.child.process.wait() or exited_early:
                    # Passing a limit ends both, and the watcher of either may have seen it first.
                    breach = next(filter(None, (one.child.breach for one in processes)), None)
                    raise breach or report_failure(process.child, reporter)
                run = runs[process.suite.role] = process.read_results()
                process.suite.skipped.update(process.benchmarks - run.keys())
        return runs
