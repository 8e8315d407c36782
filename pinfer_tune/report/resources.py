"""The report's sections on what the configs spend: memory, time and quality."""

import numpy as np

from pinfer_tune.engine.clusters import Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.measure.speed import Measured, Speed
from pinfer_tune.report.charts import Series, bars, plot
from pinfer_tune.report.sections import Metric, Section, Table
from pinfer_tune.report.wording import memory_parts, source_sentence
from pinfer_tune.results.tuned import Tuned
from pinfer_tune.search.driver import Findings
from pinfer_tune.system.units import MIB, format_size

_CURVE_POINTS = 120
_SHARES = (1, 5, 10, 20, 50)


def _side_by_side(default: dict[str, float], tuned: dict[str, float], unit: str) -> Table:
    rows = [[name, f"{default[name]:.1f}", f"{value:.1f}"] for name, value in tuned.items()]
    return Table([unit, "default", "tuned"], rows)


def memory(tuned: Tuned, default_plan: MemoryPlan) -> Section:
    plans = [memory_parts(plan) for plan in (default_plan, tuned.memory)]
    default, best = (
        {name: plan.get(name, 0) / MIB for name in plans[0] | plans[1]} for plan in plans
    )
    text = (
        f"The plan, for a budget of {format_size(tuned.budget.memory_bytes)}. "
        f"The tuned process peaked at {format_size(tuned.measured.peak_rss_bytes)}."
    )
    chart = bars({"default": default, "tuned": best}, "MiB")
    return Section("Where memory goes", text, _side_by_side(default, best, "MiB"), [chart])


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
    text = (
        f"The tuned config reads {format_size(tuned.measured.read_bytes_per_token)} a token, and "
        f"the default {format_size(tuned.default.read_bytes_per_token)}. Overhead is the cache's "
        "bookkeeping, starting reads, and Python."
    )
    unit = f"ms ({tuned.label})" if tuned.label else "ms"
    chart = bars({"default": default, "tuned": best}, "ms")
    return Section("Where a token's time goes", text, _side_by_side(default, best, unit), [chart])


def speed_by_memory(found: Findings) -> Section:
    metric = Metric.of(found.tuned)

    def point(measured: Speed) -> tuple[float, float]:
        return measured.peak_rss_bytes / MIB, metric.of_run(measured)

    series = [
        Series("trials", "runs", [point(measured) for _, measured in found.runs]),
        Series("default", "default", [point(found.tuned.default)]),
        Series("tuned", "tuned", [point(found.tuned.measured)]),
    ]
    rows = [
        [f"{x:.0f}", f"{y:.1f}", one.name]
        for one in series
        if one.kind != "runs"
        for x, y in one.points
    ]
    text = "The points are measured."
    table = Table(["MiB", metric.name, "source"], sorted(rows, key=lambda row: int(row[0])))
    return Section("Speed against memory", text, table, [plot(series, "memory, MiB", metric.name)])


def speed_by_quality(found: Findings, tuned: Tuned) -> Section:
    metric, kinds = Metric.of(tuned), dict[str, list[tuple[float, float]]]()
    for trial, measured in found.runs:
        params = trial.params
        skipped = params.selector if any(params.sparsity) else f"{params.kv_type} KV cache"
        kind = "routing slack" if any(params.routing_slack) else skipped
        if trial.deviation is not None and trial.outcome == "ok":
            point = 100 * trial.deviation, metric.of_run(measured)
            kinds.setdefault(kind if params.lossy else "lossless", []).append(point)
    rows = [
        [kind, str(len(points)), *(f"{median:.1f}" for median in np.median(points, axis=0))]
        for kind, points in kinds.items()
    ]
    sentences = [source_sentence(tuned), "Each trial's outputs are compared with the default's."]
    text = " ".join(filter(None, sentences))
    if kinds.keys() <= {"lossless"} and not any(t.params.lossy for t, _ in found.runs):
        text += " No config that was tried skips anything."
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


def hot_and_cold(params: Params, ranking: Ranking) -> Section:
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
