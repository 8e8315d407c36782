"""Turns the runs in headline.json into the tables of headline.md."""

from collections.abc import Iterator

from tables import Row, Run, column, judged, level, mean, shown, table

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.system.units import MIB, format_size

_SIDES = {
    "in_place": "The default, in place",
    "packed": "The default, packed",
    "released": "Tuned by the first release, packed",
}


def _cases(results: Run, case: str) -> Iterator[tuple[str, Run]]:
    return ((name, cases[case]) for name, cases in results.items() if case in cases)


def _over(runs: dict[str, list[Run]], other: str, key: str = "tokens_per_s") -> Ratio:
    return paired_ratio(column(runs["in_place"], key), column(runs[other], key))


def _first_token(results: Run) -> Iterator[Row]:
    for name, found in _cases(results, "first-token"):
        for when, runs in found["runs"].items():
            peaks = (max(column(runs, key)) for key in ("largest_bytes", "together_bytes"))
            yield (
                name,
                when,
                shown(level(column(runs, "elapsed_s")), " s"),
                f"{max(column(runs, 'written_bytes')) / 1e6:.0f}",
                *(f"{size / MIB:,.0f}" for size in (*peaks, found["memory_bytes"])),
            )


def _speeds(results: Run) -> Iterator[Row]:
    for name, found in _cases(results, "streaming"):
        for side, runs in found["runs"].items():
            yield (
                name,
                _SIDES[side],
                f"{geometric_mean(column(runs)):.1f}",
                f"{mean(runs, 'hit_rate'):.0%}",
                f"{mean(runs, 'read_bytes_per_token') / MIB:.0f}",
                "-" if side == "in_place" else format_size(found["packed_bytes"]),
            )


def _targets(results: Run) -> Iterator[Row]:
    for name, found in _cases(results, "streaming"):
        for other, what in (("packed", "packed"), ("released", "the first release's tuned config")):
            yield judged(f"{name}: the default, over {what}", _over(found["runs"], other), 0.9, "x")


def _in_memory(results: Run) -> Iterator[Row]:
    for name, found in _cases(results, "in-memory"):
        runs = found["runs"]
        opening = (f"{mean(runs[side], 'open_s'):.2f}" for side in ("in_place", "packed"))
        speed = f"{geometric_mean(column(runs['in_place'])):.1f}"
        yield name, speed, shown(_over(runs, "packed")), *opening


def _setups(results: Run) -> Iterator[str]:
    for name, cases in results.items():
        one = next(iter(cases.values()))
        device, sizes = one["device"], [format_size(one[k]) for k in ("file_bytes", "memory_bytes")]
        yield (
            f"- {name}: a file of {sizes[0]}, in {sizes[1]} at a context of {one['context']:,}. "
            f"{one['date']}, on {device['cpu']}, {device['cores']} cores, {device['isa']}."
        )


def render(results: Run) -> str:
    peaks = ("Largest process (MiB)", "All processes (MiB)", "Budget (MiB)")
    sections = (
        "# From a file to its speed",
        "Written by `reports/headline.py`; [the method](../docs/benchmarks.md#the-headline) says "
        "how. Brackets hold 95% intervals. A **synthetic** model has a real one's shapes and "
        "random weights: its sizes and costs are true, and its hit rates are not. The disk is "
        "virtual, and its host probably caches it.",
        "\n".join(_setups(results)),
        "## To the first token",
        "The whole `generate` command. A first run starts with nothing remembered.",
        table(_first_token(results), "Model", "Run", "Time", "MB written", *peaks),
        "## Streaming",
        table(_targets(results), "Case", "Target", "Result", "Verdict"),
        table(
            _speeds(results), "Model", "Config", "Tokens/s", "Hits", "MiB read a token", "Its store"
        ),
        "## Where everything fits",
        "In place, the weights are interleaved once, as the engine opens.",
        table(
            _in_memory(results),
            *("Model", "Tokens/s in place", "Over packed"),
            *("Seconds to open, in place", "Packed"),
        ),
    )
    return "\n\n".join(sections)
