"""Turns search.json into search.md."""

from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from pinfer_tune.measure.paired import Ratio, paired_ratio

Json = dict[str, Any]

METHODS = {
    "ours": "pinfer-tune",
    "tpe": "plain TPE",
    "random": "random search",
    "modelled": "pinfer-tune, with the cost model's seeds",
}
HEADERS = [
    "Search", "Seed", "Wall time", "Configs", "Tokens/s", "Tokens behind it", "Stated speed-up",
    "Judged, over the default",
]  # fmt: skip


def interval(ratio: Ratio) -> str:
    return f"{ratio.ratio:.2f} ({ratio.low:.2f} to {ratio.high:.2f}; {ratio.pairs} pairs)"


def stated(search: Json) -> str:
    if "speedup" not in search:
        return "-"
    if search["speedup"]["pairs"]:
        return interval(Ratio(**search["speedup"]))
    rival = search["unproven"]
    return f"None; the rival made {interval(Ratio(**rival))}" if rival else "None"


def judged(search: Json) -> str:
    """A pair is null where the result is the default."""
    pairs = search.get("judged", [])
    if pairs and not pairs[0]:
        return "1: it is the default"
    return interval(paired_ratio(*zip(*pairs, strict=True))) if len(pairs) > 1 else "not yet"


def row(search: Json) -> list[object]:
    speed = search.get("tokens_per_s")
    return [
        METHODS[search["method"]], search["seed"], f"{search['wall_s']:.0f} s", search["configs"],
        f"{speed:.2f}" if speed else "-", search.get("timed_tokens", "-"), stated(search),
        judged(search),
    ]  # fmt: skip


def paragraphs(results: Json) -> Iterator[str]:
    yield "# The search"
    yield (
        "Written by `reports/search.py`. [The method](../docs/benchmarks.md#the-search) says how "
        "to read the tables. Brackets hold 95% intervals. Every search is lossless."
    )
    for title, done in results.items():
        device, order = done["device"], list(METHODS)
        searches = sorted(done["searches"], key=lambda s: (order.index(s["method"]), s["seed"]))
        yield f"## {title}"
        yield f"Measured on {done['date']}, on {device['cpu']}, {device['cores']} cores."
        yield tabulate(map(row, searches), HEADERS, "github", disable_numparse=True)


def render(results: Json) -> str:
    return "\n\n".join(paragraphs(results)) + "\n"
