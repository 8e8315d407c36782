"""Turns the runs in results.json into the tables of results.md."""

from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.system.units import MIB

Run = dict[str, Any]
Row = tuple[str, ...]


def column(runs: Sequence[Run], key: str = "tokens_per_s") -> list[float]:
    return [run[key] for run in runs]


def mean(runs: Sequence[Run], key: str = "tokens_per_s") -> float:
    return sum(column(runs, key)) / len(runs)


def level(values: Sequence[float]) -> Ratio:
    return paired_ratio(values, [1] * len(values))


def shown(ratio: Ratio, unit: str = "x") -> str:
    scale, digits = (100, 1 if ratio.ratio < 0.1 else 0) if unit == "%" else (1, 2)
    value, low, high = (f"{scale * x:.{digits}f}" for x in (ratio.ratio, ratio.low, ratio.high))
    return f"{value}{unit} ({low} to {high})"


def judged(case: str, ratio: Ratio, target: float, unit: str, *, at_most: bool = False) -> Row:
    passes = [x <= target if at_most else x >= target for x in (ratio.ratio, ratio.low, ratio.high)]
    verdict = ("met" if passes[0] else "**missed**") + (
        "" if len(set(passes)) == 1 else ", within the interval"
    )
    goal = f"{target * (100 if unit == '%' else 1):g}{unit} or {'less' if at_most else 'more'}"
    return case, goal, shown(ratio, unit), verdict


def faster_peer(runs: dict[str, list[Run]], key: str) -> list[Run]:
    return max(runs["peer"], runs["peer_flash"], key=lambda side: geometric_mean(column(side, key)))


def limits(runs: dict[str, list[Run]]) -> list[float]:
    """Each round's slower of compute alone, and the misses at that round's storage speed."""
    return [
        min(
            compute["tokens_per_s"],
            disk["bytes_per_s"] / (run["missed_clusters_per_token"] * disk["cluster_bytes"]),
        )
        for run, compute, disk in zip(runs["ours"], runs["compute"], runs["storage"], strict=True)
    ]


def kernel(rows: Sequence[Run], figure: str, **wanted: object) -> Ratio:
    return Ratio(**next(row for row in rows if wanted.items() <= row.items())[figure])


def targets(results: Run, headline: Run) -> Iterator[Row]:
    runs, speeds = headline["runs"], column(headline["runs"]["ours"])
    yield judged(
        "granite in 512 MiB, against llama.cpp (emulated cap)",
        paired_ratio(speeds, column(runs["peer"])),
        4,
        "x",
    )
    yield judged("The same, against its own limit", paired_ratio(speeds, limits(runs)), 0.65, "%")

    large, experts = results["kernels"], results["expert_kernels"]
    for quant in ("f16", "q8_0", "q4_0"):
        gain = kernel(large, "over_dense", quant=quant, cluster_size=1, density=0.1)
        yield judged(f"Synthetic FFN at {quant}, scattered 10% against dense", gain, 7, "x")
    for quant, target in (("f16", 0.65), ("q8_0", 0.75), ("q4_0", 0.75)):
        share = kernel(large, "share", quant=quant, kernel="row products")
        yield judged(f"Synthetic row products at {quant}, of bandwidth", share, target, "%")
    for shape, rows, wanted in (
        ("4096 x 11008", large, {"density": 1}),
        ("8 of 32 experts", experts, {"cluster_size": 512}),
    ):
        share = kernel(rows, "share", quant="q4_0", kernel="FFN, tile", **wanted)
        yield judged(f"Synthetic FFN at q4_0, {shape}, of bandwidth", share, 0.55, "%")

    for where, side in (("in memory", "compute"), ("in 512 MiB", "ours")):
        share = level([run["time_split"]["python"] for run in runs[side]])
        yield judged(f"Python's share of a granite token, {where}", share, 0.05, "%", at_most=True)
    for config, starts in headline["starts"].items():
        yield judged(
            f"Start of `generate` to first token, {config} config",
            level(column(starts, "elapsed_s")),
            2,
            " s",
            at_most=True,
        )


def curve_row(name: str, budget: str, ours: Sequence[Run], peer: Sequence[Run], gain: str) -> Row:
    def cells(runs: Sequence[Run], memory: str) -> Row:
        speed, read = geometric_mean(column(runs)), mean(runs, "read_bytes_per_token")
        return f"{speed:.1f}", f"{max(column(runs, memory)) / MIB:.0f}", f"{read / MIB:.0f}"

    own = cells(ours, "peak_rss_bytes") if ours else ("refused", "-", "-")
    ratio = shown(paired_ratio(column(ours), column(peer))) if ours else "-"
    return (
        name,
        budget,
        *own,
        *cells(peer, "memory_bytes"),
        peer[0]["variant"]["rule"] or "none",
        ratio,
        gain,
    )


def curve(results: Run) -> Iterator[Row]:
    for name, model in results["models"].items():
        for point in sorted(model["budgets"], key=lambda point: point["budget_mib"]):
            speedup, runs = point.get("speedup"), point["runs"]
            gain = (
                "-"
                if not speedup
                else shown(Ratio(**speedup))
                if speedup["pairs"]
                else "default kept"
            )
            yield curve_row(
                name, f"{point['budget_mib']} MiB", runs.get("ours", ()), runs["peer"], gain
            )
        whole = model["in_memory"]
        yield curve_row(name, "all", whole["ours"], faster_peer(whole, "tokens_per_s"), "-")


def time_split(runs: dict[str, list[Run]]) -> Iterator[Row]:
    for where, side in (("in memory", runs["compute"]), ("in 512 MiB", runs["ours"])):
        parts = ("compute", "storage_wait", "overhead")
        seconds = [
            sum(run["time_split"][part] / run["tokens_per_s"] for run in side) / len(side)
            for part in parts
        ]
        seconds += [mean(side, "latency_p50_s"), mean(side, "latency_p99_s")]
        yield (
            where,
            *(f"{1000 * value:.1f}" for value in seconds),
            f"{mean(side, 'prefill_tokens_per_s'):.0f}",
        )


def table(rows: Iterator[Row], *headers: str) -> str:
    return tabulate(list(rows), headers, "github", disable_numparse=True)


def render(results: Run) -> str:
    headline = next(point for point in results["models"]["granite"]["budgets"] if "starts" in point)
    runs, device = headline["runs"], results["device"]
    knobs = ", ".join(f"`{name}={value}`" for name, value in headline["params"].items())
    read_ms = (
        1000
        * runs["ours"][0]["missed_clusters_per_token"]
        * runs["storage"][0]["cluster_bytes"]
        / mean(runs["storage"], "bytes_per_s")
    )
    engines = (
        f"{engine} {figure}"
        for engine in ("Our", "Its")
        for figure in ("tokens/s", "MiB held", "MiB read a token")
    )
    sections = (
        "# Results",
        f"Written by `reports/compare.py` on {results['date']}. "
        "[The method](../docs/benchmarks.md) says how to read them. Brackets hold 95% intervals.",
        f"- Device: {device['cpu']}, {device['cores']} cores, {device['isa']}. Memory reads at "
        f"{mean(results['kernels'], 'bandwidth_bytes_per_s') / 1e9:.0f} GB/s, and storage at "
        f"{mean(runs['storage'], 'bytes_per_s') / 1e9:.1f} GB/s.\n"
        f"- Peer: {runs['peer'][0]['build'].strip(' |')}.\n"
        f"- Text: `{results['text']}`. Both engines at Q4_0, with a context of 512.",
        "## Targets",
        table(targets(results, headline), "Case", "Target", "Result", "Verdict"),
        "## Speed against memory",
        "Wherever it has a trimming rule, llama.cpp's memory cap is emulated.",
        table(
            curve(results),
            "Model",
            "Budget",
            *engines,
            "Its rule",
            "Ours over llama.cpp",
            "Tuned over default",
        ),
        "## A granite token, in milliseconds",
        table(
            time_split(runs),
            "",
            "Computing",
            "Waiting for storage",
            "Overhead",
            "p50",
            "p99",
            "Prefill tokens/s",
        ),
        f"In 512 MiB, the hit rate is {mean(runs['ours'], 'hit_rate'):.0%}, and the misses alone "
        f"would keep the disk busy for {read_ms:.1f} ms a token. The tuned config: {knobs}.",
    )
    return "\n\n".join(sections) + "\n"
