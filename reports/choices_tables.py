"""Turns the runs in choices.json into the tables of choices.md."""

from collections.abc import Iterator

from tables import Run, column, mean, shown, table

from pinfer_tune.measure.paired import Ratio, geometric_mean, paired_ratio
from pinfer_tune.system.units import format_figure, format_size

PLAN_TOLERANCE = 0.25
SPEEDS = ("prefill_tokens_per_s", "tokens_per_s")


def _case(one: Run) -> str:
    budget = f", KL {one['max_kl']:g}" if one.get("max_kl") else ""
    return f"{one['name']} in {format_size(one['memory_bytes'])}{budget}"


def _changes(tuned: Run) -> str:
    usual = tuned["default"]["params"]
    changed = [f"`{knob}={own}`" for knob, own in tuned["params"].items() if own != usual[knob]]
    rival = tuned["search"]["unproven"]
    best = f", over which its best rival made {shown(Ratio(**rival))}" if rival else ""
    return ", ".join(changed) or f"kept the default{best}"


def _workload(results: list[Run]) -> Iterator[str]:
    def rows(one: Run) -> Iterator[tuple[str, ...]]:
        runs = {name: one["runs"].get(name, one["runs"]["default"]) for name in one["tuned"]}
        ours = runs["the workload"]
        for name, own in {"default": one["runs"]["default"], **runs}.items():
            search = one["tuned"][name]["search"] if name in one["tuned"] else None
            is_kept = search and name not in one["runs"]
            keys = ("time_to_first_token_s", "tokens_per_s", "request_latency_s")
            latencies = (column(side, keys[2]) for side in (own, ours))
            yield (
                _case(one),
                f"For {name}" + ": kept the default" * bool(is_kept) if search else "The default",
                f"{search['elapsed_s'] / 60:.0f} min, {search['configs']} configs"
                if search
                else "",
                *(format_figure(mean(own, key)) for key in keys),
                "" if own is ours else shown(paired_ratio(*latencies)),
                str(len(own)),
            )

    yield "## Tuning for prompts of 2,000 tokens, with answers of 128"
    figures = ("First token, s", "Tokens/s", "Whole request, s", "The workload's config over it")
    every = (row for one in results for row in rows(one))
    yield table(every, "Case", "Config", "Search", *figures, "Rounds")
    yield "\n".join(
        f"- {_case(one)}, for {name}: {_changes(tuned)}."
        for one in results
        for name, tuned in one["tuned"].items()
    )


def _plan(results: list[Run]) -> Iterator[str]:
    rows, within = [], 0
    for one in results:
        cells, errors = [], []
        for key in SPEEDS:
            planned, measured = (
                geometric_mean([run[side][key] for run in one["rounds"]])
                for side in ("planned", "measured")
            )
            errors.append(planned / measured - 1)
            cells += [format_figure(planned), format_figure(measured), f"{errors[-1]:+.0%}"]
        within += max(map(abs, errors)) <= PLAN_TOLERANCE
        quant = one["rounds"][0]["planned"]["quant"]
        rows.append((_case(one), quant, str(one["context"]), *cells, str(len(one["rounds"]))))
    times = [run["elapsed_s"] for one in results for run in one["rounds"]]
    yield "## `plan` against what was then measured"
    yield (
        f"Both speeds are within {PLAN_TOLERANCE:.0%} in {within} of {len(results)} cases. From an "
        f"empty cache, a plan took {min(times):.1f} to {max(times):.1f} s."
    )
    speeds = ("Prompt, modelled", "Measured", "Error", "Decode, modelled", "Measured", "Error")
    yield table(rows, "Case", "Precision", "Context", *speeds, "Rounds")


def _precision(results: list[Run]) -> Iterator[str]:
    yield "## Choosing a precision"
    files = next(iter(results[0]["candidates"].values()))
    theirs, names = results[0]["their_kl"], {one["model"]: one["quant"] for one in files}
    rows = (
        (
            one["quant"],
            *(f"{kl:.4f}" for kl in (one["source_kl"], theirs.get(one["model"], 0))),
            f"{one['source_kl'] / theirs[one['model']] - 1:+.0%}" if one["source_kl"] else "",
            *(format_figure(mean(result["runs"][one["model"]])) for result in results),
        )
        for one in files
    )
    speeds = (f"Tokens/s in {format_size(one['memory_bytes'])}" for one in results)
    yield table(rows, "File", f"KL from {files[0]['quant']}", "By llama.cpp", "Difference", *speeds)

    def choice(one: Run, budget: str) -> tuple[str, ...]:
        (chosen,) = (c["model"] for c in one["candidates"][budget] if c["outcome"] == "chosen")
        allowed = [name for name in one["runs"] if one["their_kl"].get(name, 0) <= float(budget)]
        best, *others = sorted(allowed, key=lambda name: -mean(one["runs"][name]))
        speeds = (column(one["runs"][name]) for name in (best, *others[:1]))
        lead = f"{shown(paired_ratio(*speeds))} {names[others[0]]}" if others else ""
        return _case(one), budget, names[chosen], names[best], lead

    choices = (choice(one, budget) for one in results for budget in one["candidates"])
    yield table(
        choices, "Case", "`--max-source-kl`", "`run` chose", "Measuring all gives", "Its lead"
    )


def _against(results: list[Run]) -> Iterator[str]:
    def row(one: Run) -> tuple[str, ...]:
        other = one["against"]
        decoding = Ratio(*(other[key] for key in ("ratio", "low", "high", "pairs")))
        return (
            one["name"],
            *(format_figure(side["tokens_per_s"]) for side in (one, other)),
            *(shown(ratio) for ratio in (decoding, Ratio(**other["first_token"]))),
            shown(Ratio(**other["request"])),
            *(format_size(side["peak_rss_bytes"]) for side in (one, other)),
            str(other["pairs"]),
        )

    yield "## Against llama.cpp, in memory, with a prompt of 512 tokens and an answer of 128"
    ratios = ("Decoding, ours over it", "First token", "Whole request")
    peaks = ("Our peak", "Its peak")
    yield table(
        map(row, results), "Model", "Our tokens/s", "llama-server's", *ratios, *peaks, "Pairs"
    )
    yield "\n".join(
        f"- llama-server on {one['name']}, after a search of {one['tuned']['search']['configs']} "
        f"configs: {_changes(one['tuned'])}."
        for one in results
    )


TABLES = {"against": _against, "workload": _workload, "plan": _plan, "precision": _precision}


def render(results: Run) -> str:
    last = max((one for own in results.values() for one in own.values()), key=lambda r: r["date"])
    device = last["device"]
    parts = [
        "# Runtimes, workloads, plans and precisions",
        f"Written by `choices.py` on {last['date']}, on a virtual machine ({device['cpu']}, "
        f"{device['cores']} cores, {device['isa']}) whose host probably caches the disk. Each "
        "model is a GGUF that is read in place, at Q4_0 unless it says otherwise. Ratios have 95% "
        "intervals. "
        "See [the method](../docs/benchmarks.md#runtimes-workloads-plans-and-precisions).",
    ]
    for case, tables in TABLES.items():
        parts += tables([*results[case].values()]) if case in results else ()
    return "\n\n".join(parts)
