"""The report's sections on the search: each knob's effect, and the trials."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pinfer_tune.engine.knobs import KNOBS, Params
from pinfer_tune.report.charts import Series, plot
from pinfer_tune.report.sections import Metric, Section, Table
from pinfer_tune.report.wording import knob_rows
from pinfer_tune.search.driver import Findings
from pinfer_tune.search.outcomes import Trial
from pinfer_tune.system.units import KIB, MIB, format_figure

_MOST_LEVELS, _BINS = 6, 3
_MOST_ROWS = 300


def _varied(trials: Sequence[Trial[Any]]) -> list[str]:
    rows = [knob_rows(trial.params) for trial in trials]
    names = trials[0].params.model_dump() if trials else ()
    return [name for name in names if len({row.get(name, "-") for row in rows}) > 1]


def _levels(name: str, trials: Sequence[Trial[Any]]) -> dict[str, list[Trial[Any]]]:
    """The trials in which the knob had an effect, by its value or by a range of values."""

    def raw(trial: Trial[Any]) -> Any:
        value = trial.params.model_dump()[name]
        return isinstance(value, str), value  # a runtime's knob may have words beside numbers

    def text(trial: Trial[Any]) -> str:
        return knob_rows(trial.params).get(name, "none" if name == "accelerator" else "-")

    active = sorted((trial for trial in trials if text(trial) != "-"), key=raw)
    levels: dict[str, list[Trial[Any]]] = {}
    many = len(set(map(text, active))) > _MOST_LEVELS
    first = {raw(trial): index for index, trial in reversed(list(enumerate(active)))}
    for trial in active:
        key = str(first[raw(trial)] * _BINS // len(active)) if many else text(trial)
        levels.setdefault(key, []).append(trial)
    return {
        " to ".join(dict.fromkeys([text(some[0]), text(some[-1])])): some
        for some in levels.values()
    }


def knob_effects(found: Findings) -> Section | None:
    trials, rows, charts = [trial for trial in found.trials if trial.value], [], []
    for name in _varied(trials):
        levels = _levels(name, trials)
        if len(levels) < 2:
            continue
        for level, some in levels.items():
            values = [trial.value or 0 for trial in some]
            figures = (f"{value:.2f}" for value in (statistics.median(values), max(values)))
            rows.append([name, level, str(len(some)), *figures])
        raw = {trial.params: trial.params.model_dump()[name] for trial in trials}
        ranged, scale, unit = any(" to " in level for level in levels), 1, ""
        if isinstance(found.tuned.params, Params) and KNOBS[name].unit == "bytes":
            scale, unit = (MIB, "MiB") if max(raw.values()) > MIB else (KIB, "KiB")
        numeric = all(isinstance(value, int | float) for value in raw.values()) and (ranged or unit)
        points = {
            trial.params: (raw[trial.params] / scale if numeric else place, trial.value or 0)
            for place, some in enumerate(levels.values())
            for trial in some
        }
        chosen = [point for params, point in points.items() if params == found.tuned.params]
        series = [Series("trials", "runs", list(points.values())), Series("tuned", "tuned", chosen)]
        label = f"{name}, {unit}" if unit else name
        charts.append(
            plot(series, label, "x the default", () if numeric else list(levels), small=True)
        )
    text = (
        "Each point is one noisy run, over the default's at that moment; the large one was chosen. "
        "The knobs vary together, so this shows where good configs lie, and proves no cause."
    )
    table = Table(["knob", "value", "trials", "median, x the default", "best"], rows)
    return Section("Each knob's effect", text, table, charts, wide=True) if rows else None


def _summary(found: Findings, metric: Metric) -> Iterator[str]:
    counts = Counter(trial.outcome.replace("_", " ") for trial in found.trials)
    yield f"Outcomes: {', '.join(f'{n} {outcome}' for outcome, n in counts.items()) or 'none yet'}."
    if len(found.default_rates) > 1:
        figures = [metric.of_rate(rate) for rate in found.default_rates]
        yield (
            f"In {len(figures)} control runs, the default's figure ({metric.name}) went from "
            f"{format_figure(min(figures))} at the lowest to "
            f"{format_figure(max(figures))} at the highest."
        )
    if found.screening:
        yield found.screening.sentence
    if len(found.trials) > _MOST_ROWS:
        yield f"These are the best {_MOST_ROWS}; trials.csv has all."


def trial_list(found: Findings) -> Section:
    metric, knobs, rows = Metric.of(found.tuned), _varied(found.trials), []
    for trial in sorted(found.trials, key=lambda trial: -(trial.value or 0))[:_MOST_ROWS]:
        cells, outcome = knob_rows(trial.params), trial.outcome.replace("_", " ")
        run = trial.measured
        rows.append(
            [
                str(trial.number),
                f"{outcome}: {trial.detail}" if trial.detail else outcome,
                f"{trial.value:.2f}" if trial.value else "-",
                format_figure(metric.of_run(run)) if run and metric.is_in(run) else "-",
                *(cells.get(name, "-") for name in knobs),
            ]
        )
    headers = ["trial", "outcome", "x the default", metric.name]
    headers += (name.replace("_", " ") for name in knobs)  # so that they wrap
    return Section("The trials", " ".join(_summary(found, metric)), Table(headers, rows), wide=True)
