"""Tells what the two operands are, and compares them in the way that suits their kind."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pinfer_tune import worker
from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json_value, user_path
from pinfer_tune.gate.commands import Metric, compare_commands
from pinfer_tune.gate.configs import Config, compare_configs
from pinfer_tune.gate.judging import Judged
from pinfer_tune.gate.live import Terms
from pinfer_tune.gate.result import Comparison, overall
from pinfer_tune.gate.revisions import compare_revisions
from pinfer_tune.gate.saved import DEFAULT_DRIFT, Saved, compare_saved, parse_saved
from pinfer_tune.measure.turns import Turns
from pinfer_tune.tuning.tuned import FILE_NAME, find_any_tuned


@dataclass(frozen=True)
class _Revision:
    ref: str


@dataclass(frozen=True)
class _Command:
    line: str


_Operand = _Revision | _Command | Config | Saved
_KINDS = {
    _Revision: "a git revision",
    _Command: "a command",
    Config: "a tuned config",
    Saved: "a saved result",
}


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
            "--build": self.build is not None and _Revision,
            "--suite": self.suite is not None and _Revision,
            "--serial": self.serial and _Revision,
            "--metric": bool(self.metrics) and _Command,
            "--drift": self.drift is not None and Saved,
        }
        return [flag for flag, needs in given.items() if needs and needs is not kind]


def _content(path: Path) -> object:
    try:
        return read_json_value(path)
    except InputError as error:
        if "Extra data" not in str(error):
            raise
        raise InputError(
            f"{error}; save one result in it, and for llama-bench use -o json"
        ) from error


def _operand(text: str) -> _Operand:
    prefix, colon, rest = text.partition(":")
    if colon and prefix.lower() in ("git", "cmd"):
        if not rest.strip():
            raise InputError(f"{text!r} has nothing after its colon")
        return _Revision(rest.strip()) if prefix.lower() == "git" else _Command(rest)
    path = user_path(text)
    if not (text and os.path.exists(path)):  # noqa: PTH110 (Path's raises for long names)
        raise InputError(
            f"{text!r} is no file or folder; write a revision as git:REF, and a command as cmd:LINE"
        )
    if not path.is_dir():
        content = _content(path)
        if not (isinstance(content, dict) and {"speedup", "search"} & content.keys()):
            return parse_saved(content, path)
    if not (found := find_any_tuned(str(path))):
        raise InputError(f"{path} is no {FILE_NAME}, and no folder that holds one")
    return Config(str(path), found[0])


def _arguments(suite: str | None) -> list[str]:
    try:
        return shlex.split(suite or "")
    except ValueError as error:
        raise InputError(f"--suite {suite!r} cannot be split into arguments: {error}") from error


def _judge(baseline: _Operand, candidate: _Operand, options: Options, terms: Terms) -> Judged:
    match baseline, candidate:
        case Saved() as first, Saved() as second:
            drift = DEFAULT_DRIFT if options.drift is None else options.drift
            return compare_saved(first, second, terms.thresholds, drift)
        case Config() as one, Config() as other:
            job = partial(compare_configs, one, other, terms)
        case _Command(before), _Command(after):
            metrics = [Metric.parse(spec) for spec in options.metrics]
            job = partial(worker.call, partial(compare_commands, (before, after), metrics, terms))
        case _Revision(before), _Revision(after):
            suite = (before, after), options.build, _arguments(options.suite), options.serial
            job = partial(worker.call, partial(compare_revisions, *suite, terms))
        case _:
            kinds = _KINDS[type(baseline)], _KINDS[type(candidate)]
            raise InputError(f"the baseline is {kinds[0]} and the candidate {kinds[1]}")
    with Turns(terms.reporter.note).take():
        return job()


def compare(baseline: str, candidate: str, options: Options, terms: Terms) -> Comparison:
    if not 0 < terms.time_s < math.inf:
        raise InputError(f"the time must be more than 0, not {terms.time_s:g}")
    if not 0 <= (options.drift or 0) < math.inf:
        raise InputError(f"the drift must be 0 or more, not {options.drift:.1%}")
    operands = _operand(baseline), _operand(candidate)
    found, kind = _judge(*operands, options, terms), type(operands[0])
    idle = [f"{flag} has no effect on {_KINDS[kind]}." for flag in options.idle(kind)]
    return Comparison(
        verdict=overall(found.checks),
        baseline=baseline,
        candidate=candidate,
        checks=found.checks,
        notes=[*idle, *found.notes],
        elapsed_s=found.elapsed_s,
    )
