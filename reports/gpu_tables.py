"""Turns gpu.json into gpu.md."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from tables import Row, Run, column, judged, mean, shown
from tabulate import tabulate

from pinfer_tune.measure.paired import geometric_mean, paired_ratio
from pinfer_tune.system.units import GIB, format_size

MODEL, TARGET_VRAM = "Qwen3-30B-A3B", 8 * GIB
_SPEEDS = {"tokens_per_s": ("Decoding", 3), "prefill_tokens_per_s": ("A prompt of 2,048", 10)}


def _table(rows: Sequence[Row], *headers: str) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def _targets(results: Run) -> Iterator[Row]:
    for one in results.get("products", ()):
        share = paired_ratio(one["bytes_per_s"], one["copy_bytes_per_s"])
        yield judged(f"Expert products of {one['shape']} at {one['quant']}", share, 0.7, "%")
    for point in results.get("model", ()):
        for key, (name, target) in _SPEEDS.items() if point["vram_bytes"] == TARGET_VRAM else ():
            gain = paired_ratio(column(point["gpu"], key), column(point["cpu"], key))
            yield judged(f"{name} at --vram 8GiB, over the CPU alone", gain, target, "x")


def _product_row(one: Run) -> Row:
    speed, copy = fmean(one["bytes_per_s"]), fmean(one["copy_bytes_per_s"])
    share = shown(paired_ratio(one["bytes_per_s"], one["copy_bytes_per_s"]), "%")
    sizes = format_size(one["layer_bytes"]), f"{1e6 * one['layer_bytes'] / speed:.1f}"
    return one["shape"], one["quant"], *sizes, f"{speed / 1e9:.0f}", f"{copy / 1e9:.0f}", share


def _model_row(point: Run) -> Row:
    row = [
        format_size(point["vram_bytes"]),
        format_size(point["used_bytes"]) if point["used_bytes"] else "-",
    ]
    hits = 1 - mean(point["gpu"], "host_clusters_per_token") / point["clusters_per_token"]
    row += [str(len(point["gpu"])), f"{hits:.0%}"]
    for key in _SPEEDS:
        gpu, cpu = (geometric_mean(column(point[side], key)) for side in ("gpu", "cpu"))
        row += [f"{gpu:,.1f}", f"{cpu:,.1f}", f"{gpu / cpu:.1f}x"]
    return tuple(row)


def _sections(results: Run) -> Iterator[str]:
    yield "# On a GPU"
    yield (
        f"`python reports/gpu.py` wrote this in {results['elapsed_s']:.0f} s, with "
        f"`{results['backend']}` on: {results['processor']}, beside {results['device']['cpu']}. "
        "All weights are synthetic. Intervals are 95%."
    )
    if targets := list(_targets(results)):
        yield _table(targets, "case", "target", "measured", "")
    if checks := results["checks"]:
        yield "## Checks"
        yield (
            "The suite is `BackendSuite` and `HostSuite`. The others are compute-sanitizer's "
            "tools, on a part of it that launches every kernel. Any failure or finding stops the "
            "script."
        )
        yield _table(
            [(name, str(one["passed"])) for name, one in checks.items()], "check", "tests passed"
        )
    if products := results.get("products"):
        yield "## Expert products, for one token"
        yield (
            "A graph runs gate, up and down for layer after layer, through 2 GiB of different "
            "weights, so the gaps between kernels count. In turns with it, the device copies "
            "within its memory. The bytes that this reads and writes are its bandwidth."
        )
        headers = "shape", "type", "a layer reads", "in (us)", "GB/s", "copy, GB/s", "share"
        yield _table(list(map(_product_row, products)), *headers)
    if points := sorted(results.get("model", ()), key=lambda point: point["vram_bytes"]):
        yield f"## The shape of {MODEL}, at Q4_0"
        yield (
            f"It has {results['layers']} layers. Both sides have 8 threads and otherwise the "
            "default knobs, and the host holds every expert that the device may miss. In a round, "
            "each reads a new prompt of 2,048 tokens of English, and then decodes the next 96. A "
            f"typical token's logits differ by {max(column(points, 'logits_error')):.1%} or less."
        )
        headers = "--vram", "used", "rounds", "device hits", "tokens/s", "CPU", "gain"
        yield _table(list(map(_model_row, points)), *headers, "prompt tokens/s", "CPU", "gain")
        yield (
            "**A data-centre card that is held to a budget is no consumer card.** It keeps its "
            "own memory bandwidth, arithmetic and PCIe link, which are far above those of most "
            "consumer cards. The hits are those of random routers, and say nothing of a real "
            "model's. The memory used leaves out the driver's own context, but not its kernels "
            "and graphs."
        )


def render(results: Run) -> str:
    return "\n\n".join(_sections(results)) + "\n"
