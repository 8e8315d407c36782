"""Formats a comparison as table rows, as Markdown and as JUnit XML."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pinfer_tune.gate.result import Check, Comparison, Verdict
from pinfer_tune.system.progress import printable
from pinfer_tune.system.quoting import markdown_table, markdown_text
from pinfer_tune.system.units import format_size

HEADERS = ("benchmark", "metric", "baseline", "candidate", "worse by", "limit", "verdict")
_MAX_MARKDOWN_ROWS = 200  # a pull request's comment holds 65,536 characters
_WORST_FIRST = get_args(Verdict)[::-1]


def _format_value(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    if "bytes" in metric and value >= 0:
        return format_size(value)
    if metric.endswith("hit_rate"):
        return f"{value:.2%}"
    if metric == "time_s":
        units = (("s", 1), ("ms", 1e-3), ("us", 1e-6))
        name, unit = next((one for one in units if value >= one[1]), ("ns", 1e-9))
        return f"{value / unit:.4g} {name}"
    return f"{value:.4g}" if value < 1e4 else f"{value:.0f}"


def _format_change(check: Check) -> str:
    if check.change is None:
        return "-"
    if check.kind == "counter":  # even the smallest change fails, so it must be visible
        percent = f"{check.change:+.0%}" if check.change >= 1 else f"{check.change * 100:+.3g}%"
        return percent if check.change else "0"
    interval = f" ({check.low:+.1%} to {check.high:+.1%})" if check.low is not None else ""
    return f"{check.change:+.1%}{interval}"


def _format_limit(check: Check) -> str:
    if check.threshold is None:
        return "-"
    if check.budget is not None:
        return _format_value(check.metric, check.budget * (1 + check.threshold))
    if check.kind == "counter" and not check.threshold:
        return "exact"
    return f"{check.threshold * 100:g}%"


def row(check: Check) -> list[str]:
    values = [_format_value(check.metric, value) for value in (check.baseline, check.candidate)]
    metric = "time" if check.metric == "time_s" else check.metric
    return [
        check.benchmark,
        metric,
        *values,
        _format_change(check),
        _format_limit(check),
        check.verdict,
    ]


def headline(comparison: Comparison) -> str:
    counts = Counter(check.verdict for check in comparison.checks)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _WORST_FIRST if counts[verdict])
    return f"Verdict: {comparison.verdict} ({tally or 'no checks'})"


def remarks(comparison: Comparison) -> Iterator[str]:
    """Each distinct reason, with the checks that it applies to, and then the notes."""
    checks_by_reason: dict[str, list[Check]] = {}
    for check in comparison.checks:
        if check.reason:
            checks_by_reason.setdefault(check.reason, []).append(check)
    for reason, (first, *others) in checks_by_reason.items():
        more = f", and {len(others)} more" if others else ""
        yield f"{first.benchmark}, {first.metric}{more}: {reason}."
    yield from comparison.notes


def markdown(comparison: Comparison) -> str:
    checks = sorted(comparison.checks, key=lambda check: _WORST_FIRST.index(check.verdict))
    lines = [f"Baseline: {comparison.baseline}", f"Candidate: {comparison.candidate}"]
    if len(checks) > _MAX_MARKDOWN_ROWS:
        lines.append(f"{len(checks) - _MAX_MARKDOWN_ROWS} more checks are left out.")
    lines += remarks(comparison)
    parts = [
        f"### {headline(comparison)}",
        markdown_table(HEADERS, map(row, checks[:_MAX_MARKDOWN_ROWS])) if checks else "",
        "\n".join(f"- {markdown_text(line)}" for line in lines),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def junit(comparison: Comparison, *, strict: bool) -> bytes:
    """One test case for each check. An inconclusive one is skipped, or fails if `strict`."""
    tags = {"regression": "failure", "incomparable": "error"}
    tags["inconclusive"] = "failure" if strict else "skipped"
    nothing = Check(benchmark="gate", metric="checks", kind="timing", verdict="incomparable")
    checks, root = comparison.checks or [nothing], Element("testsuites")
    counts = Counter(tags.get(check.verdict) for check in checks)
    totals = {"tests": len(checks), "failures": counts["failure"], "errors": counts["error"]}
    totals["skipped"] = counts["skipped"]
    attributes = {"name": "pinfer-tune gate", "time": f"{comparison.elapsed_s:.3f}"}
    suite = SubElement(root, "testsuite", attributes | {k: str(n) for k, n in totals.items()})
    for check in checks:
        names = {"classname": printable(check.benchmark), "name": printable(check.metric)}
        case = SubElement(suite, "testcase", names)
        cells = zip(HEADERS[2:-1], row(check)[2:-1], strict=True)
        figures = [f"{header} {cell}" for header, cell in cells if cell != "-"]
        text = printable(", ".join(filter(None, [check.verdict, *figures, check.reason])))
        if tag := tags.get(check.verdict):
            SubElement(case, tag, message=text)
        SubElement(case, "system-out").text = text
    SubElement(suite, "system-out").text = "\n".join(map(printable, comparison.notes))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"
