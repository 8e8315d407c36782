"""`pinfer-tune gate`"""

import os
from pathlib import Path

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import DURATION, PATH, config_option, json_option
from pinfer_tune.gate.thresholds import (
    DEFAULT_TIME_S,
    Thresholds,
    parse_percentage,
    parse_thresholds,
)
from pinfer_tune.results.out_folder import check_writable
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

_EXIT_CODES = {"regression": 1, "incomparable": 2}
_STRICT_INCONCLUSIVE_EXIT_CODE = 3


def _check_output(path: Path) -> None:
    """Fails before the runs if the file could not be written after them."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if path.parent.is_file():
        raise InputError(f"cannot write {path}: {path.parent} is a file")
    check_writable(path.parent)


def _write(path: Path, content: bytes) -> None:
    """Replaces the file, unless it is GitHub's step summary, which is appended to."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and path.is_file() and path.resolve() == Path(summary).resolve():
        content = b"\n".join(filter(None, [path.read_bytes(), content]))
    with atomic_file(path.resolve()) as file:
        file.write(content)


@click.command()
@click.argument("baseline")
@click.argument("candidate")
@click.argument("more", nargs=-1, metavar="")  # where the shell has expanded two patterns
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    metavar="[NAME=]N%",
    help="The slowdown to allow: for all, or for a benchmark or a metric. NAME=off leaves that "
    "out. Repeats.  [default: 5%]",
)
@click.option(
    "--time",
    "time_s",
    type=DURATION,
    default=DEFAULT_TIME_S,
    help=f"The most to spend on timed runs.  [default: {DEFAULT_TIME_S}s]",
)
@click.option("--strict", is_flag=True, help="Exit with 3 if the answer is inconclusive.")
@click.option("--counters-only", is_flag=True, help="Gate counters and budgets, and no timings.")
@click.option(
    "--build",
    metavar="CMD",
    help="git: builds each revision, untimed.  [default: pip install --editable .]",
)
@click.option("--suite", metavar="ARGS", help="git: arguments for pytest, such as a folder.")
@click.option(
    "--serial", is_flag=True, help="git: never have both suites open at once. This is noisier."
)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="SPEC",
    help="cmd: higher: or lower:, then a JSON key or a pattern to read from the output. Repeats.  "
    "[default: wall time]",
)
@click.option(
    "--drift",
    metavar="N%",
    help="Saved results: how far the machine's speed may have moved between the two sides.  "
    "[default: 0 if their runs took turns, and otherwise 4%]",
)
@click.option("--junit", type=PATH, metavar="FILE", help="Also write JUnit XML.")
@click.option("--markdown", type=PATH, metavar="FILE", help="Also write Markdown.")
@config_option
@json_option
def gate(
    baseline: str,
    candidate: str,
    more: tuple[str, ...],
    thresholds: tuple[str, ...],
    time_s: float,
    strict: bool,
    counters_only: bool,
    build: str | None,
    suite: str | None,
    serial: bool,
    metrics: tuple[str, ...],
    drift: str | None,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
) -> None:
    """Fail if a candidate is slower or worse than a baseline.

    Both are tuned configs, git:REF revisions with a pytest-benchmark suite, cmd:LINE commands, or
    results saved by `bench --json`, pytest-benchmark or llama-bench. Saved timings need several
    runs a side: name a folder, or a pattern such as 'before-*.json'.

    Exits with 1 for a regression, and with 2 if the two cannot be compared.
    """
    from pinfer_tune.gate import formatting  # imported late, to keep other commands small
    from pinfer_tune.gate.comparing import Options, compare
    from pinfer_tune.gate.live import RunSettings
    from pinfer_tune.gate.operands import split_sides

    limits = Thresholds(*parse_thresholds(thresholds), timings=not counters_only)
    options = Options(
        build, suite, serial, metrics, None if drift is None else parse_percentage(drift)
    )
    for path in filter(None, (junit, markdown)):
        _check_output(path)
    reporter = Reporter(enabled=True)
    sides = split_sides([baseline, candidate, *more])
    found = compare(*sides, options, RunSettings(limits, time_s, reporter))

    if as_json:
        output.print_json(found.model_dump())
    else:
        if found.checks:
            output.print_table(map(formatting.row, found.checks), formatting.HEADERS)
            click.echo()
        for line in (*formatting.remarks(found), formatting.headline(found)):
            output.print_line(line)
    if junit:
        _write(junit, formatting.junit(found, strict=strict))
    if markdown:
        _write(markdown, formatting.markdown(found).encode())
    code = _EXIT_CODES.get(found.verdict, 0)
    if found.verdict == "inconclusive" and strict:
        code = _STRICT_INCONCLUSIVE_EXIT_CODE
    elif found.verdict == "inconclusive":
        reporter.note("Warning: the gate is inconclusive, which only --strict makes a failure.")
    click.get_current_context().exit(code)
