"""Turns the results in families.json into the tables of families.md."""

from collections.abc import Iterator

from tables import Row, Run, column, judged, mean, table

from pinfer_tune.measure.paired import geometric_mean, paired_ratio
from pinfer_tune.system.units import MIB, format_size

Results = dict[str, Run]  # by model

PLAN_S = 10
TARGETS = {"tokens_per_s": ("Decode", 1.2), "prefill_tokens_per_s": ("Prefill", 1.0)}


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def _mib(size_bytes: float) -> str:
    return f"{size_bytes / MIB:,.0f}"


def _model(name: str, result: Run) -> str:
    return f"{name}, {result['layers']} of {result['full_layers']} layers"


def memory_rows(results: Results) -> Iterator[Row]:
    for name, result in results.items():
        first, later, budget = result["first"], result["later"], result["budget_bytes"]
        peaks = [run[key] for run in (first, later) for key in ("largest_bytes", "together_bytes")]
        yield (
            _model(name, result),
            format_size(result["file_bytes"]),
            _mib(budget),
            f"{_mib(peaks[0])} ({_mib(peaks[1])})",
            f"{_mib(peaks[2])} ({_mib(peaks[3])})",
            _verdict(max(first["largest_bytes"], later["largest_bytes"]) <= budget),
            f"{first['elapsed_s']:.0f}",
            f"{result['tokens_per_s']:.1f}",
            _mib(result["read_bytes_per_token"]),
            _mib(result["least_memory_bytes"]),
        )


def speed_rows(results: Results) -> Iterator[Row]:
    for name, result in results.items():
        peers = dict(result["runs"])
        ours = peers.pop("ours")
        for key, (phase, target) in TARGETS.items():
            speeds = {label: geometric_mean(column(runs, key)) for label, runs in peers.items()}
            best = max(speeds, key=speeds.__getitem__)
            ratio = paired_ratio(column(ours, key), column(peers[best], key))
            sides = (f"{mean(runs, key):.1f}" for runs in (ours, peers[best]))
            yield _model(name, result), phase, *sides, best, *judged("", ratio, target, "x")[1:]


def plan_rows(results: Results) -> Iterator[Row]:
    for name, result in results.items():
        yield (
            name,
            f"{result['elapsed_s']:.1f}",
            _verdict(result["elapsed_s"] <= PLAN_S),
            f"{result['quant']}, {result['context']}",
            format_size(result["store_bytes"]),
            format_size(result["least_memory_bytes"]),
        )


def _memory(results: Results) -> Iterator[str]:
    contexts = ", ".join(sorted({f"{result['context']:,}" for result in results.values()}))
    yield "## Within a memory budget (synthetic)"
    yield (
        f"The default config, with a context of {contexts}. Sizes are in MiB. A peak is the "
        "largest process's, read from outside, and the verdict is on that. In brackets is the sum "
        "over all the command's processes. The first run also packs and profiles."
    )
    peaks = ("Budget", "Peak, first run", "Peak, `bench`", "Verdict")
    others = ("First run (s)", "Tokens/s", "Read a token", "Least memory")
    yield table(memory_rows(results), "Model", "File", *peaks, *others)


def _speed(results: Results) -> Iterator[str]:
    builds = {result["trial"][0]["build"].strip(" |") for result in results.values()}
    least = min(result["logit_correlation"] for result in results.values())
    yield "## In memory, against llama.cpp (synthetic)"
    yield (
        "Tokens a second, for a prompt of 512 tokens and for the tokens after it. Brackets hold "
        f"95% intervals. The two engines' last logits have a correlation of {least:.4f} or more. "
        f"The peer is {'; '.join(sorted(builds))}."
    )
    sides = ("Ours", "llama.cpp", "Its settings")
    yield table(speed_rows(results), "Model", "", *sides, "Target", "Result", "Verdict")


def _plans(results: Results) -> Iterator[str]:
    yield "## A dry run from the config alone"
    yield (
        f"The whole command, with its probes of the device, against a target of {PLAN_S} s. The "
        "sizes are planned, and not measured."
    )
    sizes = ("Precision and context", "Store", "Least memory")
    yield table(plan_rows(results), "Model", "Seconds", "Verdict", *sizes)


def render(results: dict[str, Results]) -> str:
    each = [result for case in results.values() for result in case.values()]
    places = {
        f"- {one['date']}: {one['device']['cpu']}, {one['device']['cores']} cores, "
        f"{one['device']['isa']}, {format_size(one['device']['memory_bytes'])}."
        for one in each
    }
    sections = [
        "# The large families",
        "Written by `reports/families.py`; [the method](../docs/benchmarks.md#the-large-families) "
        "says how. A **synthetic** model has a real one's shapes and random weights. Its sizes and "
        "costs are true, but its routes are not, and so neither is its speed when it streams.",
        "\n".join(sorted(places)),
    ]
    for case, section in (("memory", _memory), ("speed", _speed), ("dry-run", _plans)):
        sections += section(results[case]) if results[case] else ()
    return "\n\n".join(sections) + "\n"
