"""Renders the report. In each format, a name from outside stays text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import tostring

import jinja2

from pinfer_tune.report import resources, trials
from pinfer_tune.report.advice import Diagnosis, Figure, figures
from pinfer_tune.report.sections import Section, Table
from pinfer_tune.report.wording import (
    comparison_table,
    deploy_command,
    evidence,
    source_sentence,
    verdict,
)
from pinfer_tune.results.tuned import AnyTuned, Tuned
from pinfer_tune.search.driver import Findings
from pinfer_tune.system.progress import printable
from pinfer_tune.system.quoting import markdown_table, markdown_text
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.engine.target import EngineTarget

_CSV_MEASURES = (
    "tokens_per_s", "latency_p99_s", "time_to_first_token_s", "peak_rss_bytes", "hit_rate",
    "read_bytes_per_token", "tokens", "request_latency_s", "total_tokens_per_s",
)  # fmt: skip


@dataclass(frozen=True)
class _Page:
    model: str
    title: str
    figures: Sequence[Figure]
    advice: dict[str, str]  # by heading
    verdict: str
    command: str
    terms: str
    notes: Sequence[str]
    sections: Sequence[Section]


def _config(tuned: AnyTuned, runs: str, on: str = "") -> Section:
    source = f"fresh {runs}{on}" if tuned.search.confirmed else runs
    rows, headers = comparison_table(tuned)
    return Section("The config", f"The figures are from {source}.", Table(headers, rows))


def _page(found: Findings, out: Path) -> _Page:
    tuned, device, advice = found.tuned, found.tuned.device, {}
    sections: list[Section | None]
    if isinstance(tuned, Tuned) and isinstance(found.target, EngineTarget):
        variants, params = found.target.variants, tuned.params
        prepared = variants.prepared_for(params)
        ranking = prepared.fitter().ranking(params.cluster_size)
        if diagnosis := Diagnosis.of(tuned, prepared):
            advice = {
                "The bottleneck": diagnosis.bottleneck,
                "What would help most": diagnosis.change,
            }
        quant = "its own types" if tuned.store.quant == "own" else tuned.store.quant
        terms = (
            f"{tuned.model} at {quant}, in {format_size(tuned.budget.memory_bytes)}, "
            f"on {device.cpu} ({device.cores} cores, {tuned.backend} backend)."
        )
        sections = [
            resources.memory(tuned, variants.prepared.fitter().plan(tuned.default.params)),
            resources.token_time(tuned),
            resources.speed_by_precision(tuned),
            resources.speed_by_memory(found),
            resources.speed_by_quality(found, tuned),
            resources.hot_and_cold(params, ranking),
            _config(
                tuned,
                f"runs of {tuned.measured.tokens} timed tokens",
                ", on text that the search did not use",
            ),
        ]
    else:
        terms = f"{tuned.model} with {tuned.backend}, on {device.cpu} ({device.cores} cores)."
        sections = [_config(tuned, f"runs of {tuned.backend}"), resources.speed_by_memory(found)]
    sections += [trials.knob_effects(found), trials.trial_list(found)]
    notes = [*filter(None, [evidence(tuned), source_sentence(tuned)]), *tuned.notes]
    title = Path(tuned.model).name + (f" ({tuned.label})" if tuned.label else "")
    command = deploy_command(tuned, out, serve=True)
    shown = [section for section in sections if section]
    return _Page(
        tuned.model, title, figures(tuned), advice, verdict(tuned), command, terms, notes, shown
    )


def _html(page: _Page) -> str:
    template = files("pinfer_tune.report").joinpath("page.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": printable, "svg": lambda chart: tostring(chart, "unicode")}
    return environment.from_string(template).render(page=page)


def _markdown(page: _Page) -> Iterator[str]:
    command = printable(page.command)
    yield from (
        f"# {markdown_text(page.title)}",
        f"    {command}",
        f"Tuned: {markdown_text(page.terms)}",
    )
    felt = (f"- {one.name}: {markdown_text(f'{one.value} ({one.terms})')}" for one in page.figures)
    advice = (f"- {heading}: {markdown_text(text)}" for heading, text in page.advice.items())
    yield "\n".join([*felt, *advice])
    yield from map(markdown_text, (page.verdict, *page.notes))
    for section in page.sections:
        yield from (f"## {section.title}", markdown_text(section.text))
        if section.table.rows:
            yield markdown_table(section.table.headers, section.table.rows)


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, tuple):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))


def _csv(found: Findings) -> str:
    tuned, text = found.tuned, io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    headers = ["trial", *tuned.params.model_dump(), "outcome", "over_default", *_CSV_MEASURES]
    writer.writerow([*headers, "detail", "model", "device", "label"])
    for trial in found.trials:
        measures = [getattr(trial.measured, name, None) for name in _CSV_MEASURES]
        knobs = trial.params.model_dump().values()
        row = [trial.number, *knobs, trial.outcome, trial.value, *measures]
        writer.writerow(
            map(_cell, [*row, trial.detail, tuned.model, tuned.device.cpu, tuned.label])
        )
    return text.getvalue()


def render_report(found: Findings, out: Path) -> dict[str, bytes]:
    page = _page(found, out)
    texts = {
        "report.html": _html(page),
        "report.md": "\n\n".join(_markdown(page)) + "\n",
        "trials.csv": "\ufeff" + _csv(found),  # or a spreadsheet guesses at the encoding
    }
    return {name: text.encode() for name, text in texts.items()}
