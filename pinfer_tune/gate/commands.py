"""Compares two `cmd:` lines. This must run in a worker process, as `watched` explains."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

from pinfer_tune.gate.live import RunSettings, Wanted, compare_live, one_after_the_other
from pinfer_tune.gate.measurements import Measurement, Run, Timing
from pinfer_tune.gate.result import Findings
from pinfer_tune.measure.reading import Reading
from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.files import validate
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import LOCK_VARIABLE
from pinfer_tune.targets.external.watching import Bounds, Child, watched

_SHOWN_LINES = 30


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool
    reading: Reading

    @classmethod
    def parse(cls, spec: str) -> "Metric":
        match = re.fullmatch(r"\s*(higher|lower):(.+)", spec, re.IGNORECASE | re.DOTALL)
        if not match:
            raise InputError(
                f"--metric {spec!r} must say which way is better, "
                "like higher:tokens_per_s or 'lower:took ([0-9.]+) ms'"
            )
        name = match[2].strip()
        reading = validate(Reading, {"pattern" if "(" in name else "key": name}, "--metric")
        return cls(name, match[1].lower() == "higher", reading)


def report_failure(child: Child, reporter: Reporter) -> RunError:
    """Shows the end of a failed program's output, and returns the error to raise."""
    lines = [line for text in child.outputs() for line in text.splitlines()[-_SHOWN_LINES:]]
    for line in lines if len(lines) > 1 else ():
        reporter.note(f"| {child.masked(line).expandtabs()}")
    return child.failure()


def run_shell(
    name: str,
    line: str,
    environment: dict[str, str],
    timeout_s: float,
    reporter: Reporter,
    metrics: Sequence[Metric] = (),
) -> Run:
    """Runs a line in `sh`. The result has each metric that it printed, or else its wall time."""
    with watched(Launch(("sh", "-c", line), environment), Bounds(timeout_s), name) as child:
        if child.process.wait():
            raise report_failure(child, reporter)
        elapsed_s, outputs = time.perf_counter() - child.started, child.outputs()
    run = {}
    for metric in metrics:
        try:
            value = metric.reading.read(*outputs)
        except RunError as error:
            raise RunError(child.masked(str(error))) from None
        if value <= 0:
            raise RunError(f"{metric.name} is {value:g}, and a ratio needs more than 0")
        run[metric.name] = Measurement(Timing("value", value, metric.higher_is_better))
    return run or {"command": Measurement(Timing("time_s", elapsed_s))}


def compare_commands(
    lines: Sequence[str], metrics: Sequence[Metric], settings: RunSettings
) -> Findings:
    def run(line: str, _: Wanted, timeout_s: float) -> Run:
        # A command may be pinfer-tune itself, which must not wait for the lock that we hold.
        environment = {LOCK_VARIABLE: locks}
        return run_shell("its command", line, environment, timeout_s, settings.reporter, metrics)

    with TemporaryDirectory(prefix="pinfer-tune-gate-") as locks:
        return compare_live(one_after_the_other(*(partial(run, line) for line in lines)), settings)
