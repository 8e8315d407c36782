"""The gate's entry point: reads the two operands, and compares them as suits their kind.

configs.py, commands.py and revisions.py run their operands through live.py, unless two engines can
take turns in turn_taking.py. saved.py compares earlier runs. All get their verdicts from checks.py.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pinfer_tune.gate.commands import Metric, compare_commands
from pinfer_tune.gate.configs import Config, compare_configs
from pinfer_tune.gate.live import RunSettings
from pinfer_tune.gate.operands import KINDS, Command, Operand, Revision, describe, parse_operand
from pinfer_tune.gate.result import Comparison, Findings, worst_verdict
from pinfer_tune.gate.revisions import compare_revisions
from pinfer_tune.gate.saved import compare_saved
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.passwords import masked_command
from pinfer_tune.system.turns import Turns


@dataclass(frozen=True)
class Options:
    """Each option is for one kind of operand. Other kinds ignore it, with a note."""

    build: str | None = None
    suite: str | None = None
    serial: bool = False
    metrics: Sequence[str] = ()
    drift: float | None = None

    def ignored_flags(self, kind: type) -> list[str]:
        flags = [
            ("--build", Revision, self.build is not None),
            ("--suite", Revision, self.suite is not None),
            ("--serial", Revision, self.serial),
            ("--metric", Command, bool(self.metrics)),
            ("--drift", list, self.drift is not None),
        ]
        return [flag for flag, its_kind, is_given in flags if is_given and its_kind is not kind]


def _pytest_arguments(suite: str | None) -> list[str]:
    try:
        return shlex.split(suite or "")
    except ValueError as error:
        typed = masked_command(suite or "")
        raise InputError(f"--suite {typed!r} cannot be split into arguments: {error}") from error


def _dispatch(
    baseline: Operand, candidate: Operand, options: Options, settings: RunSettings
) -> Findings:
    match baseline, candidate:
        case list(first), list(second):
            return compare_saved(first, second, settings.thresholds, options.drift)
        case Config() as one, Config() as other:
            job = partial(compare_configs, one, other, settings)
        case Command(before), Command(after):
            metrics = [Metric.parse(spec) for spec in options.metrics]
            job = partial(
                worker.call, partial(compare_commands, (before, after), metrics, settings)
            )
        case Revision(before), Revision(after):
            suite = (before, after), options.build, _pytest_arguments(options.suite), options.serial
            job = partial(worker.call, partial(compare_revisions, *suite, settings))
        case _:
            kinds = KINDS[type(baseline)], KINDS[type(candidate)]
            raise InputError(f"the baseline is {kinds[0]} and the candidate {kinds[1]}")
    with Turns(settings.reporter.note).take():
        return job()


def compare(
    baseline: Sequence[str], candidate: Sequence[str], options: Options, settings: RunSettings
) -> Comparison:
    """Each side is the list of arguments that the user gave for it."""
    if not 0 < settings.time_s < math.inf:
        raise InputError(f"the time must be more than 0, not {settings.time_s:g}")
    if not 0 <= (options.drift or 0) < math.inf:
        raise InputError(f"the drift must be 0 or more, not {options.drift:.1%}")
    operands = parse_operand(baseline), parse_operand(candidate)
    found, kind = _dispatch(*operands, options, settings), type(operands[0])
    ignored = [f"{flag} has no effect on {KINDS[kind]}." for flag in options.ignored_flags(kind)]
    return Comparison(
        verdict=worst_verdict(found.checks),
        baseline=describe(baseline),
        candidate=describe(candidate),
        checks=found.checks,
        notes=[*ignored, *found.notes],
        elapsed_s=found.elapsed_s,
    )
