"""The pytest plugin that the gate copies into a revision's environment.

It imports nothing of ours, since that revision may be of pinfer-tune itself. It runs benchmark
rounds only when suite_runner.py gives it a turn.
"""

import importlib
import json
import os
import socket
import sys
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any

import pytest


@cache
def _settings() -> Any:
    return json.loads(Path(os.environ["PINFER_TUNE_GATE_SETTINGS"]).read_text())


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    """Benchmarks run one at a time, whatever the project asks of pytest-xdist."""
    if hasattr(config.option, "numprocesses"):
        config.option.numprocesses, config.option.dist = 0, "no"
    config.option.pinfer_timings_only = _settings()["only"] is not None
    status = yield
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status


class _Turns:
    def __init__(self) -> None:
        self._channel = socket.socket(fileno=_settings()["channel"])
        self._channel.set_inheritable(False)
        self._lines, self._rounds = self._channel.makefile("rb"), 0
        self._times: list[float] = []  # the seconds per call in each round of this turn
        self._round_s = 0.0

    def _send(self, message: object) -> None:
        self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _await_turn(self) -> None:
        turn = json.loads(self._lines.readline())
        self._rounds, self._times = turn["rounds"], []
        # Move to that core without staying pinned, which a benchmark's threads would inherit.
        if turn["core"] is not None and turn["core"] in (cores := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, {turn["core"]})
            os.sched_setaffinity(0, cores)

    def _end_turn(self, *, done: bool) -> None:
        times = self._times if self._rounds else []
        self._send({"times": times, "round_s": self._round_s, "done": done})

    def after_round(self, round_s: float, calls: int) -> None:
        self._times.append(round_s / calls)
        self._round_s = round_s
        if len(self._times) == self._rounds:
            self._end_turn(done=False)
            self._await_turn()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, None, None]:
        yield
        only = _settings()["only"]
        found = {
            item.nodeid: item
            for item in items
            if "benchmark" in getattr(item, "fixturenames", ())
            and (only is None or item.nodeid in only)
        }
        self._send(list(found))
        items[:] = [found[name] for name in json.loads(self._lines.readline()) if name in found]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._await_turn()
        result = yield
        self._end_turn(done=True)
        return result

    def pytest_unconfigure(self) -> None:
        self._lines.close()
        self._channel.close()


def pytest_configure(config: pytest.Config) -> None:
    """pytest-benchmark has no hook between rounds, so this wraps the method that records one."""
    metadata = importlib.import_module("pytest_benchmark.stats").Metadata
    turns, record = _Turns(), metadata.update

    def update(stats: Any, duration: float) -> None:
        record(stats, duration)
        turns.after_round(duration, stats.iterations)

    metadata.update = update
    config.pluginmanager.register(turns)


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_machine_info() -> dict[str, object]:
    """pytest-benchmark's own takes a second."""
    return {}


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_commit_info() -> dict[str, object]:
    return {}


def _foreign_modules(project: Path) -> list[str]:
    """The project's modules that were imported from outside this revision's work tree."""
    places = [place for place in (project, project / "src") if place.is_dir()]
    sources = [path for place in places for path in (*place.glob("*.py"), *place.glob("*/*.py"))]
    names = {path.stem for path in sources if path.parent in places}
    names |= {path.parent.name for path in sources if path.stem == "__init__"}
    names |= set(_settings()["checkout_modules"])
    names -= {*sys.stdlib_module_names, "__main__"}
    scratch = f"{Path(sys.prefix).parent}{os.sep}"
    checkout, found = f"{_settings()['user_checkout']}{os.sep}", []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and not file.startswith(scratch):  # noqa: PTH117
            installed = "-packages" in file or file.startswith(sys.base_prefix + os.sep)
            if name.partition(".")[0] in names or (file.startswith(checkout) and not installed):
                found.append(file)
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_generate_json(config: pytest.Config, benchmarks: list[Any]) -> object:
    """Leaves out the samples, which can run to megabytes."""
    return {
        "benchmarks": [one.as_dict(include_data=False) for one in benchmarks if one],
        "foreign_modules": _foreign_modules(config.invocation_params.dir),
    }
