"""Turns search.json into search.md."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tabulate import tabulate

from pinfer_tune.measure.paired import Ratio, paired_ratio, rank_correlation

Done = dict[str, Any]

NAMES = {"granite": "granite in 512 MiB", "builtin": "built-in (synthetic, FFN-only)"}
METHODS = {"ours": "pinfer-tune", "tpe": "plain TPE", "random": "random search"}
NEAR = 0.95


def table(rows: Iterator[list[Any]], headers: list[str]) -> str:
    return tabulate(list(rows), headers, "github", disable_numparse=True)


def interval(ratio: Ratio) -> str:
    return f"{ratio.ratio:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"


def over_best(done: Done, method: str) -> list[Ratio]:
    """For each seed."""
    race = done["ours raced" if method == "ours" else "peers raced"]
    best, *picks = np.transpose(race["speeds"])
    return [
        paired_ratio(list(pick), list(best))
        for stage, pick in zip(race["stages"], picks, strict=True)
        if stage.startswith(method)
    ]


def seed_rows(results: dict[str, Done]) -> Iterator[list[Any]]:
    for name, done in results.items():
        for method, label in METHODS.items():
            ratios = over_best(done, method)
            near = f"{sum(ratio.ratio >= NEAR for ratio in ratios)} of {len(ratios)}"
            yield [NAMES[name], label, near, ratios[0].pairs, *map(interval, ratios)]


def model_rows(results: dict[str, Done]) -> Iterator[list[Any]]:
    for name, done in results.items():
        for stage, label in (("sample", "drawn from the whole space"), ("grid", "the grid")):
            logs = np.log(done[stage]["speeds"])
            halves = (list(logs[first::2].mean(axis=0)) for first in (0, 1))
            found = rank_correlation(done[stage]["predicted"], list(logs.mean(axis=0)))
            configs = f"{logs.shape[1]}, {label}"
            yield [
                NAMES[name],
                configs,
                len(logs),
                f"{found:.2f}",
                f"{rank_correlation(*halves):.2f}",
            ]


def gain_rows(results: dict[str, Done]) -> Iterator[list[Any]]:
    for name, done in results.items():
        runs = [run for stage, run in done.items() if stage == "ours 0" or stage.startswith("in ")]
        for run in sorted(runs, key=lambda run: run["budget"]["memory_bytes"]):
            unproven = run["search"]["unproven"]
            ratio = Ratio(**(unproven or run["speedup"]))
            yield [
                NAMES[name].removesuffix(" in 512 MiB"),
                f"{run['budget']['memory_bytes'] >> 20} MiB",
                f"{run['default']:.1f}",
                f"{run['tokens_per_s']:.1f}",
                f"default kept; its rival made {interval(ratio)}" if unproven else interval(ratio),
                ratio.pairs,
            ]


def facts(name: str, done: Done) -> str:
    ours, device = [done[f"ours {seed}"] for seed in range(5)], done["device"]
    walls, logs = [run["wall_s"] for run in ours], np.log(done["ours raced"]["speeds"])
    proven = sum(run["speedup"]["pairs"] > 0 for run in ours)
    return (
        f"- {NAMES[name]}: measured on {done['date']}, on {device['cpu']}, "
        f"{device['cores']} cores. The grid has {len(done['grid']['configs'])} points. "
        "The log of one config's speed varies "
        f"from run to run with a standard deviation of {logs.std(axis=0, ddof=1).mean():.2f}. "
        f"Our searches took {min(walls):.0f} to {max(walls):.0f} s, and {proven} of 5 proved a "
        f"gain. The replay's counts equal the engine's for {sum(done['replayed'])} of "
        f"{len(done['replayed'])} random configs."
    )


def render(results: dict[str, Done]) -> str:
    seeds = [f"Seed {seed}" for seed in range(5)]
    parts = [
        "# The search",
        "Written by `reports/search.py`. [The method](../docs/benchmarks.md#the-search) says how "
        "to read them. Brackets hold 95% intervals. Every search is lossless, and has 3 minutes.",
        "\n".join(facts(name, done) for name, done in results.items()),
        "## Against the best of an exhaustive grid",
        "The speed of the config that each search returned, over that of the grid's best.",
        table(seed_rows(results), ["Workload", "Search", "Within 5%", "Pairs", *seeds]),
        "## The cost model",
        "Rank correlations. The last column is that of half of the runs with the other half, which "
        "shows how much of a ranking is noise.",
        table(
            model_rows(results),
            [
                "Workload",
                "Configs",
                "Runs of each",
                "Modelled with measured",
                "Measured with itself",
            ],
        ),
        "## The gain over the default",
        "As `run` stated it, with seed 0.",
        table(
            gain_rows(results),
            ["Workload", "Budget", "Default tokens/s", "Tuned tokens/s", "Speed-up", "Pairs"],
        ),
    ]
    return "\n\n".join(parts) + "\n"
