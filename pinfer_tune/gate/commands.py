"""`cmd:` operands, and running what the user typed. Only for a worker: see `watched`."""

import re
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

from pinfer_tune.gate.judging import Judged
from pinfer_tune.gate.live import Terms, in_sequence, race
from pinfer_tune.gate.observed import Observed, Run, Timing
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


def in_shell(line: str, environment: Mapping[str, str]) -> Launch:
    return Launch(("sh", "-c", line), dict(environment))


def failure_of(child: Child, reporter: Reporter) -> RunError:
    """Also shows the end of its output."""
    lines = [line for text in child.outputs() for line in text.splitlines()[-_SHOWN_LINES:]]
    for line in lines if len(lines) > 1 else ():
        reporter.note(f"| {child.masked(line).expandtabs()}")
    return child.failure()


def execute(
    name: str, launch: Launch, timeout_s: float, reporter: Reporter, metrics: Sequence[Metric] = ()
) -> tuple[float, list[float]]:
    """Its seconds, and what it printed for each metric."""
    with watched(launch, Bounds(timeout_s), name) as child:
        if child.process.wait():
            raise failure_of(child, reporter)
        elapsed_s, outputs = time.perf_counter() - child.started, child.outputs()
    try:
        return elapsed_s, [metric.reading.read(*outputs) for metric in metrics]
    except RunError as error:
        raise RunError(child.masked(str(error))) from None


def _run(
    launch: Launch,
    metrics: Sequence[Metric],
    reporter: Reporter,
    _: Collection[str] | None,
    timeout_s: float,
) -> Run:
    elapsed_s, values = execute("its command", launch, timeout_s, reporter, metrics)
    found = {}
    for metric, value in zip(metrics, values, strict=True):
        if value <= 0:
            raise RunError(f"{metric.name} is {value:g}, and a ratio needs more than 0")
        found[metric.name] = Observed(Timing("value", value, metric.higher_is_better))
    return found or {"command": Observed(Timing("time_s", elapsed_s))}


def compare_commands(lines: Sequence[str], metrics: Sequence[Metric], terms: Terms) -> Judged:
    with TemporaryDirectory(prefix="pinfer-tune-gate-") as locks:
        # A command may be pinfer-tune itself, which must not wait for the turn that we hold.
        launches = (in_shell(line, {LOCK_VARIABLE: locks}) for line in lines)
        sides = (partial(_run, launch, metrics, terms.reporter) for launch in launches)
        return race(in_sequence(*sides), terms)
