"""Compares two operands in the way that suits their kind."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pinfer_tune.gate.commands import Metric, compare_commands
from pinfer_tune.gate.configs import Config, compare_configs
from pinfer_tune.gate.judging import Judged
from pinfer_tune.gate.live import Terms
from pinfer_tune.gate.operands import KINDS, Command, Operand, Revision, SavedRuns, operand, shown
from pinfer_tune.gate.result import Comparison, overall
from pinfer_tune.gate.revisions import compare_revisions
from pinfer_tune.gate.unpaired import compare_saved
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.passwords import masked_command
from pinfer_tune.system.turns import Turns


@dataclass(frozen=True)
class Options:
    """Each is for one kind of operand. Others ignore it, with a warning."""

    build: str | None = None
    suite: str | None = None
    serial: bool = False
    metrics: Sequence[str] = ()
    drift: float | None = None

    def idle(self, kind: type) -> list[str]:
        given = {
            "--build": self.build is not None and Revision,
            "--suite": self.suite is not None and Revision,
            "--serial": self.serial and Revision,
            "--metric": bool(self.metrics) and Command,
            "--drift": self.drift is not None and SavedRuns,
        }
        return [flag for flag, needs in given.items() if needs and needs is not kind]


def _arguments(suite: str | None) -> list[str]:
    try:
        return shlex.split(suite or "")
    except ValueError as error:
        typed = masked_command(suite or "")
        raise InputError(f"--suite {typed!r} cannot be split into arguments: {error}") from error


def _judge(baseline: Operand, candidate: Operand, options: Options, terms: Terms) -> Judged:
    match baseline, candidate:
        case SavedRuns(first), SavedRuns(second):
            return compare_saved(first, second, terms.thresholds, options.drift)
        case Config() as one, Config() as other:
            job = partial(compare_configs, one, other, terms)
        case Command(before), Command(after):
            metrics = [Metric.parse(spec) for spec in options.metrics]
            job = partial(worker.call, partial(compare_commands, (before, after), metrics, terms))
        case Revision(before), Revision(after):
            suite = (before, after), options.build, _arguments(options.suite), options.serial
            job = partial(worker.call, partial(compare_revisions, *suite, terms))
        case _:
            kinds = KINDS[type(baseline)], KINDS[type(candidate)]
            raise InputError(f"the baseline is {kinds[0]} and the candidate {kinds[1]}")
    with Turns(terms.reporter.note).take():
        return job()


def compare(
    baseline: Sequence[str], candidate: Sequence[str], options: Options, terms: Terms
) -> Comparison:
    """Each side is a list of what the user named for it."""
    if not 0 < terms.time_s < math.inf:
        raise InputError(f"the time must be more than 0, not {terms.time_s:g}")
    if not 0 <= (options.drift or 0) < math.inf:
        raise InputError(f"the drift must be 0 or more, not {options.drift:.1%}")
    operands = operand(baseline), operand(candidate)
    found, kind = _judge(*operands, options, terms), type(operands[0])
    idle = [f"{flag} has no effect on {KINDS[kind]}." for flag in options.idle(kind)]
    return Comparison(
        verdict=overall(found.checks),
        baseline=shown(baseline),
        candidate=shown(candidate),
        checks=found.checks,
        notes=[*idle, *found.notes],
        elapsed_s=found.elapsed_s,
    )
