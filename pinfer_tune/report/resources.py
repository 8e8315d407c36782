"""The report's sections on what the configs spend: memory, time and quality."""

from xml.etree.ElementTree import Element

import numpy as np

from pinfer_tune.engine.clusters import Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.measure.speed import Measured, Speed
from pinfer_tune.report.charts import Kind, Series, bars, plot
from pinfer_tune.report.sections import Metric, Section, Table
from pinfer_tune.report.wording import best_at_hand, is_default, memory_parts
from pinfer_tune.results.tuned import Tuned
from pinfer_tune.search.driver import Findings
from pinfer_tune.system.units import MIB, format_figure, format_size

_CURVE_POINTS = 120
_SHARES = (1, 5, 10, 20, 50)
_LEAST_MEMORY_RANGE = 1.1  # the largest peak over the smallest, for a chart against memory
_OUTCOMES = {
    "chosen": "chosen",
    "slower": "no better",
    "over_budget": "loses too much",
    "does_not_fit": "does not fit the memory",
}


def _stacked(
    tuned: Tuned, default: dict[str, float], best: dict[str, float], unit: str, heading: str
) -> tuple[Table, list[Element]]:
    """Parts that are empty on both sides are left out."""
    sides = {"default": default} if is_default(tuned) else {"default": default, "tuned": best}
    names = [name for name in best if any(side[name] for side in sides.values())]
    sides = {role: {name: side[name] for name in names} for role, side in sides.items()}
    rows = [[name, *(f"{side[name]:.1f}" for side in sides.values())] for name in names]
    return Table([heading, *sides], rows), [bars(sides, unit)]


def memory(tuned: Tuned, default_plan: MemoryPlan) -> Section:
    plans = [memory_parts(plan) for plan in (default_plan, tuned.memory)]
    default, best = (
        {name: plan.get(name, 0) / MIB for name in plans[0] | plans[1]} for plan in plans
    )
    text = (
        f"The plan, for a budget of {format_size(tuned.budget.memory_bytes)}. "
        f"The process peaked at {format_size(tuned.measured.peak_rss_bytes)}."
    )
    return Section("Where memory goes", text, *_stacked(tuned, default, best, "MiB", "MiB"))


def _time_shares(measured: Measured) -> list[dict[str, float]]:
    """Each way in which the run's time can be divided, from the coarsest to the finest.

    A short trial has only the first. It is the result of a search that was interrupted.
    """
    ways = [{"the whole token": 1.0}]
    if split := measured.time_split:
        waiting = {"waiting for storage": split.storage_wait}
        ways.append({"computing, with overhead": 1 - split.storage_wait, **waiting})
        if split.compute is not None:
            overhead = max(split.overhead or 0, 0)
            ways.append({"computing": split.compute, **waiting, "overhead": overhead})
    return ways


def token_time(tuned: Tuned) -> Section:
    runs = tuned.default, tuned.measured
    *_, finest_of_both = zip(*map(_time_shares, runs), strict=False)
    default, best = (
        {name: share * 1000 / run.tokens_per_s for name, share in shares.items()}
        for run, shares in zip(runs, finest_of_both, strict=True)
    )
    reads = f"It reads {format_size(tuned.measured.read_bytes_per_token)} a token"
    if not is_default(tuned):
        reads += f", and the default {format_size(tuned.default.read_bytes_per_token)}"
    text = f"{reads}. Overhead is the cache's bookkeeping, starting reads, and Python."
    heading = f"ms ({tuned.label})" if tuned.label else "ms"
    return Section(
        "Where a token's time goes", text, *_stacked(tuned, default, best, "ms", heading)
    )


def speed_by_memory(found: Findings) -> Section | None:
    metric, tuned = Metric.of(found.tuned), found.tuned

    def point(measured: Speed) -> tuple[float, float]:
        return measured.peak_rss_bytes / MIB, metric.of_run(measured)

    series = [
        Series("trials", "runs", [point(run) for _, run in found.runs if metric.is_in(run)]),
        Series("default", "default", [point(tuned.default)]),
        Series("tuned", "tuned", [] if is_default(tuned) else [point(tuned.measured)]),
    ]
    sizes = [size for one in series for size, _ in one.points]
    if max(sizes) <= _LEAST_MEMORY_RANGE * min(sizes):
        return None
    rows = [[f"{x:.0f}", format_figure(y), one.name] for one in series[1:] for x, y in one.points]
    text = "The points are measured."
    table = Table(["MiB", metric.name, "source"], sorted(rows, key=lambda row: int(row[0])))
    return Section("Speed against memory", text, table, [plot(series, "memory, MiB", metric.name)])


def precision_rows(tuned: Tuned) -> Table:
    metric = Metric.of(tuned)
    rows = [
        [
            one.quant,
            f"{one.source_kl or 0:.2g}",
            format_figure(metric.of_run(one.measured)) if one.measured else "-",
            str(one.runs),
            _OUTCOMES[one.outcome],
        ]
        for one in tuned.precisions
    ]
    return Table(["precision", "KL divergence", metric.name, "runs", "outcome"], rows)


def speed_by_precision(tuned: Tuned) -> Section | None:
    if len(tuned.precisions) < 2:
        return None
    metric, timed = Metric.of(tuned), [(c, c.measured) for c in tuned.precisions if c.measured]

    def series(name: str, kind: Kind, outcome: str) -> Series:
        own = [(one, run) for one, run in timed if one.outcome == outcome]
        points = [(one.source_kl or 0, metric.of_run(run)) for one, run in own]
        return Series(name, kind, points, [one.quant for one, _ in own])

    every = [
        series("chosen", "tuned", "chosen"),
        series("within the budget", "runs", "slower"),
        series("over it", "default", "over_budget"),
    ]
    text = (
        f"Each precision in its default config, and its loss against {best_at_hand(tuned)}. "
        f"The budget for that is {tuned.budget.max_source_kl:g}."
    )
    chart = plot(every, "KL divergence", metric.name)
    return Section("Speed against precision", text, precision_rows(tuned), [chart])


def speed_by_quality(found: Findings, tuned: Tuned) -> Section | None:
    if not any(trial.params.lossy for trial, _ in found.runs):
        return None
    metric, kinds = Metric.of(tuned), dict[str, list[tuple[float, float]]]()
    for trial, measured in found.runs:
        params = trial.params
        skipped = params.selector if any(params.sparsity) else f"{params.kv_type} KV cache"
        kind = "routing slack" if any(params.routing_slack) else skipped
        if trial.deviation is not None and trial.outcome == "ok" and metric.is_in(measured):
            point = 100 * trial.deviation, metric.of_run(measured)
            kinds.setdefault(kind if params.lossy else "lossless", []).append(point)
    rows = [
        [kind, str(len(points)), *(f"{median:.1f}" for median in np.median(points, axis=0))]
        for kind, points in kinds.items()
    ]
    if not kinds:
        return None
    text = "Each trial's outputs are compared with the default's."
    for name, loss, most in (
        ("KL divergence", tuned.measured.kl, tuned.budget.max_kl),
        ("relative error", tuned.measured.error, tuned.budget.max_error),
    ):
        if loss is not None:
            text += f" Skipping costs a {name} of {loss:.2g}, with a budget of {most:g}."
    series = [
        Series("lossless", "runs", kinds.pop("lossless", [])),
        Series("lossy", "tuned", [point for points in kinds.values() for point in points]),
    ]
    table = Table(["kind", "trials", "median % off", f"median {metric.name}"], rows)
    chart = plot(series, "outputs, % off the default's", metric.name)
    return Section("Speed against quality", text, table, [chart])


def hot_and_cold(params: Params, ranking: Ranking) -> Section | None:
    if not 0 < params.hot_neuron_threshold < 1:
        return None
    shares, covered = 100 * ranking.hot_bytes / ranking.hot_bytes[-1], 100 * ranking.coverage
    hot, along = ranking.hot(params.hot_neuron_threshold), np.linspace(0, 10, _CURVE_POINTS) ** 2
    curve = list(zip(along, np.interp(along, shares, covered), strict=True))
    series = [
        Series("busiest first", "line", curve),
        Series("the tuned hot set", "tuned", [(shares[hot], covered[hot])]),
    ]
    text = (
        f"In clusters of {params.cluster_size} neurons, the hot set is {shares[hot]:.0f}% of the "
        f"FFN weights, and covers {covered[hot]:.0f}% of the profile's activations."
    )
    rows = [[f"{share}%", f"{np.interp(share, shares, covered):.0f}%"] for share in _SHARES]
    chart = plot(series, "% of the FFN weights", "% of the activations")
    return Section("Hot and cold", text, Table(["busiest weights", "activations"], rows), [chart])
